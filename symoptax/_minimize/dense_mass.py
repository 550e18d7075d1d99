"""A mass that is the whole Hessian, held as a square root so that float32 can carry it."""

from collections.abc import Callable
from typing import NamedTuple

from symoptax._minimize import backend
from symoptax._minimize.backend import Array, namespace

# The constants of this first group are in units of eps.
_RIDGE = 64  # The rounding of a Hessian with a unit diagonal stays below this.
_COLLINEAR = 16  # Columns that agree this closely are taken to be collinear.
_LEAST_ROOT = _COLLINEAR / 4  # The root of the least curvature that a direction is given.
_SYMMETRY_CURVATURE = 1024  # Enough to stop a drift, and too little to hold back an L1 penalty.
# The error of an example's gradient, and of a sum over a million sorted rows.
_ROW_ROUNDING, _SUM_ROUNDING = 32, 256

_ROUNDS = 6
# A test step, in the root of the loss's unit, and the share of its due effect that counts as none.
_TEST_LENGTH, _UNCHANGED = 0.2, 0.1
_DAMPING = 0.3  # Of the most negative curvature.
_SADDLE_CURVATURE = -1e-3  # Of a Hessian with a unit diagonal.


class DenseMass(NamedTuple):
    """M = RᵀR, with the Hessian's curvatures made positive.

    Attributes:
        root: R.
        basis: The columns B with BᵀMB = I that a step may use. At first B = R⁻¹.
        diagonal: The curvature along each coordinate.
        blind: The coordinates that showed no curvature, whose mass is a guess.
        saddle: Whether the loss curves downwards somewhere.
        dropped: The downhill direction, of unit length in M, among those that `focus` dropped.
    """

    root: Array
    basis: Array
    diagonal: Array
    blind: Array
    saddle: Array
    dropped: Array

    def velocity(self, momentum: Array) -> Array:
        """M⁻¹ times a vector."""
        return self.basis @ (momentum @ self.basis)

    def times(self, x: Array) -> Array:
        """M times a vector."""
        return (self.root @ x) @ self.root

    def squared_length(self, x: Array) -> Array:
        """xᵀMx, for a vector or for each row of a matrix."""
        return ((x @ self.root.T) ** 2).sum(-1)

    def gain(self, slope: Array) -> Array:
        """What a Newton step would take off the loss."""
        whitened = slope @ self.basis
        return whitened @ whitened / 2

    def _flatness(self, basis: Array) -> Array:
        """1 over the curvature along each column, as a share of the coordinates' own."""
        return self.diagonal @ (basis * basis)

    def _squared_rounding(self, grad: Array, flatness: Array, unit: Array, error: float) -> Array:
        """The squared slope along each column that this relative error of a gradient leaves."""
        return error**2 * flatness * (unit + (grad * (grad / self.diagonal)).max())

    def collinear(self, eps: float) -> Array:
        """Whether some combination of the coordinates has no curvature beyond rounding."""
        return _is_collinear(self._flatness(self.basis), eps).any()

    def tested(
        self, grad: Array, gradient_after: Callable[[Array], Array], unit: Array, eps: float
    ) -> "DenseMass":
        """Makes heavy the flat directions along which a real step changes no slope.

        They are symmetries of the loss, such as a shift of all the biases of a softmax. Their
        slope and curvature are only rounding, and the quotient of the two would be a long step.

        Args:
            grad: The gradient where this mass was fitted.
            gradient_after: The gradient after a step from there.
            unit: The unit of the loss.
            eps: The relative rounding.
        """
        xp, flatness = namespace(self.diagonal), self._flatness(self.basis)
        rounding = self._squared_rounding(grad, flatness, unit, _ROW_ROUNDING * eps)
        doubtful = (_RIDGE * eps * flatness > 1) & ((grad @ self.basis) ** 2 <= rounding)

        def test(mass: DenseMass) -> DenseMass:
            lengths = _TEST_LENGTH * xp.sqrt(unit) * doubtful
            change = gradient_after(self.basis @ lengths) - grad
            unchanged = abs(change @ self.basis) < _UNCHANGED * lengths
            weights = xp.where(unchanged, xp.sqrt(_SYMMETRY_CURVATURE * eps * flatness), 1)
            return mass._replace(root=weights[:, None] * self.root, basis=self.basis / weights)

        return backend.when(doubtful.any(), test, self)

    def focus(self, slope: Array, free: Array | None, unit: Array, eps: float) -> "DenseMass":
        """Keeps to the free coordinates, and drops collinear directions whose slope is rounding.

        Without that, rounding would push the weights of collinear columns far apart.
        """
        xp = namespace(slope)
        basis = self.basis if free is None else backend.orthonormalizer(self.root, free)
        flatness, whitened = self._flatness(basis), slope @ basis
        rounding = self._squared_rounding(slope, flatness, unit, _SUM_ROUNDING * eps)
        useless = _is_collinear(flatness, eps) & (whitened**2 <= rounding)

        def drop(mass: DenseMass) -> DenseMass:
            weights = whitened * useless
            dropped = basis @ xp.nan_to_num(-weights / xp.linalg.norm(weights))
            return mass._replace(basis=basis * ~useless, dropped=dropped)

        return backend.when(useless.any(), drop, self._replace(basis=basis))


def _is_collinear(flatness: Array, eps: float) -> Array:
    return flatness * (_COLLINEAR * eps) ** 2 > 1


class _Factored(NamedTuple):
    factor: Array
    ridge: Array
    saddle: Array


def _factor(matrix: Array, eps: float, interior: Array | None = None) -> _Factored:
    """The Cholesky factor of a matrix with a unit diagonal, after adding the ridge that it needs.

    Negative curvatures count by their size (Dauphin et al., 2014). If some lie among the interior
    coordinates, all are raised, since the quadratic model is then good only nearby.
    """
    xp = namespace(matrix)

    def mend(_: _Factored) -> _Factored:
        curvatures, axes = xp.linalg.eigh(matrix)
        ridge = _RIDGE * eps * xp.sqrt(xp.abs(curvatures).max(initial=1))
        saddle = xp.asarray(False)
        if interior is not None:
            lowest = backend.when(
                ~interior.all(),
                lambda _: xp.linalg.eigvalsh(matrix * interior * interior[:, None])[0],
                curvatures[0],
            )
            saddle = lowest < _SADDLE_CURVATURE
            ridge -= _DAMPING * lowest * saddle
        factor = backend.cholesky((axes * (xp.abs(curvatures) + ridge)) @ axes.T)
        return _Factored(factor, ridge.astype(matrix.dtype), saddle)

    ridge = xp.asarray(_RIDGE * eps, matrix.dtype)
    factor = backend.cholesky(matrix + ridge * xp.eye(len(matrix), dtype=matrix.dtype))
    plain = _Factored(factor, ridge, xp.asarray(False))
    return backend.when(~xp.isfinite(factor[-1, -1]), mend, plain)


def _sizes(matrix: Array) -> Array:
    """The diagonal of a positive matrix, and a stand-in where a saddle's is too small."""
    xp = namespace(matrix)
    entries = xp.abs(matrix)
    shares = xp.where(entries > 0, entries / xp.maximum(entries, xp.diagonal(entries)), 0)
    return xp.max(entries * shares, 1)


def fit_dense(
    hessian_times: Callable[[Array], Array], guess: Array, interior: Array, eps: float
) -> DenseMass:
    """Factors the Hessian, and then again in its own basis for as long as rounding blurs it.

    A column far from zero beside an intercept gives a curvature that rounding hides in the
    Hessian's entries. A product along that direction still shows it, as in Cholesky QR2
    (Fukaya et al., 2014).

    Args:
        hessian_times: Multiplies the rows of a matrix by the Hessian.
        guess: The mass of each coordinate, should it show no curvature.
        interior: The coordinates that no bound or kink holds, among which a saddle counts.
        eps: The relative rounding.
    """
    xp = namespace(guess)
    hessian = xp.nan_to_num(
        hessian_times(xp.eye(len(guess), dtype=guess.dtype)), posinf=0, neginf=0
    )
    sizes = _sizes(hessian)
    blind = sizes < xp.finfo(guess.dtype).tiny / eps
    diagonal = xp.where(blind, guess, sizes)
    scales = xp.sqrt(diagonal)
    scaled = hessian / scales / scales[:, None] + xp.diag(blind)
    factor, ridge, saddle = _factor(scaled, eps, interior)
    least = diagonal * xp.where(blind, 1, (_LEAST_ROOT * eps) ** 2).astype(guess.dtype)

    def refine(state: tuple) -> tuple:
        rounds, root, basis, _ = state
        # With the flattest last, no other direction takes on a multiple of a collinear one.
        before = diagonal @ (basis * basis)
        order = xp.argsort(before)
        root, basis = root[order], basis[:, order]
        products = hessian_times(basis.T) + basis.T * least
        # Of two mirrored entries, the product along the flatter direction has less rounding.
        whitened = xp.tril(xp.nan_to_num(products @ basis, posinf=0, neginf=0))
        whitened = whitened + xp.tril(whitened, -1).T
        scales = xp.sqrt(xp.maximum(_sizes(whitened), least @ (basis * basis)))
        factor = _factor(whitened / scales / scales[:, None], eps).factor
        inverse = backend.triangular_inverse(factor)
        basis = (basis / scales) @ inverse
        # Go on while a direction that is flat, but not yet known to be collinear, still changes.
        flatness = diagonal @ (basis * basis)
        unsure = (eps * flatness > 1) & ~_is_collinear(flatness / 4, eps)
        # The rounding of a long sum can hide that change.
        changed = (flatness > 2 * before[order]) | (flatness * (_SUM_ROUNDING * eps) ** 2 > 1)
        return rounds + 1, (factor * scales) @ root, basis, (unsure & changed).any()

    inverse = backend.triangular_inverse(factor)
    blurred = 16 * ridge * xp.max(xp.sum(inverse * inverse, 0)) > 1
    start = 1, factor * scales, inverse / scales[:, None], blurred & ~saddle
    _, root, basis, _ = backend.loop(lambda s: s[3] & (s[0] < _ROUNDS), refine, start)
    return DenseMass(root, basis, diagonal, blind, saddle, xp.zeros_like(guess))

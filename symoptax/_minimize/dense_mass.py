"""A mass that is the whole Hessian, held as a square root so that float32 can carry it."""

from collections.abc import Callable
from typing import NamedTuple

from symoptax._minimize import backend
from symoptax._minimize.backend import Array, namespace

# In units of eps. The rounding of a Hessian with a unit diagonal stays below this ridge.
_RIDGE = 64
_ROUNDS = 6
# Columns that agree to within this many eps are taken to be collinear.
_COLLINEAR = 16
# Summing a million sorted rows can leave this many eps of an example's gradient.
_GRADIENT_ROUNDING = 256
_SADDLE_CURVATURE = -1e-3  # Of a Hessian with a unit diagonal.


class DenseMass(NamedTuple):
    """M = RᵀR, with the Hessian's curvatures made positive.

    Attributes:
        root: R, upper triangular.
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

    def collinear(self, eps: float) -> Array:
        """Whether some combination of the coordinates has no curvature beyond rounding."""
        return (self.diagonal @ (self.basis * self.basis)).max() * (_COLLINEAR * eps) ** 2 > 1

    def focus(self, slope: Array, free: Array | None, unit: Array, eps: float) -> "DenseMass":
        """Keeps to the free coordinates, and drops the flat directions in which the slope is only rounding.

        Without that, rounding would push the weights of collinear columns far apart.
        """
        xp = namespace(slope)
        basis = self.basis if free is None else backend.orthonormalizer(self.root, free)
        flatness = self.diagonal @ (basis * basis)  # 1 over the curvature, as a share of the usual.
        size = unit + xp.max(slope * (slope / self.diagonal))
        collinear = flatness * (_COLLINEAR * eps) ** 2 > 1
        rounding = eps**2 * flatness * size
        ignored = xp.where(
            collinear, _GRADIENT_ROUNDING**2 * rounding, xp.minimum(rounding, 8 * eps * size)
        )
        whitened = slope @ basis
        squares = whitened**2
        useful = xp.where(collinear, squares > ignored, (eps * flatness < 1) | (squares >= ignored))

        def drop(mass: DenseMass) -> DenseMass:
            weights = whitened * (collinear & ~useful)
            dropped = basis @ xp.nan_to_num(-weights / xp.linalg.norm(weights))
            return mass._replace(basis=basis * useful, dropped=dropped)

        return backend.when(~useful.all(), drop, self._replace(basis=basis))


def _factor(matrix: Array, eps: float) -> tuple[Array, Array]:
    """The Cholesky factor of a matrix with a unit diagonal, and whether it had to be mended."""
    xp = namespace(matrix)
    identity = xp.eye(len(matrix), dtype=matrix.dtype)

    def mend(_: Array) -> Array:
        curvatures, axes = xp.linalg.eigh(matrix)
        ridge = _RIDGE * eps * xp.sqrt(xp.abs(curvatures).max(initial=1))
        return backend.cholesky((axes * (xp.abs(curvatures) + ridge)) @ axes.T)

    factor = backend.cholesky(matrix + _RIDGE * eps * identity)
    failed = ~xp.isfinite(factor[-1, -1])
    return backend.when(failed, mend, factor), failed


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
    factor, mended = _factor(scaled, eps)
    saddle = backend.when(
        mended,
        lambda _: xp.linalg.eigvalsh(scaled * interior * interior[:, None])[0] < _SADDLE_CURVATURE,
        mended,
    )
    least = diagonal * xp.where(blind, 1, (_COLLINEAR / 4 * eps) ** 2).astype(guess.dtype)

    def refine(state: tuple) -> tuple:
        rounds, root, basis, _ = state
        products = hessian_times(basis.T) + basis.T * least
        whitened = xp.nan_to_num(products @ basis, posinf=0, neginf=0)
        # Of two mirrored entries, the product along the flatter direction has less rounding.
        flatness = diagonal @ (basis * basis)
        whitened = xp.where(flatness[:, None] > flatness, whitened, whitened.T)
        scales = xp.sqrt(xp.maximum(_sizes(whitened), least @ (basis * basis)))
        factor, mended = _factor(whitened / scales / scales[:, None], eps)
        inverse = backend.triangular_inverse(factor)
        basis = (basis / scales) @ inverse
        # Go on while a direction that is flat, but not yet known to be collinear, still changes.
        flatness = diagonal @ (basis * basis)
        unsure = (eps * flatness > 1) & (flatness * (_COLLINEAR * eps) ** 2 < 4)
        changed = (xp.sum(inverse * inverse, 0) > 1.25) | mended
        return rounds + 1, (factor * scales) @ root, basis, (unsure & changed).any()

    inverse = backend.triangular_inverse(factor)
    blurred = 16 * _RIDGE * eps * xp.max(xp.sum(inverse * inverse, 0)) > 1
    start = 1, factor * scales, inverse / scales[:, None], blurred
    _, root, basis, _ = backend.loop(lambda s: s[3] & (s[0] < _ROUNDS), refine, start)
    return DenseMass(root, basis, diagonal, blind, saddle, xp.zeros_like(guess))

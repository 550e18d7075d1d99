"""A mass that is the whole Hessian, held as a square root so that float32 can carry it."""

from typing import NamedTuple

from symoptax._minimize import backend
from symoptax._minimize.backend import Array, Operator, finite_or_zero, namespace

# A point is a saddle if the Hessian, scaled to a unit diagonal, has an eigenvalue below this. It is
# far beyond rounding, so a flat direction of a convex loss never counts.
SADDLE_CURVATURE = -1e-3

# The constants of this group are in units of eps.
_RIDGE = 64  # The rounding of a Hessian with a unit diagonal stays below this.
_COLLINEAR = 16  # Columns that agree this closely are taken to be collinear.
_LEAST_ROOT = _COLLINEAR / 4  # The root of the curvature that a collinear direction is given.
_SYMMETRY_CURVATURE = 1024  # Enough to stop a drift, and too little to hold back an L1 penalty.
_ROW_ROUNDING = 32  # The error of one row's gradient.
_SUM_ROUNDING = 256  # The error of a sum over a million sorted rows.

_MAX_FACTORINGS = 6  # Each resolves curvatures about eps times smaller, so few are ever needed.
_RIDGE_SHARE = 1 / 16  # A curvature is resolved once the ridge is less than this share of it.
_DAMPING = 0.3  # At a saddle, all curvatures rise by this share of the most negative one.
_TEST_LENGTH = 0.2  # In √dispersion: as long as can be while the loss is still quadratic.
_UNCHANGED = 0.2  # A slope that changes by this share of what M predicts has not changed.


class DenseMass(NamedTuple):
    """M = RᵀR, with the Hessian's curvatures made positive.

    Attributes:
        root: R.
        basis: The columns B with BᵀMB = I that a step may use. At first B = R⁻¹.
        diagonal: The curvature D along each coordinate.
        guessed: The coordinates that showed no curvature, whose mass is a guess.
        saddle: Whether the Hessian has a curvature below `SADDLE_CURVATURE`.
        dropped: A direction that steps ignore or misjudge, along which the loss must prove flat.
    """

    root: Array
    basis: Array
    diagonal: Array
    guessed: Array
    saddle: Array
    dropped: Array

    def solve(self, vector: Array) -> Array:
        """M⁻¹v = BBᵀv."""
        return self.basis @ (vector @ self.basis)

    def times(self, vector: Array) -> Array:
        """Mv."""
        return (self.root @ vector) @ self.root

    def squared_norm(self, x: Array) -> Array:
        """xᵀMx, for a vector or for each row of a matrix."""
        return ((x @ self.root.T) ** 2).sum(-1)

    def decrement(self, grad: Array) -> Array:
        """gᵀM⁻¹g/2."""
        whitened = grad @ self.basis
        return whitened @ whitened / 2

    def collinear(self, eps: float) -> Array:
        """Whether some combination of the coordinates has no curvature beyond rounding."""
        return _is_collinear(_inflation(self.diagonal, self.basis), eps).any()

    def _slope_is_rounding(
        self, grad: Array, basis: Array, inflation: Array, dispersion: Array, error: float
    ) -> Array:
        """For each column b, whether (gᵀb)² ≤ error²·bᵀDb·(dispersion + max gᵢ²/Dᵢ)."""
        row_gradient = dispersion + (grad * (grad / self.diagonal)).max()
        return (grad @ basis) ** 2 <= error**2 * inflation * row_gradient

    def damp_symmetries(
        self, grad: Array, gradient_after: Operator, dispersion: Array, eps: float
    ) -> "DenseMass":
        """Makes heavy the flat directions along which a test step changes no slope.

        They are symmetries of the loss, such as a shift of all the biases of a softmax. Their
        slope and curvature are only rounding, and the quotient of the two would be a long step.
        `grad` is the gradient where the mass was fitted, and `gradient_after` that a step away.
        """
        xp, inflation = namespace(grad), _inflation(self.diagonal, self.basis)
        suspect = (_RIDGE * eps * inflation > 1) & self._slope_is_rounding(
            grad, self.basis, inflation, dispersion, _ROW_ROUNDING * eps
        )

        def test(mass: DenseMass) -> DenseMass:
            lengths = _TEST_LENGTH * xp.sqrt(dispersion) * suspect
            change = gradient_after(self.basis @ lengths) - grad
            unchanged = abs(change @ self.basis) < _UNCHANGED * lengths
            weights = xp.where(unchanged, xp.sqrt(_SYMMETRY_CURVATURE * eps * inflation), 1)
            # Rounding can fool this test, or hide a slope, so the flattest are checked at the end.
            followed = suspect & ~_is_collinear(inflation, eps)  # `restrict` sees to the others.
            doubtful = (unchanged | followed) & _hidden_by_rounding(inflation, eps)
            return mass._replace(
                root=weights[:, None] * self.root,
                basis=self.basis / weights,
                dropped=_downhill(grad, self.basis, doubtful),
            )

        return backend.apply_if(suspect.any(), test, self)

    def restrict(
        self, grad: Array, free: Array | None, dispersion: Array, eps: float
    ) -> "DenseMass":
        """Keeps to the free coordinates, and drops collinear directions whose slope is rounding.

        Without that, rounding would push the weights of collinear columns far apart.
        """
        mass = self
        if free is not None:
            basis = backend.orthonormalizer(self.root, free)
            mass = self._replace(basis=basis, dropped=0 * self.dropped)
        inflation = _inflation(self.diagonal, mass.basis)
        useless = _is_collinear(inflation, eps) & self._slope_is_rounding(
            grad, mass.basis, inflation, dispersion, _SUM_ROUNDING * eps
        )

        def drop(mass: DenseMass) -> DenseMass:
            dropped = mass.dropped + _downhill(grad, mass.basis, useless)
            return mass._replace(basis=mass.basis * ~useless, dropped=dropped)

        return backend.apply_if(useless.any(), drop, mass)


def _downhill(grad: Array, basis: Array, columns: Array) -> Array:
    """The steepest descent among some columns of a basis, of unit length in M, or 0."""
    xp, slopes = namespace(grad), (grad @ basis) * columns
    return basis @ xp.nan_to_num(-slopes / xp.linalg.norm(slopes))


def _inflation(diagonal: Array, basis: Array) -> Array:
    """The variance inflation factor bᵀDb / bᵀMb of each column b. It is large where M is flat."""
    return diagonal @ (basis * basis)


def _is_collinear(inflation: Array, eps: float) -> Array:
    return inflation * (_COLLINEAR * eps) ** 2 > 1


def _hidden_by_rounding(inflation: Array, eps: float) -> Array:
    """Whether the error of a long sum can be as large as a real effect along a direction."""
    return inflation * (_SUM_ROUNDING * eps) ** 2 > 1


class _Cholesky(NamedTuple):
    upper: Array
    ridge: Array
    saddle: Array


def _modified_cholesky(matrix: Array, eps: float, interior: Array | None = None) -> _Cholesky:
    """Factors A + ridge·I for an A with a unit diagonal or, if that fails, |A| + ridge·I.

    |A| has the absolute values of A's eigenvalues (Dauphin et al., 2014). If A is a saddle's on the
    interior coordinates the ridge grows, since the quadratic model is then good only nearby.
    """
    xp = namespace(matrix)

    def factor_absolute(_: _Cholesky) -> _Cholesky:
        curvatures, axes = xp.linalg.eigh(matrix)
        ridge = _RIDGE * eps * xp.sqrt(xp.abs(curvatures).max(initial=1))
        saddle = xp.asarray(False)
        if interior is not None:
            lowest = backend.apply_if(
                ~interior.all(),
                lambda _: xp.linalg.eigvalsh(matrix * interior * interior[:, None])[0],
                curvatures[0],
            )
            saddle = lowest < SADDLE_CURVATURE
            ridge -= _DAMPING * lowest * saddle
        upper = backend.cholesky((axes * (xp.abs(curvatures) + ridge)) @ axes.T)
        return _Cholesky(upper, ridge.astype(matrix.dtype), saddle)

    ridge = xp.asarray(_RIDGE * eps, matrix.dtype)
    upper = backend.cholesky(matrix + ridge * xp.eye(len(matrix), dtype=matrix.dtype))
    plain = _Cholesky(upper, ridge, saddle=xp.asarray(False))
    return backend.apply_if(~xp.isfinite(upper[-1, -1]), factor_absolute, plain)


def _diagonal_sizes(matrix: Array) -> Array:
    """The maximum over j of Aᵢⱼ² / max(|Aᵢⱼ|, |Aⱼⱼ|).

    That is Aᵢᵢ for a positive matrix, and is still positive where a saddle's diagonal is zero.
    """
    xp = namespace(matrix)
    entries = xp.abs(matrix)
    shares = xp.where(entries > 0, entries / xp.maximum(entries, xp.diagonal(entries)), 0)
    return xp.max(entries * shares, 1)


class _Refinement(NamedTuple):
    factorings: Array
    mass: DenseMass
    unresolved: Array


def _refine(old: _Refinement, hessian_times: Operator, eps: float) -> _Refinement:
    """Factors the Hessian in the mass's own basis, BᵀHB = CᵀC, and sets R ← CR and B ← BC⁻¹.

    A column far from zero beside an intercept gives a curvature that rounding hides in the
    Hessian's entries. A product along that direction still shows it, as in Cholesky QR2
    (Fukaya et al., 2014).
    """
    mass, diagonal, xp = old.mass, old.mass.diagonal, namespace(old.mass.diagonal)
    floor = diagonal * xp.where(mass.guessed, 1, (_LEAST_ROOT * eps) ** 2).astype(diagonal.dtype)
    # With the flattest last, no other direction takes on a multiple of a collinear one.
    before = _inflation(diagonal, mass.basis)
    order = xp.argsort(before)
    root, basis = mass.root[order], mass.basis[:, order]
    products = hessian_times(basis.T) + basis.T * floor
    # Of two mirrored entries, the product along the flatter direction has less rounding.
    whitened = xp.tril(finite_or_zero(products @ basis))
    whitened = whitened + xp.tril(whitened, -1).T
    scales = xp.sqrt(xp.maximum(_diagonal_sizes(whitened), floor @ (basis * basis)))
    upper = _modified_cholesky(whitened / scales / scales[:, None], eps).upper
    basis = (basis / scales) @ backend.triangular_inverse(upper)
    mass = mass._replace(root=(upper * scales) @ root, basis=basis)
    unresolved = _unresolved(before[order], _inflation(diagonal, basis), eps)
    return _Refinement(old.factorings + 1, mass, unresolved)


def _unresolved(before: Array, after: Array, eps: float) -> Array:
    """Whether a flat direction, not yet clearly collinear, has still doubled its inflation."""
    flat = (eps * after > 1) & ~_is_collinear(after, eps / 2)
    return (flat & ((after > 2 * before) | _hidden_by_rounding(after, eps))).any()


def fit_dense(hessian_times: Operator, guess: Array, interior: Array, eps: float) -> DenseMass:
    """Factors D^-½·H·D^-½, and refines the factor for as long as rounding hides a curvature.

    Args:
        hessian_times: Multiplies the rows of a matrix by the Hessian.
        guess: The mass of each coordinate, should it show no curvature.
        interior: The coordinates among which a saddle counts.
        eps: The relative rounding error.
    """
    xp = namespace(guess)
    hessian = finite_or_zero(hessian_times(xp.eye(len(guess), dtype=guess.dtype)))
    sizes = _diagonal_sizes(hessian)
    guessed = sizes < xp.finfo(guess.dtype).tiny / eps
    diagonal = xp.where(guessed, guess, sizes)
    scales = xp.sqrt(diagonal)
    scaled = hessian / scales / scales[:, None] + xp.diag(guessed)
    upper, ridge, saddle = _modified_cholesky(scaled, eps, interior)
    inverse = backend.triangular_inverse(upper)
    mass = DenseMass(
        root=upper * scales,
        basis=inverse / scales[:, None],
        diagonal=diagonal,
        guessed=guessed,
        saddle=saddle,
        dropped=xp.zeros_like(guess),
    )
    unresolved = (ridge * xp.max(xp.sum(inverse * inverse, 0)) > _RIDGE_SHARE) & ~saddle
    return backend.while_loop(
        lambda last: last.unresolved & (last.factorings < _MAX_FACTORINGS),
        lambda last: _refine(last, hessian_times, eps),
        _Refinement(xp.int32(1), mass, unresolved),
    ).mass

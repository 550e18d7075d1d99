"""A mass for many parameters: a scale for each, and a sketch of the stiffest directions."""

import math
from typing import NamedTuple

import numpy as np

from symoptax._minimize import backend
from symoptax._minimize.backend import Array, Operator, finite_or_zero, namespace

_MAX_EQUILIBRATIONS = 12  # Each about halves the logarithm of the rows' imbalance.
_PROBE_NOISE = 2.0  # Rows of the Hessian may seem to differ by this factor when they are equal.
_BALANCED = _PROBE_NOISE**3  # Equilibration ends once the rows are within this factor.
# A penalty gives many directions one curvature, and L-BFGS deals with them all at once. Scaling
# would part them, so at first it is done only if the rows differ by this factor.
_UNBALANCED = 300.0
_OUTLIER = 8  # Chance seldom takes a squared normal variable beyond this many times its mean.
# Eigenvalues below this many eps of the largest are rounding: of ΩᵀHΩ, and of the sketch.
_CORE_ROUNDING, _SKETCH_ROUNDING = 16, 64


class LowRankMass(NamedTuple):
    """M = S⁻¹(I + WᵀW)S⁻¹, from a Nyström sketch (Frangella, Tropp and Udell, 2023).

    On the free coordinates its inverse is S(I - UᵀU)²S, which rounding cannot make indefinite.

    Attributes:
        scales: The diagonal of S.
        factor: W.
        inverse_factor: U.
        free: The coordinates that a step may use.
        diagonal: The size D of the curvature along each coordinate.
        guessed: The coordinates that showed no curvature, whose mass is a guess.
    """

    scales: Array
    factor: Array
    inverse_factor: Array
    free: Array
    diagonal: Array
    guessed: Array

    def solve(self, vector: Array) -> Array:
        """M⁻¹v."""
        scales = self.scales * self.free
        vector = scales * vector
        for _ in range(2):
            vector = vector - (self.inverse_factor @ vector) @ self.inverse_factor
        return scales * vector

    def times(self, vector: Array) -> Array:
        """Mv."""
        scaled = vector / self.scales
        return (scaled + (self.factor @ scaled) @ self.factor) / self.scales

    def squared_norm(self, x: Array) -> Array:
        """xᵀMx, for a vector or for each row of a matrix."""
        scaled = x / self.scales
        return (scaled**2).sum(-1) + ((scaled @ self.factor.T) ** 2).sum(-1)

    def decrement(self, grad: Array) -> Array:
        """Σ gᵢ²/2Dᵢ, which is what steps along single coordinates would take off the loss.

        An outlier among the terms counts for all, since a flat direction may show in no other.
        """
        terms = grad * (grad / self.diagonal) / 2
        count = (terms > 0).sum().astype(terms.dtype)
        return namespace(grad).maximum(terms.sum(), count * terms.max() / _OUTLIER)

    def restrict(
        self, grad: Array, free: Array | None, dispersion: Array, eps: float
    ) -> "LowRankMass":
        """Keeps to the free coordinates. The other arguments matter only to a dense mass."""
        if free is None:
            return self
        factor = self.factor * free
        curvatures, axes = namespace(grad).linalg.eigh(factor @ factor.T)
        return self._replace(inverse_factor=_inverse_factor(factor, curvatures, axes), free=free)


def _inverse_factor(factor: Array, curvatures: Array, axes: Array) -> Array:
    """U = diag(r + r²)^-½·QᵀW, where WWᵀ = Q·diag(λ)·Qᵀ and r = √(1 + λ)."""
    xp = namespace(factor)
    roots = xp.sqrt(1 + xp.maximum(curvatures, 0))
    return (axes / xp.sqrt(roots * (1 + roots))).T @ factor


def _root_mean_square(products: Array) -> Array:
    """Of each column, without overflow."""
    xp = namespace(products)
    peak = xp.max(xp.abs(products), 0)
    return xp.where(peak > 0, peak * xp.sqrt(xp.mean((products / peak) ** 2, 0)), 0)


class _Sketch(NamedTuple):
    """The scaled Hessian SHS, as seen through random probes Ω.

    Attributes:
        rounds: How many scalings have been tried.
        scales: The diagonal of S.
        products: Y = SHSΩ, with a row for each probe.
        row_norms: Estimates of the norms of the rows of SHS.
        imbalance: The logarithms of those norms, less their mean.
    """

    rounds: Array
    scales: Array
    products: Array
    row_norms: Array
    imbalance: Array


def _equilibrate(hessian_times: Operator, probes: Array, thorough: Array) -> _Sketch:
    """Repeats Sᵢ ← Sᵢ / √‖row i of SHS‖ until the rows are alike (Bradley and Murray, 2011)."""
    xp = namespace(probes)

    def sketch(scales: Array, rounds: Array) -> _Sketch:
        products = finite_or_zero(scales * hessian_times(scales * probes))
        norms = _root_mean_square(products)
        logs = xp.log(xp.where(norms > 0, norms, xp.nan))
        mean = xp.nansum(logs) / xp.maximum(xp.sum(norms > 0), 1).astype(probes.dtype)
        return _Sketch(rounds + 1, scales, products, norms, xp.nan_to_num(logs - mean))

    def unbalanced(last: _Sketch) -> Array:
        limit = xp.where(thorough | (last.rounds > 1), math.log(_BALANCED), math.log(_UNBALANCED))
        return (xp.abs(last.imbalance).max() > limit) & (last.rounds < _MAX_EQUILIBRATIONS)

    def rescale(last: _Sketch) -> _Sketch:
        noise = xp.clip(last.imbalance, -math.log(_PROBE_NOISE), math.log(_PROBE_NOISE))
        return sketch(last.scales * xp.exp((noise - last.imbalance) / 2), last.rounds)

    return backend.while_loop(unbalanced, rescale, sketch(xp.ones_like(probes[0]), xp.int32(0)))


def _nystrom(probes: Array, products: Array, eps: float) -> Array:
    """An F with FᵀF = Y|ΩᵀY|⁺Yᵀ, where |·| takes the absolute values of the eigenvalues."""
    xp = namespace(probes)
    core = probes @ products.T
    values, vectors = xp.linalg.eigh((core + core.T) / 2)
    sizes = xp.abs(values)
    weights = xp.where(sizes > _CORE_ROUNDING * eps * sizes.max(), 1 / xp.sqrt(sizes), 0)
    return (vectors * weights).T @ products


def fit_low_rank(
    hessian_times: Operator,
    guess: Array,
    interior: Array,
    eps: float,
    *,
    rank: int,
    thorough: Array,
) -> LowRankMass:
    """Equilibrates the Hessian, and approximates the result by FᵀF + λI.

    λ is the least curvature that the sketch F resolves, and stands for all that it lacks. The first
    arguments are those of `fit_dense`. `thorough` equilibrates even rows that differ only mildly.
    """
    xp, tiny = namespace(guess), np.finfo(guess.dtype).tiny
    too_few_interior = interior.sum() < 2 * rank
    probes = backend.random_signs(guess, rank) * (interior | too_few_interior)
    sketch = _equilibrate(hessian_times, probes, thorough)
    peak = xp.maximum(sketch.row_norms.max(), tiny)  # Dividing by it keeps squares finite.
    root = _nystrom(probes, sketch.products / peak, eps)
    curvatures, axes = xp.linalg.eigh(root @ root.T)
    resolved = curvatures > _SKETCH_ROUNDING * eps * curvatures[-1]
    least = xp.where(resolved.any(), xp.where(resolved, curvatures, xp.inf).min(), 1)
    factor = root / xp.sqrt(least)
    diagonal = sketch.row_norms / sketch.scales / sketch.scales
    guessed = diagonal < tiny / eps
    return LowRankMass(
        scales=xp.where(guessed, 1 / xp.sqrt(guess), sketch.scales / xp.sqrt(least * peak)),
        factor=factor,
        inverse_factor=_inverse_factor(factor, curvatures / least, axes),
        free=xp.ones_like(guessed),
        diagonal=xp.where(guessed, guess, diagonal),
        guessed=guessed,
    )

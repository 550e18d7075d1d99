"""A mass for many parameters: a scale for each, and the stiffest directions that remain."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from symoptax._minimize import backend
from symoptax._minimize.backend import Array, namespace

_SCALING_ROUNDS = 12
_STANDS_OUT = 8
_SADDLE_CURVATURE = -1e-2  # Of the largest in the sketch.
# A penalty gives many directions one curvature, and secants deal with them all at once. Scaling
# would part them, so at first it is done only if the rows of the Hessian differ this much.
_UNEVEN = 300.0
_EVEN = 2.0  # Below this factor, differences are the noise of the probes.


class LowRankMass(NamedTuple):
    """M = S⁻¹(I + WᵀW)S⁻¹, from a Nyström sketch (Frangella, Tropp and Udell, 2023).

    On the free coordinates its inverse is S(I - UᵀU)²S, which rounding cannot make indefinite.

    Attributes:
        scales: The diagonal of S.
        stiffness: W.
        softening: U.
        free: The coordinates that a step may use.
        diagonal: The size of the curvature along each coordinate.
        blind: The coordinates that showed no curvature, whose mass is a guess.
        saddle: Whether the loss was seen to curve downwards somewhere.
    """

    scales: Array
    stiffness: Array
    softening: Array
    free: Array
    diagonal: Array
    blind: Array
    saddle: Array

    def velocity(self, momentum: Array) -> Array:
        """M⁻¹ times a vector."""
        scales = self.scales * self.free
        vector = scales * momentum
        for _ in range(2):
            vector = vector - (self.softening @ vector) @ self.softening
        return scales * vector

    def times(self, x: Array) -> Array:
        """M times a vector."""
        scaled = x / self.scales
        return (scaled + (self.stiffness @ scaled) @ self.stiffness) / self.scales

    def squared_length(self, x: Array) -> Array:
        """xᵀMx, for a vector or for each row of a matrix."""
        scaled = x / self.scales
        return (scaled**2).sum(-1) + ((scaled @ self.stiffness.T) ** 2).sum(-1)

    def gain(self, slope: Array) -> Array:
        """What steps along single coordinates would take off the loss.

        One that stands out counts for all, since a flat direction may show in no other.
        """
        gains = slope * (slope / self.diagonal) / 2
        count = (gains > 0).sum().astype(gains.dtype)
        return namespace(slope).maximum(gains.sum(), count * gains.max() / _STANDS_OUT)

    def focus(self, slope: Array, free: Array | None, unit: Array, eps: float) -> "LowRankMass":
        """Keeps to the free coordinates."""
        if free is None:
            return self
        stiffness = self.stiffness * free
        curvatures, axes = namespace(slope).linalg.eigh(stiffness @ stiffness.T)
        return self._replace(softening=_softening(stiffness, curvatures, axes), free=free)


def _softening(stiffness: Array, curvatures: Array, axes: Array) -> Array:
    """The U for which (I - UᵀU)² inverts I + WᵀW, given W and the eigenpairs of WWᵀ."""
    xp = namespace(stiffness)
    roots = xp.sqrt(1 + xp.maximum(curvatures, 0))
    return (axes / xp.sqrt(roots * (1 + roots))).T @ stiffness


def random_signs(like: Array, count: int) -> Array:
    """Rows of ±1, the same at every call."""
    if namespace(like) is np:
        bits = np.random.default_rng(0).integers(2, size=(count, len(like)), dtype=np.int8)
        return (2 * bits - 1).astype(like.dtype)
    return jax.random.rademacher(jax.random.key(0), (count, len(like)), like.dtype)


def _row_sizes(products: Array) -> Array:
    """The root mean square over the probes, without overflow."""
    xp = namespace(products)
    peak = xp.max(xp.abs(products), 0)
    return xp.where(peak > 0, peak * xp.sqrt(xp.mean((products / peak) ** 2, 0)), 0)


def _nystrom(probes: Array, products: Array, eps: float) -> tuple[Array, Array]:
    """A root F with FᵀF = Yᵀ(ΩYᵀ)⁺Y, and whether ΩYᵀ has a negative eigenvalue."""
    xp = namespace(probes)
    core = probes @ products.T
    values, vectors = xp.linalg.eigh((core + core.T) / 2)
    sizes = xp.abs(values)
    weights = xp.where(sizes > 16 * eps * sizes.max(), 1 / xp.sqrt(sizes), 0)
    return (vectors * weights).T @ products, values[0] < _SADDLE_CURVATURE * sizes.max()


class _Sketch(NamedTuple):
    """Products with the scaled Hessian, the sizes of its rows, and their logs less the mean."""

    rounds: Array
    scales: Array
    products: Array
    sizes: Array
    excess: Array


def fit_low_rank(
    hessian_times: Callable[[Array], Array],
    guess: Array,
    interior: Array,
    eps: float,
    *,
    rank: int,
    thorough: Array,
) -> LowRankMass:
    """Evens out the Hessian's rows (Bradley and Murray, 2011), and sketches it.

    The first arguments are those of `fit_dense`. The probes keep to the interior coordinates, if
    there are enough. `thorough` evens out the rows even if they differ only mildly.
    """
    xp = namespace(guess)
    probes = random_signs(guess, rank) * (interior | (interior.sum() < 2 * rank))

    def sketch(scales: Array, rounds: Array) -> _Sketch:
        products = scales * hessian_times(scales * probes)
        products = xp.where(xp.isfinite(products), products, 0)
        sizes = _row_sizes(products)
        logs = xp.log(xp.where(sizes > 0, sizes, xp.nan))
        typical = xp.nansum(logs) / xp.maximum(xp.sum(sizes > 0), 1).astype(guess.dtype)
        return _Sketch(rounds + 1, scales, products, sizes, xp.nan_to_num(logs - typical))

    def uneven(last: _Sketch) -> Array:
        limit = xp.where(thorough | (last.rounds > 1), math.log(_EVEN**3), math.log(_UNEVEN))
        return (xp.abs(last.excess).max() > limit) & (last.rounds < _SCALING_ROUNDS)

    def rescale(last: _Sketch) -> _Sketch:
        noise = xp.clip(last.excess, -math.log(_EVEN), math.log(_EVEN))
        return sketch(last.scales * xp.exp((noise - last.excess) / 2), last.rounds)

    first = sketch(xp.ones_like(guess), xp.int32(0))
    _, scales, products, sizes, _ = backend.loop(uneven, rescale, first)
    peak = xp.maximum(sizes.max(), xp.finfo(guess.dtype).tiny)
    root, saddle = _nystrom(probes, products / peak, eps)
    curvatures, axes = xp.linalg.eigh(root @ root.T)
    # The least curvature that the sketch resolves stands for all the directions that it lacks.
    resolved = curvatures > 64 * eps * curvatures[-1]
    rest = backend.select(
        resolved.any(), xp.where(resolved, curvatures, xp.inf).min(), 0 * peak + 1
    )
    stiffness = root / xp.sqrt(rest)
    blind = sizes / scales / scales < xp.finfo(guess.dtype).tiny / eps
    return LowRankMass(
        scales=xp.where(blind, 1 / xp.sqrt(guess), scales / xp.sqrt(rest * peak)),
        stiffness=stiffness,
        softening=_softening(stiffness, curvatures / rest, axes),
        free=xp.ones_like(blind),
        diagonal=xp.where(blind, guess, sizes / scales / scales),
        blind=blind,
        saddle=saddle,
    )

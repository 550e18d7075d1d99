"""The mass of one leaf, and how it is learnt from gradients.

A matrix has the inverse mass p ↦ ApB. The factors are fitted so that the rows of AGB, and its
columns, are uncorrelated and of equal size. That is the whitening criterion of Xi-Lin Li's
preconditioned SGD, and has the fixed point of KL-Shampoo. It takes only matrix products.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from symoptax._core import norms, trees
from symoptax._core.statistics import inverse_root, running_mean
from symoptax._dynamics.schedules import fading_rate, step_number

_LARGEST_FACTOR = 300.0  # Relative to its size along the gradient.
_MEAN_RATE = 0.2  # Of `spread` and `rest`, which must keep up with each fit.
# Relative to a gradient. Below it the step shrinks with the momentum, so that noise alone moves a
# tile, or a rare token, more slowly than a signal does.
_RESTING_MOMENTUM = 0.25
_RIDGE = 8  # Rounding errors of a factor's largest entry, which keep it positive definite.
_POWER_STEPS = 2  # The estimate only caps a rate, so it may be rough.

# Bfloat16 on a TPU and TF32 on a GPU are enough to apply a factor. Fitting one needs full float32
# to keep it positive definite.
_APPLY, _FIT = "default", "highest"


def _product(x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.real(jnp.conj(x) * y)


def _mean_product(x: jax.Array, y: jax.Array, lengths: jax.Array) -> jax.Array:
    """The mean of x·y over a tile whose padding lies beyond `lengths`."""
    return _product(x, y).sum() / lengths.prod()


class DiagonalMass(NamedTuple):
    """A Newtonian mass for each entry: the root mean square of its gradient."""

    variance: jax.Array

    def track(self, grad: jax.Array, count: jax.Array) -> "DiagonalMass":
        squares = _product(grad, grad)
        # Zeros count, as in Adam, so that a rare feature takes a longer step when it comes.
        rate = jnp.maximum(1 / step_number(count), fading_rate(count)).astype(squares.dtype)
        return DiagonalMass(self.variance + rate * (squares - self.variance))

    def energy_and_velocity(self, momentum: jax.Array) -> tuple[jax.Array, jax.Array]:
        velocity = inverse_root(self.variance) * momentum
        return norms.inner(momentum, velocity) / 2, velocity


def _apply(factor: jax.Array | None, matrix: jax.Array, axis: int, precision: str) -> jax.Array:
    if factor is None:
        return matrix
    factor = factor.reshape(matrix.shape[axis], -1)
    return jnp.matmul(*((factor, matrix) if axis == 0 else (matrix, factor)), precision=precision)


def _largest_squared_singular_value(matrix: jax.Array) -> jax.Array:
    """Power steps from the longest row, which make no error on a matrix of rank one."""

    def power_step(_: int, vector: jax.Array) -> jax.Array:
        image = jnp.matmul(matrix, vector / jnp.linalg.norm(vector), precision=_APPLY)
        return jnp.matmul(image.conj(), matrix, precision=_APPLY).conj()

    longest_row = matrix[jnp.argmax(jnp.sum(jnp.abs(matrix) ** 2, 1))].conj()
    return jnp.linalg.norm(jax.lax.fori_loop(0, _POWER_STEPS, power_step, longest_row))


def _whiten_further(
    factor: jax.Array, white: jax.Array, columns: jax.Array, rate: jax.Array, peak: jax.Array
) -> jax.Array:
    """A ← TAT, with T = I - (rate/4)(WWᵀ/columns - I), brings W's rows closer to white.

    `peak` is the largest eigenvalue of WWᵀ. A rate below columns/peak keeps T positive definite.
    """
    factor = factor.reshape(len(white), -1)
    sizes = jnp.diag(factor).real
    rate = jnp.minimum(rate, columns / peak) / 4
    # Counting a large factor as variance stops its growth along directions with no gradient.
    diagonal = 1 + rate * (1 - jnp.minimum(sizes / _LARGEST_FACTOR, 2))

    def shrink(matrix: jax.Array) -> jax.Array:
        product = jnp.linalg.multi_dot([white, white.T.conj(), matrix], precision=_FIT)
        return diagonal[:, None] * matrix - rate / columns * product

    factor = shrink(shrink(factor).T.conj())
    ridge = _RIDGE * jnp.finfo(factor.dtype).eps * sizes.max()
    return ((factor + factor.T.conj()) / 2).ravel() + ridge * _identity_like(sizes != 0)


def _identity_like(used: jax.Array) -> jax.Array:
    """The flat identity, but for the padding, on which a factor is zero for good."""
    return (jnp.eye(len(used), dtype=bool) & used).ravel()


class KroneckerMass(NamedTuple):
    """A tile's mass. With q = mean(p·ApB), its energy is proportional to √(q + rest/16).

    So the step has a speed limit, as in relativity, which it nears while the gradients agree.
    Along an axis with no factor, each slice has a q, and so a speed limit, of its own.

    Every method takes the tile's `extent`: on each side, the number of its first slices that are
    not padding, and whether the last one holds a bias. Padding changes no result.

    Attributes:
        left: A, or None. It is stored flat, which more meshes can split evenly.
        right: B, or None.
        spread: The typical mean((ApB)²/q) of the momentum, which sizes the step.
        rest: The typical q of a gradient, or 0 before the first one.
        members: For a stack of masses, the labels of its kernels.
    """

    left: jax.Array | None
    right: jax.Array | None
    spread: jax.Array
    rest: jax.Array
    members: dict[str, None]

    @classmethod
    def create(
        cls, extent: jax.Array, sides: list[int | None], dtype: jax.typing.DTypeLike
    ) -> "KroneckerMass":
        """The mass before any fit. A side of None has no factor."""

        def identity(side: int, core: jax.Array, edge: jax.Array) -> jax.Array:
            index = jnp.arange(side)
            return _identity_like((index < core) | (index >= side - edge)).astype(dtype)

        left, right = (
            identity(side, *extent[axis]) if side else None for axis, side in enumerate(sides)
        )
        zero = jnp.zeros((), jnp.finfo(dtype).dtype)
        return cls(left, right, zero, zero, {})

    @property
    def factors(self) -> tuple[jax.Array | None, jax.Array | None]:
        """By axis."""
        return self.left, self.right

    def _lengths(self, extent: jax.Array) -> jax.Array:
        return extent.sum(1).astype(self.rest.dtype)

    def _slice_means(self, values: jax.Array, lengths: jax.Array) -> jax.Array:
        """Means over the axes that have a factor."""
        axes = tuple(axis for axis, factor in enumerate(self.factors) if factor is not None)
        return values.sum(axes, keepdims=True) / math.prod(lengths[axis] for axis in axes)

    def _slice_count(self, lengths: jax.Array) -> jax.Array | int:
        return math.prod(
            lengths[axis] for axis, factor in enumerate(self.factors) if factor is None
        )

    def _balanced(
        self, unit: jax.Array, lengths: jax.Array
    ) -> tuple["KroneckerMass", jax.Array, jax.Array]:
        """Rescales the factors so that mean(G·AG) = mean(G·AGB) = 1 for a sample G of unit size.

        Only the product of their sizes matters, so this changes no step, and keeps both in range.

        Returns:
            The mass, its AGB, and the scale that was taken out of it.
        """
        image, factors, scale = unit, [], jnp.ones_like(self.rest)
        for axis, factor in enumerate(self.factors):
            if factor is not None:
                image = _apply(factor, image, axis, _FIT)
                size = _mean_product(unit, image, lengths)
                image, scale, factor = image / size, scale * size, factor / size
            factors.append(factor)
        left, right = factors
        mass = self._replace(left=left, right=right)
        return mass._replace(spread=self.spread / scale, rest=self.rest / scale), image, scale

    def _whitened(self, unit: jax.Array, image: jax.Array, lengths: jax.Array) -> jax.Array:
        """W ∝ AGB, of unit size. Along an axis with no factor, each slice is divided by its √q."""
        if self.left is None or self.right is None:
            q = self._slice_means(_product(unit, image), lengths)
            image *= inverse_root(q + _RESTING_MOMENTUM**2)
        return image * inverse_root(_mean_product(image, image, lengths))

    def fit(self, sample: jax.Array, extent: jax.Array, rate: jax.Array) -> "KroneckerMass":
        """One multiplicative step on the factors. A zero sample or rate changes nothing."""
        rows, columns = lengths = self._lengths(extent)
        power = _mean_product(sample, sample, lengths)
        present = (power >= jnp.finfo(power.dtype).tiny) & (rate > 0)
        unit = jnp.where(present, sample * inverse_root(power), 1)  # Keeps NaN from derivatives.

        mass, image, scale = self._balanced(unit, lengths)
        white = mass._whitened(unit, image, lengths)
        peak = _largest_squared_singular_value(white)
        if mass.left is not None:
            mass = mass._replace(left=_whiten_further(mass.left, white, columns, rate, peak))
        if mass.right is not None:
            mass = mass._replace(
                right=_whiten_further(mass.right, white.T.conj(), rows, rate, peak)
            )
        mass = mass._replace(rest=running_mean(mass.rest, power, _MEAN_RATE))

        # Should rounding ever leave a factor indefinite, the layer would stop. It starts afresh.
        usable = (scale > 0) & jnp.isfinite(peak * scale)
        after = optax.tree.where(present, optax.tree.where(usable, mass, self._reset()), self)
        return trees.overlay(after, self)

    def _reset(self) -> "KroneckerMass":
        """The mass before any fit. The zeros on a factor's diagonal mark its padding."""

        def identity(factor: jax.Array) -> jax.Array:
            return _identity_like(factor[:: math.isqrt(len(factor)) + 1] != 0).astype(factor.dtype)

        left, right = jax.tree.map(identity, self.factors)
        return KroneckerMass(left, right, 0 * self.spread, 0 * self.rest, self.members)

    def move(
        self, momentum: jax.Array, extent: jax.Array, *, adapt: bool
    ) -> tuple[jax.Array, jax.Array, "KroneckerMass"]:
        """The energy, the velocity, and the mass that they hold for.

        With q = mean(p·ApB) and r = rest/16, for each slice of n entries:

            K = n·(√(q + r) - √r)/√spread,  ∇K = ApB/√((q + r)·spread)

        With `adapt`, the spread first follows this momentum.
        """
        lengths, mass = self._lengths(extent), self
        direction = _apply(self.right, _apply(self.left, momentum, 0, _APPLY), 1, _APPLY)
        q = self._slice_means(_product(momentum, direction), lengths)
        if adapt:  # A tile need not wait for its first fit.
            mass = mass._replace(
                rest=jnp.where(self.rest > 0, self.rest, q.sum() / self._slice_count(lengths))
            )
        resting_q = _RESTING_MOMENTUM**2 * mass.rest
        inverse_speed = inverse_root(q + resting_q)
        if adapt:  # Slices count as far as they are in motion.
            squares = self._slice_means(_product(direction, direction), lengths)
            spread = (
                jnp.sum(inverse_speed**2 * squares)
                * inverse_root(jnp.sum(inverse_speed**2 * q)) ** 2
            )
            mass = mass._replace(spread=running_mean(self.spread, spread, _MEAN_RATE))
        gain = inverse_root(mass.spread)
        per_slice = lengths[0] * lengths[1] / self._slice_count(lengths)
        energy = gain * per_slice * jnp.sum((q + resting_q) * inverse_speed - jnp.sqrt(resting_q))
        return energy, gain * inverse_speed * direction, trees.overlay(mass, self)

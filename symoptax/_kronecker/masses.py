"""The mass of one leaf, and how it is learnt from gradients.

A matrix has the inverse mass p ↦ ApB. The factors are fitted so that the rows of AGB, and its
columns, are uncorrelated and of equal size. That is the whitening criterion of Xi-Lin Li's
preconditioned SGD, and has the fixed point of KL-Shampoo. It takes only matrix products.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from symoptax._core import trees
from symoptax._core.statistics import inverse_root, running_mean
from symoptax._dynamics.schedules import fading_rate, step_number
from symoptax._kronecker.stacks import Stack, state_key

_FORESEEN = 0.9  # How much of the momentum is taken from a gradient before a fit.
_LARGEST_FACTOR = 300.0  # Relative to its size along the gradient.
_LAG = 0.2
_RESTING_MOMENTUM = 0.02  # Relative to a gradient.

# Three bfloat16 passes on a TPU and TF32 on a GPU are enough to apply a factor. Fitting one needs
# full float32 to keep it positive definite.
_APPLY, _FIT = "high", "highest"


def _mean_product(x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.mean(jnp.real(jnp.conj(x) * y))


class DiagonalMass(NamedTuple):
    """A Newtonian mass for each entry: the root mean square of its gradient."""

    variance: jax.Array

    def track(self, grad: jax.Array, count: jax.Array) -> "DiagonalMass":
        squares = jnp.real(jnp.conj(grad) * grad)
        # Zeros count, as in Adam, so that a rare feature takes a longer step when it comes.
        rate = jnp.maximum(1 / step_number(count), fading_rate(count)).astype(squares.dtype)
        return DiagonalMass(self.variance + rate * (squares - self.variance))

    def energy_and_velocity(self, momentum: jax.Array) -> tuple[jax.Array, jax.Array]:
        velocity = inverse_root(self.variance) * momentum
        return trees.inner(momentum, velocity) / 2, velocity


def _apply(factor: jax.Array | None, matrix: jax.Array, axis: int, precision: str) -> jax.Array:
    if factor is None:
        return matrix
    return jnp.matmul(*((factor, matrix) if axis == 0 else (matrix, factor)), precision=precision)


def _largest_squared_singular_value(matrix: jax.Array) -> jax.Array:
    """Power steps from the longest row, which make no error on a matrix of rank one."""

    def power_step(_: int, vector: jax.Array) -> jax.Array:
        image = jnp.matmul(matrix, vector / jnp.linalg.norm(vector), precision=_APPLY)
        return jnp.matmul(image.conj(), matrix, precision=_APPLY).conj()

    longest_row = matrix[jnp.argmax(jnp.sum(jnp.abs(matrix) ** 2, 1))].conj()
    return jnp.linalg.norm(jax.lax.fori_loop(0, 2, power_step, longest_row))


def _whiten_further(
    factor: jax.Array, white: jax.Array, rate: jax.Array, peak: jax.Array
) -> jax.Array:
    """Moves a factor so that the rows of `white` come closer to a covariance of I."""
    rows, columns = white.shape
    rate = jnp.minimum(rate, columns / peak) / 4
    # Counting a large factor as variance stops its growth along directions with no gradient.
    diagonal = 1 + rate * (1 - jnp.minimum(jnp.diag(factor).real / _LARGEST_FACTOR, 2))

    def shrink(matrix: jax.Array) -> jax.Array:
        product = jnp.linalg.multi_dot([white, white.T.conj(), matrix], precision=_FIT)
        return diagonal[:, None] * matrix - rate / columns * product

    factor = shrink(shrink(factor).T.conj())
    ridge = 8 * jnp.finfo(factor.dtype).eps * jnp.diag(factor).real.max()
    return (factor + factor.T.conj()) / 2 + ridge * jnp.eye(rows, dtype=factor.dtype)


class KroneckerMass(NamedTuple):
    """A matrix's mass. With q = mean(p·ApB), its energy is proportional to √(q + 0.02²·rest).

    So the step has a steady size, as in relativity, until the momentum is far below a gradient.
    Along an axis with no factor, each slice has a q, and so a speed limit, of its own.

    Attributes:
        left: A, or None.
        right: B, or None.
        spread: The typical mean((ApB)²/q) of the momentum, which sizes the step.
        rest: The typical q of a gradient, or 0 before the first fit.
        members: The names of the leaves in a stack of masses, so that no other can load it.
    """

    left: jax.Array | None
    right: jax.Array | None
    spread: jax.Array
    rest: jax.Array
    members: dict[str, None]

    @classmethod
    def create(cls, stack: Stack, dtype: jax.typing.DTypeLike) -> "KroneckerMass":
        """The masses of a stack before any fit."""
        left, right = (
            jnp.tile(jnp.eye(side, dtype=dtype), (stack.layers, 1, 1)) if wanted else None
            for side, wanted in zip(stack.sides, stack.dense, strict=True)
        )
        zeros = jnp.zeros(stack.layers, jnp.finfo(dtype).dtype)
        members = dict.fromkeys(state_key(member.kernel) for member in stack.members)
        return cls(left, right, zeros, zeros, members)

    def _quadratic(self, matrix: jax.Array, image: jax.Array) -> jax.Array:
        """The q of each slice."""
        axes = tuple(axis for axis, factor in enumerate(self[:2]) if factor is not None)
        return jnp.mean(jnp.real(matrix.conj() * image), axes, keepdims=True)

    def _direction(self, matrix: jax.Array) -> jax.Array:
        return _apply(self.right, _apply(self.left, matrix, 0, _APPLY), 1, _APPLY)

    def fit(self, grad: jax.Array, momentum: jax.Array, rate: jax.Array) -> "KroneckerMass":
        """One multiplicative step on the factors. A zero gradient or rate changes nothing."""
        # Whitening a steady gradient would slow the very direction that leads downhill.
        surprise = jnp.where(grad == 0, 0, grad - _FORESEEN * momentum)
        power = _mean_product(surprise, surprise)
        present = (power >= jnp.finfo(power.dtype).tiny) & (rate > 0)
        unit = jnp.where(present, surprise * inverse_root(power), 1)  # Keeps NaN from derivatives.
        white, factors, gauge = unit, [], jnp.ones_like(power)
        for axis, factor in enumerate(self[:2]):
            if factor is not None:
                # Only the product of the factors' sizes matters. Holding each at 1 along the
                # gradient keeps both in range.
                white = _apply(factor, white, axis, _FIT)
                size = _mean_product(unit, white)
                white, gauge, factor = white / size, gauge * size, factor / size
            factors.append(factor)
        if self.left is None or self.right is None:
            white *= inverse_root(self._quadratic(unit, white) + _RESTING_MOMENTUM**2)
        white *= inverse_root(_mean_product(white, white))
        peak = _largest_squared_singular_value(white)
        left, right = (
            None if factor is None else _whiten_further(factor, rows, rate, peak)
            for factor, rows in zip(factors, (white, white.T.conj()), strict=True)
        )
        rest = running_mean(self.rest / gauge, power, _LAG)
        fitted = self._replace(left=left, right=right, rest=rest)
        spread = fitted._spread_of(momentum)
        fitted = fitted._replace(spread=running_mean(self.spread / gauge, spread, _LAG))
        # Should rounding ever leave a factor indefinite, the layer would stop. It starts afresh.
        usable = (gauge > 0) & jnp.isfinite(spread * gauge)
        left, right = jax.tree.map(lambda f: jnp.eye(len(f), dtype=f.dtype), self[:2])
        restarted = KroneckerMass(left, right, 0 * self.spread, 0 * self.rest, self.members)
        after = optax.tree.where(present, optax.tree.where(usable, fitted, restarted), self)
        return trees.overlay(after, self)

    def _spread_of(self, momentum: jax.Array) -> jax.Array:
        """The mean of (ApB)²/q, in which slices count as far as they are in motion."""
        direction = self._direction(momentum)
        q = self._quadratic(momentum, direction)
        weights = inverse_root(q + _RESTING_MOMENTUM**2 * self.rest) ** 2
        return (
            _mean_product(weights * direction, direction) * inverse_root(jnp.mean(weights * q)) ** 2
        )

    def energy_and_velocity(self, momentum: jax.Array) -> tuple[jax.Array, jax.Array]:
        direction = self._direction(momentum)
        rest = _RESTING_MOMENTUM**2 * self.rest
        squared = self._quadratic(momentum, direction) + rest
        gain = inverse_root(self.spread)
        energy = gain * momentum.size * jnp.mean(squared * inverse_root(squared) - jnp.sqrt(rest))
        return energy, gain * inverse_root(squared) * direction

"""The mass of one leaf, and how it is learnt from gradients.

A matrix has the inverse mass p ↦ ApB. The factors are fitted so that the rows of AGB, and its
columns, are uncorrelated and of equal size. That is the whitening criterion of Xi-Lin Li's
preconditioned SGD, and has the fixed point of KL-Shampoo. It takes only matrix products.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from symoptax import _trees
from symoptax._statistics import fading_rate, inverse_root, running_mean

_FIT_RATE = 0.15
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
    speed: jax.Array

    def track(self, grad: jax.Array, count: jax.Array) -> "DiagonalMass":
        squares = jnp.real(jnp.conj(grad) * grad)
        return self._replace(variance=running_mean(self.variance, squares, fading_rate(count)))

    def energy_and_velocity(self, momentum: jax.Array) -> tuple[jax.Array, jax.Array]:
        velocity = self.speed * inverse_root(self.variance) * momentum
        return _trees.inner(momentum, velocity) / 2, velocity


def _apply(factor: jax.Array, matrix: jax.Array, axis: int, precision: str) -> jax.Array:
    """Applies a dense factor, or a vector of variances, to one axis."""
    if factor.ndim == 1:
        weights = inverse_root(factor * inverse_root(factor.max()) ** 2)
        return jnp.expand_dims(weights, 1 - axis) * matrix
    pair = (factor, matrix) if axis == 0 else (matrix, factor)
    return jnp.matmul(*pair, precision=precision)


def _largest_squared_singular_value(matrix: jax.Array) -> jax.Array:
    """Power steps from the longest row, which make no error on a matrix of rank one."""
    vector = matrix[jnp.argmax(jnp.sum(jnp.abs(matrix) ** 2, 1))].conj()
    for _ in range(2):
        vector *= inverse_root(_trees.inner(vector, vector))
        image = jnp.matmul(matrix, vector, precision=_APPLY)
        vector = jnp.matmul(image.conj(), matrix, precision=_APPLY).conj()
    return jnp.linalg.norm(vector)


def _whiten_further(factor: jax.Array, white: jax.Array, peak: jax.Array) -> jax.Array:
    """Moves a factor so that the rows of `white` come closer to a covariance of I."""
    rows, columns = white.shape
    rate = jnp.minimum(_FIT_RATE, columns / peak) / 4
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

    Attributes:
        left: A, or for a diagonal factor the variance of each row.
        right: B, or the variance of each column.
        spread: The typical mean((AGB)²)/q of a gradient, which sizes the step.
        rest: The typical q of a gradient.
        speed: The root mean square of the step.
    """

    left: jax.Array
    right: jax.Array
    spread: jax.Array
    rest: jax.Array
    speed: jax.Array

    def track(self, grad: jax.Array, count: jax.Array) -> "KroneckerMass":
        """Follows the diagonal factors, which is cheap enough to do at every step."""

        def tracked(factor: jax.Array, other_axis: int) -> jax.Array:
            if factor.ndim == 2:
                return factor
            squares = jnp.mean(jnp.real(grad.conj() * grad), other_axis)
            return running_mean(factor, squares, fading_rate(count))

        return self._replace(left=tracked(self.left, 1), right=tracked(self.right, 0))

    def fit(self, grad: jax.Array) -> "KroneckerMass":
        """One multiplicative step on the dense factors. A zero gradient changes nothing."""
        present = _mean_product(grad, grad) >= jnp.finfo(self.rest.dtype).tiny
        grad = jnp.where(present, grad, 1)  # Keeps NaN out of derivatives.
        power = _mean_product(grad, grad)
        unit = grad * inverse_root(power)
        white, factors, gauge = unit, [], jnp.ones_like(power)
        for axis, factor in enumerate((self.left, self.right)):
            before, white = _mean_product(unit, white), _apply(factor, white, axis, _FIT)
            # Only the product of the factors' sizes matters. Holding each at 1 along the gradient
            # keeps both in range.
            size = _mean_product(unit, white) / before if factor.ndim == 2 else 1.0
            white, gauge = white / size, gauge * size
            factors.append(factor / size)
        energy, squares = _mean_product(unit, white), _mean_product(white, white)
        white *= inverse_root(squares)
        peak = _largest_squared_singular_value(white)
        left, right = (
            _whiten_further(factor, rows, peak) if factor.ndim == 2 else factor
            for factor, rows in zip(factors, (white, white.T.conj()), strict=True)
        )
        # A sparse gradient sizes the step by the entries that it moves.
        spread = squares / energy / jnp.mean(grad != 0, dtype=power.dtype)
        fitted = KroneckerMass(
            left,
            right,
            running_mean(self.spread / gauge, spread, _LAG),
            running_mean(self.rest / gauge, power * energy, _LAG),
            self.speed,
        )
        # Should rounding ever leave a factor indefinite, the layer would stop. It starts afresh.
        usable = (gauge > 0) & (energy > 0) & jnp.isfinite(spread * gauge)
        left, right = (jnp.eye(len(f), dtype=f.dtype) if f.ndim == 2 else f for f in self[:2])
        restarted = KroneckerMass(left, right, 0 * self.spread, 0 * self.rest, self.speed)
        return optax.tree.where(present, optax.tree.where(usable, fitted, restarted), self)

    def energy_and_velocity(self, momentum: jax.Array) -> tuple[jax.Array, jax.Array]:
        direction = _apply(self.right, _apply(self.left, momentum, 0, _APPLY), 1, _APPLY)
        rest = _RESTING_MOMENTUM**2 * self.rest
        squared = _mean_product(momentum, direction) + rest
        gain = self.speed * inverse_root(self.spread)
        energy = gain * momentum.size * (squared * inverse_root(squared) - jnp.sqrt(rest))
        return energy, gain * inverse_root(squared) * direction

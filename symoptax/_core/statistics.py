"""Running statistics of gradients, which zero gradients cannot spoil."""

import jax
import jax.numpy as jnp

from symoptax._core.arguments import Scalar


def inverse_root(x: jax.Array) -> jax.Array:
    """1/√x, and 0 with a finite derivative where x is not positive."""
    positive = x >= jnp.finfo(x.dtype).tiny
    return jnp.where(positive, jax.lax.rsqrt(jnp.where(positive, x, 1)), 0)


def running_mean(mean: jax.Array, new: jax.Array, rate: Scalar) -> jax.Array:
    """A moving average that starts at its first positive value, and skips zeros."""
    moved = jnp.where(mean > 0, mean + jnp.asarray(rate, mean.dtype) * (new - mean), new)
    return jnp.where(new > 0, moved, mean)

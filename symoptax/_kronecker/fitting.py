"""When the Kronecker factors are fitted, to what, and how far."""

import jax
import jax.numpy as jnp

from symoptax._core.arguments import Scalar
from symoptax._dynamics.schedules import step_number

_FORESEEN = 0.9  # How much of the momentum is taken from a gradient before a fit.
# Every step is a fit until steps × side reaches the square of this: 100 steps at a side of 64.
_EARLY_WORK = 80
_LONGEST_GAP = 32  # By then a fit costs less than the steps between two of them.
# A fit at every step has the first rate. Above the second, one sample's noise spoils a factor.
_STEADY_RATE, _TOP_RATE = 0.07, 0.2
_GOLDEN_FRACTION = 2654435769  # 2³²/φ


def innovation(grad: jax.Array, momentum: jax.Array) -> jax.Array:
    """What the factors whiten. A steady gradient is left out, since it leads downhill."""
    return jnp.where(grad == 0, 0, grad - _FORESEEN * momentum)


def usual_gap(longest_side: int, count: jax.Array) -> jax.Array:
    """A fit costs in proportion to a tile's side, and matters less as the mass settles."""
    return jnp.minimum(jnp.sqrt(step_number(count) * longest_side) / _EARLY_WORK, _LONGEST_GAP)


def rate(count: jax.Array, gap: Scalar) -> jax.Array:
    """The first fits go further, and so do rare ones. The others would only add noise."""
    steady = _STEADY_RATE * jnp.sqrt(jnp.maximum(gap, 1))
    return jnp.clip(steady, step_number(count) ** -0.5, _TOP_RATE)


def is_due(count: jax.Array, gap: Scalar) -> jax.Array:
    """The golden rotation spaces fits evenly, but never in step with a period of the gradients."""
    phase = (count.astype(jnp.uint32) * jnp.uint32(_GOLDEN_FRACTION)).astype(jnp.float32) / 2.0**32
    return phase * gap <= 1

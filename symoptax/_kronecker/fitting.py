"""When the Kronecker factors are fitted, to what, and how far."""

import jax
import jax.numpy as jnp

from symoptax._core.arguments import Scalar
from symoptax._dynamics.schedules import step_number

_FORESEEN = 0.9  # How much of the momentum is taken from a gradient before a fit.
_LONGEST_GAP = 32
_TOP_RATE = 0.2
_GOLDEN_FRACTION = 2654435769  # 2³²/φ


def surprise(grad: jax.Array, momentum: jax.Array) -> jax.Array:
    """What the factors whiten. A steady gradient is left out, since it leads downhill."""
    return jnp.where(grad == 0, 0, grad - _FORESEEN * momentum)


def usual_gap(longest_side: int, count: jax.Array) -> jax.Array:
    """A fit costs in proportion to a tile's side, and matters less as the mass settles."""
    return jnp.minimum(jnp.sqrt(step_number(count) * longest_side) / 45, _LONGEST_GAP)


def rate(count: jax.Array, gap: Scalar) -> jax.Array:
    """The first fits go further, and so do rare ones. The others would only add noise."""
    return jnp.clip(0.07 * jnp.sqrt(jnp.maximum(gap, 1)), step_number(count) ** -0.5, _TOP_RATE)


def is_due(count: jax.Array, gap: Scalar) -> jax.Array:
    """The golden rotation spaces fits evenly, but never in step with a period of the gradients."""
    phase = (count.astype(jnp.uint32) * jnp.uint32(_GOLDEN_FRACTION)).astype(jnp.float32) / 2.0**32
    return phase * gap <= 1

"""Gradient clipping."""

import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from symoptax._core import arguments, norms, trees
from symoptax._core.arguments import AxisName, Scalar
from symoptax._core.guard import guarded
from symoptax._core.statistics import inverse_root, running_mean
from symoptax._dynamics.schedules import fading_rate

Scope = Literal["global", "leaf"]
SCOPES = ("global", "leaf")
_SPIKE = 3.0  # Times the usual norm. Minibatch noise seldom reaches this.
# In the first steps, the usual norm exceeds the present one by at most this for each step taken.
_FIRST_STEPS, _TRUST = 12, 10.0


@functools.partial(jax.jit, static_argnames="axis_name")
def clipped(grads: optax.Updates, max_norm: Scalar, axis_name: AxisName) -> optax.Updates:
    """Gives min(1, max_norm/‖g‖)·g."""
    scale, squared = norms.scaled_squared_norm(grads, axis_name)
    active = squared > jnp.square(max_norm * scale)
    # Selecting before the root and the quotient keeps derivatives finite at 0 and at infinity.
    shrink = jnp.where(active, max_norm, 1) * jax.lax.rsqrt(jnp.where(active, squared, 1))
    # One factor after the other, since their product could underflow.
    return trees.scale(shrink, trees.scale(jnp.where(active, scale, 1), grads))


def clip_by_norm(
    max_norm: jax.typing.ArrayLike, *, scope: Scope = "global", axis_name: AxisName = None
) -> optax.GradientTransformationExtraArgs:
    """Scales the gradient down to a norm of at most `max_norm`.

    Unlike `optax.clip_by_global_norm`, it sums in at least float32, is right where the sum of
    squares overflows, and has a finite derivative everywhere. An infinite gradient becomes NaN,
    so that the failure shows.

    Args:
        max_norm: The largest norm let through.
        scope: `"global"` for one norm over the whole tree, `"leaf"` for one per array.
        axis_name: The `shard_map` axes that the gradient is split over, if any. Replicated leaves
            count once, unless `check_vma=False` hides which they are.

    Examples:
        >>> import jax.numpy as jnp, symoptax
        >>> clip = symoptax.clip_by_norm(5.0)
        >>> grads = jnp.array([300, 400], jnp.float16)
        >>> print(clip.update(grads, clip.init(grads))[0])
        [3. 4.]
    """
    limit = arguments.number("max_norm", max_norm, infinite=True)
    arguments.one_of("scope", scope, SCOPES)
    clip = functools.partial(clipped, max_norm=limit, axis_name=axis_name)
    if scope == "leaf":
        clip = functools.partial(jax.tree.map, clip)
    return guarded(optax.stateless(lambda grads, _: clip(grads)))


class NormalizeState(NamedTuple):
    """The step count, and the running norm of the gradient."""

    count: jax.Array  # type: ignore[assignment]  # Optax's name, though tuples have a `count`.
    norm: jax.Array


@jax.jit
def _normalize(grads: optax.Updates, state: NormalizeState) -> tuple[optax.Updates, NormalizeState]:
    """Gives g/max(usual, ‖g‖/3), where the usual norm then moves towards min(‖g‖, 3·usual)."""
    scale, squared = norms.scaled_squared_norm(grads)
    norm = (squared * inverse_root(squared) / scale).astype(state.norm.dtype)
    # A few gradients are little evidence: the first may have been the spike.
    credible = norm * _TRUST ** jnp.minimum(state.count, _FIRST_STEPS).astype(norm.dtype)
    known = jnp.where(
        (state.count < _FIRST_STEPS) & (norm > 0), jnp.minimum(state.norm, credible), state.norm
    )
    usual = jnp.where(known > 0, known, norm)
    divisor = jnp.maximum(usual, norm / _SPIKE)
    running = running_mean(known, jnp.minimum(norm, _SPIKE * usual), fading_rate(state.count))
    normalized = trees.scale(1 / jnp.where(divisor > 0, divisor, 1), grads)
    return normalized, NormalizeState(optax.safe_increment(state.count), running)


def normalize_by_running_norm() -> optax.GradientTransformationExtraArgs:
    """Divides the gradient by its recent norm, and clips the result at a norm of 3.

    What follows is then blind to the scale of the loss, and one spike cannot fill a momentum.

    Examples:
        >>> import symoptax
        >>> normalize = symoptax.normalize_by_running_norm()
        >>> usual, state = normalize.update(50.0, normalize.init(0.0))
        >>> spike, state = normalize.update(1e6, state)
        >>> print(f"{usual:.1f} {spike:.1f}")
        1.0 3.0
    """

    def init(params: optax.Params) -> NormalizeState:
        return NormalizeState(jnp.zeros((), jnp.int32), jnp.zeros((), trees.real_dtype(params)))

    return guarded(optax.GradientTransformation(init, lambda g, state, _: _normalize(g, state)))

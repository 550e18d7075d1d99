"""Schedules for step sizes and friction."""

import jax
import jax.numpy as jnp
import optax

from symoptax._core import arguments
from symoptax._core.arguments import Scalar

_WARM_UP_SHARE = 0.05  # As is usual for Adam.


def step_number(count: jax.typing.ArrayLike) -> jax.Array:
    """The papers' t, which starts at 1. It is a float, so the largest count cannot wrap."""
    return jnp.asarray(count, float) + 1


def sqrt_decay(init_value: jax.typing.ArrayLike) -> optax.Schedule:
    """The schedule `init_value / sqrt(count + 1)`.

    Examples:
        >>> import symoptax
        >>> print(symoptax.sqrt_decay(1.0)(3))
        0.5
    """
    value = arguments.number("init_value", init_value)
    return lambda count: value / jnp.sqrt(step_number(count))


# Statistics forget more and more slowly, as the momentum does.
fading_rate = sqrt_decay(0.5)


def friction(alpha: Scalar, step_size: optax.Schedule) -> optax.Schedule:
    """The momentum decay 1 - αη that goes with a step size η, kept within [0, 1]."""
    return lambda count: jnp.clip(1 - alpha * step_size(count), 0, 1)


def horizon(
    total_steps: jax.typing.ArrayLike, learning_rate: optax.ScalarOrSchedule | None
) -> Scalar:
    """Checks `total_steps`, and that it does not come with a schedule that it would compound."""
    if callable(learning_rate):
        raise ValueError(
            "`total_steps` brings a schedule of its own. Choose one: pass a schedule as "
            "`learning_rate`, or pass `total_steps` with a number or no rate."
        )
    return arguments.number("total_steps", total_steps, low=1)


def rise_and_fall(peak: optax.Schedule, total_steps: Scalar) -> optax.Schedule:
    """5% linear warm-up, then linear decay. Unlike Optax's, it takes a traced number of steps."""

    def schedule(count: jax.typing.ArrayLike) -> jax.Array:
        step = step_number(count)
        rising = step / (_WARM_UP_SHARE * total_steps)
        falling = (total_steps + 1 - step) / ((1 - _WARM_UP_SHARE) * total_steps)
        return peak(count) * jnp.clip(jnp.minimum(rising, falling), 0, 1)

    return schedule


def cool_down(
    rate: optax.Schedule, total_steps: Scalar, length: Scalar, tail: float = 0
) -> optax.Schedule:
    """Takes a rate to zero over the last `length` steps.

    It falls linearly, and as a cube once less than about `tail` of those steps are left.
    """

    def schedule(count: jax.typing.ArrayLike) -> jax.Array:
        left = jnp.clip((total_steps + 1 - step_number(count)) / length, 0, 1)
        return rate(count) * left * ((left * (1 + tail) / (left + tail)) ** 2 if tail else 1)

    return schedule

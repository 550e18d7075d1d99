"""Checks hyperparameters, and brings them to one form however they were passed."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

Scalar = float | jax.Array
AxisName = str | tuple[str, ...] | None


def number(
    name: str, value: Any, high: float = math.inf, *, low: float = 0, infinite: bool = False
) -> Scalar:
    """Returns a value in [low, high] as a Python float, or unchecked if it is traced.

    Python floats are weakly typed, so a NumPy value cannot change a state's dtype. The real part
    is taken because `optax.inject_hyperparams` makes numbers complex for complex parameters.
    """
    bounds = f"[{low:g}, {high:g}{')' if high == math.inf and not infinite else ']'}"
    numeric = isinstance(value, int | float | np.bool_ | np.number | np.ndarray | jax.Array)
    if not numeric or np.ndim(value):
        raise ValueError(
            f"`{name}` must be one number in {bounds}, but is {value!r}. To try several values "
            "use `jax.vmap`; to change it over time use `optax.inject_hyperparams`."
        )
    if isinstance(value, jax.core.Tracer):
        return jnp.real(value)
    plain = complex(np.asarray(value).item())
    if plain.imag or not low <= plain.real <= high or (plain.real == math.inf and not infinite):
        raise ValueError(f"`{name}` must be in {bounds}, but is {value}.")
    return plain.real


def number_or_schedule(name: str, value: Any, high: float = math.inf) -> optax.ScalarOrSchedule:
    """Like `number`, but lets a schedule through."""
    return value if callable(value) else number(name, value, high)


def schedule(name: str, value: Any, high: float = math.inf) -> optax.Schedule:
    """Like `number_or_schedule`, but always returns a schedule."""
    return value if callable(value) else optax.constant_schedule(number(name, value, high))


def one_of(name: str, value: Any, options: tuple[str, ...]) -> None:
    """Rejects a value that is not among the options."""
    if value not in options:
        raise ValueError(f"`{name}` must be one of {options}, but is {value!r}.")


def positive_integer(name: str, value: Any) -> int:
    """Returns a concrete count of at least one."""
    if not isinstance(value, int | np.integer) or value < 1:
        raise ValueError(f"`{name}` must be a Python integer of at least 1, but is {value!r}.")
    return int(value)


def floating_dtype(name: str, value: Any) -> np.dtype | None:
    """Returns a real floating dtype, given as a type or by name, or None."""
    if value is None:
        return None
    message = f"`{name}` must be a floating dtype such as 'bfloat16', or None, but is {value!r}."
    try:
        dtype = jnp.dtype(value)
    except TypeError as error:
        raise ValueError(message) from error
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(message)
    return jax.dtypes.canonicalize_dtype(dtype)

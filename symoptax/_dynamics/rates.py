"""A learning rate that can be logged, and factors on it for groups of leaves."""

import fnmatch
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from symoptax._core import arguments, trees
from symoptax._core.trees import Tree

Factors = dict[str, Any] | None


class RateState(NamedTuple):
    """The step count, and the rate that was used last. A number and a schedule share this state."""

    count: jax.Array  # type: ignore[assignment]  # Optax's name, though tuples have a `count`.
    rate: jax.Array


def scale_by_rate(schedule: optax.Schedule) -> optax.GradientTransformation:
    """Like `optax.scale_by_learning_rate`."""

    def init(params: optax.Params) -> RateState:
        return RateState(jnp.zeros((), jnp.int32), jnp.zeros((), jnp.float32))

    def update(updates: optax.Updates, state: RateState, params: Any = None) -> tuple:
        rate = schedule(state.count)
        after = RateState(optax.safe_increment(state.count), jnp.asarray(rate, jnp.float32))
        return trees.scale(-rate, updates), after

    return optax.GradientTransformation(init, update)


def with_factors(
    argument: str, factors: Factors, inner: optax.GradientTransformation, *, on_params: bool
) -> optax.GradientTransformation:
    """Multiplies the updates that `inner` gets, or the parameters, leaf by leaf.

    A leaf takes the factor of every shell pattern that its name matches.
    """
    if factors is None:
        return inner
    if not isinstance(factors, dict):
        raise TypeError(f"`{argument}` must be a dictionary such as {{'encoder/*': 0.1}}.")
    checked = {key: arguments.number(f"{argument}[{key!r}]", x) for key, x in factors.items()}

    def init(params: optax.Params) -> optax.OptState:
        names = list(trees.by_name(params))
        for pattern in checked:
            if names and not any(fnmatch.fnmatchcase(name, pattern) for name in names):
                raise ValueError(f"{pattern!r} in `{argument}` matches none of the leaves {names}.")
        return inner.init(params)

    def scaled(path: tuple, leaf: jax.Array) -> jax.Array:
        name = trees.leaf_name(path)
        matching = (x for pattern, x in checked.items() if fnmatch.fnmatchcase(name, pattern))
        return trees.scale(math.prod(matching), leaf)

    def update(updates: optax.Updates, state: optax.OptState, params: Tree = None) -> tuple:
        if on_params:
            return inner.update(updates, state, jax.tree.map_with_path(scaled, params))
        return inner.update(jax.tree.map_with_path(scaled, updates), state, params)

    return optax.GradientTransformation(init, update)

"""Equinox's modules as plain functions."""

from collections.abc import Callable

import equinox as eqx
import jax


def from_equinox(make: Callable[[jax.Array], eqx.Module]) -> tuple[Callable, Callable]:
    """A module of one example as `init(key)` and `apply(params, batch)`."""
    static = eqx.filter(make(jax.random.key(0)), eqx.is_array, inverse=True)
    return (
        lambda key: eqx.filter(make(key), eqx.is_array),
        lambda params, x: jax.vmap(eqx.combine(params, static))(x),
    )

"""Lets reshapes and products run on an Explicit mesh."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from symoptax._core import trees
from symoptax._core.trees import Tree


def zero_on_mesh(leaf: jax.Array) -> jax.Array:
    """A scalar that carries a leaf's mesh to the arrays that it is added to."""
    return jnp.zeros_like(leaf, trees.real_dtype(leaf)).sum()


def sharded_like(like: Tree, function: Callable[..., Tree], *args: Any) -> Tree:
    """Leaves a function's inner layouts to the compiler, and shards its result as `like`."""
    shardings = jax.tree.map(lambda leaf: jax.typeof(leaf).sharding, like)
    axes = jax.tree.leaves(shardings)[0].mesh.explicit_axes
    if not axes:
        return function(*args)
    return jax.sharding.auto_axes(function, axes=axes, out_sharding=shardings)(*args)

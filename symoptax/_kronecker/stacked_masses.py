"""The masses of a whole stack. Each device works through its own tiles, a batch at a time."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from symoptax._core import sharding, trees
from symoptax._core.trees import Tree
from symoptax._kronecker.groups import Leaves
from symoptax._kronecker.masses import KroneckerMass
from symoptax._kronecker.stacks import Stack

# Entries in a batch. It is a small share of the stack, which bounds the temporaries, but never so
# small that a loop costs more than it saves, nor larger than what keeps an accelerator busy.
_FEWEST_BATCHES, _SMALLEST_BATCH, _LARGEST_BATCH = 16, 2**18, 2**23


def create(stack: Stack, params: Leaves) -> KroneckerMass:
    """The masses before any fit."""
    dtype = np.result_type(*(trees.wide_dtype(params[name]) for name in stack.kernels))
    new = functools.partial(KroneckerMass.create, sides=stack.factor_sides, dtype=dtype)
    masses = jax.vmap(new)(jnp.asarray(stack.extents()))
    return masses._replace(members=stack.labels)


def _in_batches(
    change: Callable[[Tree, Tree], Tree], tile_size: int, rows: tuple[Tree, Tree]
) -> Tree:
    """`vmap(change)(changing, fixed)`, which overwrites `changing` as it goes."""
    changing, fixed = rows
    number = len(jax.tree.leaves(changing)[0])
    entries = np.clip(number * tile_size / _FEWEST_BATCHES, _SMALLEST_BATCH, _LARGEST_BATCH)
    size = max(n for n in range(1, max(int(entries // tile_size), 1) + 1) if number % n == 0)
    if size == number:
        return jax.vmap(change)(changing, fixed)

    def change_batch(index: jax.Array, changing: Tree) -> Tree:
        take = functools.partial(
            jax.lax.dynamic_slice_in_dim, start_index=index * size, slice_size=size
        )
        put = functools.partial(
            jax.lax.dynamic_update_slice_in_dim, start_index=index * size, axis=0
        )
        return jax.tree.map(put, changing, jax.vmap(change)(*jax.tree.map(take, (changing, fixed))))

    return jax.lax.fori_loop(0, number // size, change_batch, changing)


def _for_each_tile(change: Callable, changing: Tree, fixed: Tree, tiles: jax.Array) -> Tree:
    local = functools.partial(_in_batches, change, tiles[0].size)
    changed = sharding.on_each_device(local, (changing, fixed))
    return jax.tree.map(lambda new, old: new[: len(old)], changed, changing)


def fit(stack: Stack, masses: KroneckerMass, samples: Leaves, rate: jax.Array) -> KroneckerMass:
    """`KroneckerMass.fit` for every tile."""
    tiles = stack.gather(samples)
    fixed = tiles, stack.extents(), jnp.full(len(tiles), rate, masses.rest.dtype)
    return _for_each_tile(lambda mass, fixed: mass.fit(*fixed), masses, fixed, tiles)


def move(
    stack: Stack, masses: KroneckerMass, momentum: Leaves, speeds: dict[str, Any], adapt: bool
) -> tuple[jax.Array, Leaves, KroneckerMass]:
    """`KroneckerMass.move` for every tile, at the speed of its kernel."""

    def move_tile(changing: tuple, fixed: tuple) -> tuple:
        (_, tile, spread, rest), (left, right, extent) = changing, fixed
        energy, velocity, mass = KroneckerMass(left, right, spread, rest, {}).move(
            tile, extent, adapt=adapt
        )
        return trees.overlay((energy, velocity, mass.spread, mass.rest), changing)

    tiles = stack.gather(momentum)
    changing = jnp.zeros_like(masses.rest), tiles, masses.spread, masses.rest
    energies, velocities, spread, rest = _for_each_tile(
        move_tile, changing, (masses.left, masses.right, stack.extents()), tiles
    )
    if speeds.keys() & set(stack.kernels):
        each = [
            jnp.full(group.tiles.number // len(group.kernels), speeds.get(name, 1), energies.dtype)
            for group in stack.groups
            for name in group.kernels
        ]
        speed = jnp.pad(jnp.concatenate(each), (0, len(tiles) - stack.tiles.number))
        energies, velocities = speed[: len(energies)] * energies, speed[:, None, None] * velocities
    after = masses._replace(spread=spread, rest=rest)
    return energies.sum(), stack.scatter(velocities, momentum), after

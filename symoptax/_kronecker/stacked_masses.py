"""The masses of a whole stack. Each device works through its own tiles, a batch at a time."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from symoptax._core import sharding, trees
from symoptax._core.trees import Tree
from symoptax._kronecker.groups import Leaves, padded
from symoptax._kronecker.masses import KroneckerMass
from symoptax._kronecker.stacks import Stack

# Working in batches bounds the temporaries, of which a fit has far more than a move.
_BATCHES_TO_FIT, _BATCHES_TO_MOVE = 16, 4
_SMALLEST_BATCH = 2**17  # Entries. Below this a loop costs more than it saves.


def create(stack: Stack, params: Leaves) -> KroneckerMass:
    """The masses before any fit."""
    dtype = np.result_type(*(trees.wide_dtype(params[name]) for name in stack.kernels))
    new = functools.partial(KroneckerMass.create, sides=stack.factor_sides, dtype=dtype)
    masses = jax.vmap(new)(jnp.asarray(stack.extents()))
    return masses._replace(members=stack.labels)


def _for_each_tile(
    stack: Stack, change: Callable, batches: int, changing: Tree, fixed: Tree
) -> Tree:
    """`vmap(change)(changing, fixed)`, which overwrites `changing` a batch at a time."""
    shares, fixed = sharding.by_device((changing, fixed), sharding.mesh_of((changing, fixed)))
    number, change_all = jax.tree.leaves(shares)[0].shape[1], jax.vmap(jax.vmap(change))
    largest = max(number // batches, _SMALLEST_BATCH // math.prod(stack.tiles.sides), 1)
    size = max(n for n in range(1, min(largest, number) + 1) if number % n == 0)

    def change_batch(index: jax.Array, shares: Tree) -> Tree:
        where: dict[str, Any] = {"start_index": index * size, "axis": 1}
        take = functools.partial(jax.lax.dynamic_slice_in_dim, slice_size=size, **where)
        put = functools.partial(jax.lax.dynamic_update_slice_in_dim, **where)
        return jax.tree.map(put, shares, change_all(*jax.tree.map(take, (shares, fixed))))

    if size == number:
        shares = change_all(shares, fixed)
    else:
        shares = jax.lax.fori_loop(0, number // size, change_batch, shares)
    return jax.tree.map(lambda new, old: jax.lax.collapse(new, 0, 2)[: len(old)], shares, changing)


def fit(stack: Stack, masses: KroneckerMass, samples: Leaves, rate: jax.Array) -> KroneckerMass:
    """`KroneckerMass.fit` for every tile."""
    tiles = stack.gather(samples)
    fixed = tiles, stack.extents(), jnp.full(len(tiles), rate, masses.rest.dtype)
    return _for_each_tile(stack, lambda mass, x: mass.fit(*x), _BATCHES_TO_FIT, masses, fixed)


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
        stack, move_tile, _BATCHES_TO_MOVE, changing, (masses.left, masses.right, stack.extents())
    )
    if speeds.keys() & set(stack.kernels):
        each = [
            jnp.full(group.tiles.number // len(group.kernels), speeds.get(name, 1), energies.dtype)
            for group in stack.groups
            for name in group.kernels
        ]
        speed = padded(jnp.concatenate(each), (len(tiles),))
        energies, velocities = speed[: len(energies)] * energies, speed[:, None, None] * velocities
    after = masses._replace(spread=spread, rest=rest)
    return energies.sum(), stack.scatter(velocities, momentum), after

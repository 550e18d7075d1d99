"""Gathers the tiles of many layers into one array, so that a model compiles only a few masses."""

import collections
import functools
import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from symoptax._core import sharding
from symoptax._kronecker import tiles
from symoptax._kronecker.groups import Group, Leaves, group_of, padded
from symoptax._kronecker.routing import Route, axes_of, bias_of
from symoptax._kronecker.tiles import Pair, Tiles
from symoptax._kronecker.views import Shape


def state_key(name: str) -> str:
    """A leaf's name as a key in the state. Checkpointers make file names of keys."""
    return name.replace("/", ":")


class Placement(NamedTuple):
    """Where a kernel's tiles lie in their stack, and how they were cut. All are integers."""

    first_slot: int
    layers: int
    rows: int
    columns: int
    tile_rows: int
    tile_columns: int
    bias_row: int
    bias_column: int
    transposed: int

    def slices(self, axis: int) -> list[tuple[int, range, bool]]:
        """For each tile: its layer, its rows (axis 0) or columns, and whether it has the bias's."""
        down, across = tiles.grid((self.rows, self.columns), (self.tile_rows, self.tile_columns))
        found = []
        for layer, i, j in np.ndindex(self.layers, down, across):
            rows = range(i, self.rows, down), bool(self.bias_row and not i)
            columns = range(self.columns)[j * self.tile_columns :][: self.tile_columns]
            found.append((layer, *(rows, (columns, bool(self.bias_column and not j)))[axis]))
        return found


def label(name: str, placement: Placement) -> str:
    """A key in the state. It spells the layout out, so that no other layout can load that state."""
    return f"{state_key(name)}@{'-'.join(map(str, placement))}"


def read_label(text: str) -> tuple[str, Placement]:
    """Undoes `label`, but for the name's separators."""
    key, _, numbers = text.rpartition("@")
    return key, Placement(*map(int, numbers.split("-")))


class Stack(NamedTuple):
    """Groups whose tiles are padded with zeros to one shape. A bias is the last row or column."""

    tiles: Tiles
    groups: tuple[Group, ...]

    @property
    def kernels(self) -> list[str]:
        """The names of all its kernels."""
        return [name for group in self.groups for name in group.kernels]

    @property
    def key(self) -> str:
        """In the state it goes by the name of its first kernel."""
        return state_key(self.kernels[0])

    @property
    def placements(self) -> dict[str, Placement]:
        """By the name of the kernel."""
        found, slot = {}, 0
        for group in self.groups:
            layers, core, edges, _ = group.matrices
            for name in group.kernels:
                numbers = slot, layers, *core, *group.tile, *edges, group.transposed
                found[name] = Placement(*map(int, numbers))
                slot += group.tiles.number // len(group.kernels)
        return found

    @property
    def labels(self) -> dict[str, None]:
        """The `members` of its masses."""
        return dict.fromkeys(itertools.starmap(label, self.placements.items()))

    @property
    def factor_sides(self) -> list[int | None]:
        """The side of each factor, or None."""
        pairs = zip(self.tiles.sides, self.tiles.dense, strict=True)
        return [side if dense else None for side, dense in pairs]

    def extents(self) -> np.ndarray:
        """For each slot and side, how many of a kernel's slices it has, and of a bias's."""
        # An empty slot passes for one weight that never has a gradient.
        extents = np.tile(np.array([1, 0], np.int32), (self.tiles.number, 2, 1))
        for placement, axis in itertools.product(self.placements.values(), (0, 1)):
            for slot, (_, slices, bias) in enumerate(placement.slices(axis), placement.first_slot):
                extents[slot, axis] = len(slices), bias
        return extents

    def _edge_axes(self) -> list[int]:
        return [axis for axis in (0, 1) if self.tiles.edges[axis]]

    def _folded_rows(self, devices: int) -> Pair:
        """On the way to the stack each device takes every nth row.

        No parameter can be split so, which keeps the compiler from passing that split on to them.
        """
        return max(-(-self.tiles.core[0] // devices), min(devices, 2)), devices

    def gather(self, leaves: Leaves) -> jax.Array:
        """The array (slots, rows, columns). On a mesh each device gets whole tiles."""
        devices = sharding.device_count(sharding.mesh_of(leaves))
        slots, rows = self.tiles.number + -self.tiles.number % devices, self._folded_rows(devices)

        def stacked(parts: list[jax.Array], shape: Shape, split: int | None) -> jax.Array:
            joined = jnp.concatenate([padded(part, (len(part), *shape)) for part in parts])
            # Joining along an axis that is split would copy the whole stack to each device.
            joined = sharding.split_along(padded(joined, (slots, *shape)), split)
            return sharding.split_along(joined, 0)

        parts = [group.cores(leaves, rows) for group in self.groups]
        cores = stacked(parts, (*rows, self.tiles.core[1]), 2).reshape(slots, math.prod(rows), -1)
        whole = padded(cores, (slots, *self.tiles.sides))
        for axis in self._edge_axes():
            parts = [group.edges(leaves, axis) for group in self.groups]
            edges = stacked(parts, (self.tiles.sides[1 - axis],), None)
            last = jax.lax.broadcasted_iota(int, whole.shape, 1 + axis) == whole.shape[1 + axis] - 1
            whole += jnp.where(last, jnp.expand_dims(edges, 1 + axis), 0)
        return whole

    def scatter(self, stacked: jax.Array, like: Leaves) -> Leaves:
        """Undoes `gather`."""
        rows = self._folded_rows(sharding.device_count(sharding.mesh_of(stacked)))
        bounds = np.cumsum([0] + [group.tiles.number for group in self.groups])

        def by_group(array: jax.Array, split: int | None) -> zip:
            array = sharding.split_along(sharding.split_along(array, 0), split)
            parts = [array[start:stop] for start, stop in itertools.pairwise(bounds)]
            return zip(self.groups, parts, strict=True)

        found: Leaves = {}
        cores = padded(stacked, (len(stacked), math.prod(rows), self.tiles.core[1]))
        for group, part in by_group(cores.reshape(len(cores), *rows, -1), 2):
            found |= group.kernels_from(part, like)
        for axis in self._edge_axes():
            for group, part in by_group(jax.lax.index_in_dim(stacked, -1, 1 + axis, False), None):
                found |= group.biases_from(part, axis, like)
        return {name: x if jnp.iscomplexobj(like[name]) else x.real for name, x in found.items()}


@functools.lru_cache  # An eager step asks for them every time.
def _stacks(
    routes: tuple[tuple[str, Route], ...], forms: tuple[tuple[str, Shape, bool], ...]
) -> tuple[Stack, ...]:
    shapes = {name: shape for name, shape, _ in forms}
    is_complex = {name: flag for name, _, flag in forms}
    alike = collections.defaultdict(list)
    for name, route in routes:
        bias = bias_of(name, shapes) if route.bias else None
        kind = is_complex[name], shapes[name], shapes.get(bias or ""), group_of(name, route, shapes)
        alike[kind].append((name, bias))
    found = []
    for complex_ones in (False, True):
        groups = [
            group._replace(
                kernels=tuple(name for name, _ in names),
                biases=tuple(bias for _, bias in names if bias),
            )
            for (flag, *_, group), names in alike.items()
            if flag == complex_ones
        ]
        budget = tiles.budget([g.matrices for g in groups for _ in g.kernels])
        for indices, pool in tiles.pooled([group.tiles for group in groups], budget).items():
            found.append(Stack(pool, tuple(groups[index] for index in indices)))
    return tuple(found)


def stacks(leaves: Leaves, routes: dict[str, Route]) -> tuple[Stack, ...]:
    """The stacks that hold every leaf that is routed as a matrix."""
    matrices = []
    for name, route in sorted(routes.items()):
        if route.rows:
            stack, rows, _ = axes_of(route, leaves[name].ndim)
            matrices.append((name, route._replace(stack=stack, rows=rows, speed=None)))
    forms = tuple((name, leaf.shape, jnp.iscomplexobj(leaf)) for name, leaf in leaves.items())
    return _stacks(tuple(matrices), forms)

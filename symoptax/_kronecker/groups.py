"""Cuts kernels of one shape into tiles, all at once, and puts them together again."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from symoptax._core import sharding
from symoptax._kronecker import tiles
from symoptax._kronecker.routing import Route, axes_of, matrices_of
from symoptax._kronecker.tiles import Pair, Tiles
from symoptax._kronecker.views import Axes, Shape

Leaves = dict[str, jax.Array]
Split = Callable[[jax.Array, int], jax.Array]


def padded(array: jax.Array, shape: Shape) -> jax.Array:
    """Padded with zeros, or cropped, to a shape."""
    widths = [(0, after - before, 0) for before, after in zip(array.shape, shape, strict=True)]
    return jax.lax.pad(array, jnp.zeros((), array.dtype), widths)


def _edge_of(matrix: Pair, axis: int) -> Pair:
    return (1, matrix[1]) if axis == 0 else (matrix[0], 1)


def _replicated(array: jax.Array, axis: int) -> jax.Array:
    return sharding.split_along(array, None)


def _unstacked(array: jax.Array) -> list[jax.Array]:
    # With the index hidden from it, XLA compiles one kernel for all the layers.
    indices = jax.lax.optimization_barrier(list(range(len(array)))) if len(array) > 1 else [0]
    return [jax.lax.dynamic_index_in_dim(array, index, keepdims=False) for index in indices]


class Group(NamedTuple):
    """Kernels that have one shape and are cut in one way.

    Attributes:
        kernels: Their names.
        biases: The names of the biases that join them, if any do.
        order: The order of a kernel's axes in which it reads as `matrices`.
        transposed: Whether that order swaps the rows and the columns of its route.
        matrices: Those of one kernel.
        tile: The shape of the pieces that they are cut into.
    """

    kernels: tuple[str, ...]
    biases: tuple[str, ...]
    order: Axes
    transposed: bool
    matrices: Tiles
    tile: Pair

    @property
    def tiles(self) -> Tiles:
        """All of them, kernel by kernel, layer by layer, and row by row."""
        each = tiles.cut(self.matrices, self.tile)
        return each._replace(number=len(self.kernels) * each.number)

    @property
    def _grid(self) -> Shape:
        return len(self.kernels), self.matrices.number, *tiles.grid(self.matrices.core, self.tile)

    def _cut(self, matrices: jax.Array, rows: Pair, columns: int, split: Split) -> jax.Array:
        """From (kernels, layers, rows, columns) to (tiles, *rows, columns).

        Rows are dealt to the tiles in turn, so that all their padding is at the matrix's end.
        """
        *stack, down, across = self._grid
        whole = padded(matrices, (*stack, math.prod(rows) * down, matrices.shape[-1]))
        dealt = split(whole.reshape(*stack, *rows, down, -1), 3)
        pieces = padded(dealt, (*dealt.shape[:-1], across * columns))
        pieces = pieces.reshape(*stack, *rows, down, across, columns)
        return jnp.moveaxis(pieces, (4, 5), (2, 3)).reshape(-1, *rows, columns)

    def _join(self, tiles: jax.Array, matrix: Pair, split: Split) -> jax.Array:
        """Undoes `_cut`."""
        pieces = jnp.moveaxis(tiles.reshape(*self._grid, *tiles.shape[1:]), (2, 3), (4, 5))
        dealt = split(pieces.reshape(*pieces.shape[:-2], -1)[..., : matrix[1]], 3)
        return dealt.reshape(*self._grid[:2], -1, matrix[1])[:, :, : matrix[0]]

    def cores(self, leaves: Leaves, rows: Pair) -> jax.Array:
        """The tiles of the kernels, with their rows padded and folded to a shape."""
        ordered = jnp.stack([leaves[name] for name in self.kernels])
        ordered = ordered.transpose(0, *(1 + axis for axis in self.order))
        matrices = ordered.reshape(*self._grid[:2], *self.matrices.core)
        return self._cut(matrices, rows, self.tile[1], sharding.split_from_any)

    def kernels_from(self, cores: jax.Array, like: Leaves) -> Leaves:
        """Undoes `cores`."""
        shape = like[self.kernels[0]].shape
        matrices = self._join(cores[..., : self.tile[1]], self.matrices.core, sharding.release)
        ordered = matrices.reshape(-1, *(shape[axis] for axis in self.order))
        stacked = ordered.transpose(0, *(1 + np.argsort(self.order)))
        return dict(zip(self.kernels, _unstacked(stacked), strict=True))

    def edges(self, leaves: Leaves, axis: int) -> jax.Array:
        """The row (axis 0) or column that extends each tile. The first along it take the biases."""
        rows, columns = _edge_of(self.tile, axis)
        if not self.matrices.edges[axis]:
            return jnp.zeros((self.tiles.number, rows * columns), leaves[self.kernels[0]].dtype)
        biases = jnp.stack([leaves[name] for name in self.biases])
        biases = biases.reshape(*self._grid[:2], *_edge_of(self.matrices.core, axis))
        return self._cut(biases, (rows, 1), columns, _replicated).reshape(-1, rows * columns)

    def biases_from(self, edges: jax.Array, axis: int, like: Leaves) -> Leaves:
        """Undoes `edges`."""
        if not self.matrices.edges[axis]:
            return {}
        rows, columns = _edge_of(self.tile, axis)
        edges = edges[:, : rows * columns].reshape(-1, rows, 1, columns)
        stacked = self._join(edges, _edge_of(self.matrices.core, axis), _replicated)
        biases = zip(self.biases, _unstacked(stacked), strict=True)
        return {name: bias.reshape(like[name].shape) for name, bias in biases}


def group_of(name: str, route: Route, shapes: dict[str, Shape]) -> Group:
    """An empty group for a kernel, turned so that a matrix and its transpose share a stack."""
    stack, *axes = axes_of(route, len(shapes[name]))
    matrices = matrices_of(name, route, shapes)
    tile = route.tile or matrices.core
    # The rows are the side with no factor, or else the longer one, or else the one with the bias.
    rows, columns = zip((not dense for dense in matrices.dense), tile, matrices.edges, strict=True)
    transposed = columns > rows
    if transposed:
        number, core, edges, dense = matrices
        matrices, axes, tile = (
            Tiles(number, core[::-1], edges[::-1], dense[::-1]),
            axes[::-1],
            tile[::-1],
        )
    return Group((), (), sum(axes, stack), transposed, matrices, tile)

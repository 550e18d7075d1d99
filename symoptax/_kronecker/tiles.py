"""Cuts matrices into tiles, each with factors of its own, and pads like tiles to one shape.

A p×q tile has p² + q² entries in its factors, and its step costs p + q products for each weight.
So cutting bounds both, and gives a mesh many pieces to share out.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

Pair = tuple[int, int]
Flags = tuple[bool, bool]

# Larger tiles precondition better. The limit on their side is the largest of these that leaves a
# model this many tiles, and is never below the first.
_LONGEST_SIDES, _FEWEST_TILES = (512, 1024, 2048), 512
# Entries of the masses for each weight. The first keeps the state within twice Adam's, and the
# second leaves room in that for padding.
_BUDGET, _BUDGET_BEFORE_PADDING = 2.5, 2.2
_ALLOWANCE = 2**18  # 1 MB on top, with which a small model is seldom cut.
# One more shape costs as much time, to launch and to compile, as this many products in each step,
# and is not worth saving less than this share of all the products.
_OVERHEAD, _SMALL_SHARE = 2**20, 0.03
_ALIGNMENT, _SHORTEST_ALIGNED = 8, 128
# This share of empty tiles may be added, to make their number divisible by up to so many devices.
_MOST_SPARE, _ROUNDEST = 0.15, 256


class Tiles(NamedTuple):
    """A number of tiles of one shape.

    Attributes:
        number: How many there are.
        core: The rows and columns that come from a kernel.
        edges: Whether there is one more row, and one more column, for a bias.
        dense: Whether the rows, and the columns, have a factor.
    """

    number: int
    core: Pair
    edges: Flags
    dense: Flags

    @property
    def sides(self) -> Pair:
        """With the edges. Long sides are aligned, for matrix units and to split over a mesh."""
        rows, columns = (
            _rounded_up(side + edge, _ALIGNMENT if side >= _SHORTEST_ALIGNED else 1)
            for side, edge in zip(self.core, self.edges, strict=True)
        )
        return rows, columns

    @property
    def entries(self) -> int:
        """The size of their masses: the factors, and two numbers each."""
        return self.number * (2 + sum(side**2 for side in self._factor_sides))

    @property
    def products(self) -> int:
        """The multiplications that it takes to apply their factors."""
        return self.number * self.sides[0] * self.sides[1] * (1 + sum(self._factor_sides))

    @property
    def _factor_sides(self) -> list[int]:
        return [side for side, dense in zip(self.sides, self.dense, strict=True) if dense]


def _rounded_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def even_piece(length: int, longest: int) -> int:
    """The length of the fewest equal pieces, of at most `longest`, that cover `length`."""
    return -(-length // -(-length // longest))


def grid(matrix: Pair, tile: Pair) -> Pair:
    """How many tiles cover the rows, and the columns."""
    return -(-matrix[0] // tile[0]), -(-matrix[1] // tile[1])


def cut(matrices: Tiles, tile: Pair) -> Tiles:
    """The tiles that cover some matrices."""
    down, across = grid(matrices.core, tile)
    return matrices._replace(number=matrices.number * down * across, core=tile)


def _tile_shape(matrices: Tiles, limit: int, free_side: int) -> Pair:
    """A side with a factor is no longer than the other side, or else than `free_side`.

    One without is as long as keeps the tile within twice the largest square.
    """
    longest = min(limit, max(min(matrices.core), free_side))
    rows, columns = (
        even_piece(side, longest if dense else 2 * limit**2 // min(other, longest))
        for side, other, dense in zip(
            matrices.core, matrices.core[::-1], matrices.dense, strict=True
        )
    )
    return rows, columns


def _weights(matrices: Sequence[Tiles]) -> int:
    return sum(m.number * m.core[0] * m.core[1] for m in matrices)


def budget(matrices: Sequence[Tiles], per_weight: float = _BUDGET) -> float:
    """The most entries that the masses of a model's matrices may have."""
    return _ALLOWANCE + per_weight * _weights(matrices)


@functools.lru_cache
def tile_shapes(matrices: tuple[Tiles, ...]) -> list[Pair]:
    """The largest tiles that the model can afford. Thin matrices are the first to be cut."""
    affordable = [side for side in _LONGEST_SIDES if _FEWEST_TILES * side**2 <= _weights(matrices)]
    free_side = limit = max(affordable, default=_LONGEST_SIDES[0])
    while True:
        shapes = [_tile_shape(m, limit, free_side) for m in matrices]
        entries = sum(tiles.entries for tiles in map(cut, matrices, shapes))
        if free_side == 1 or entries <= budget(matrices, _BUDGET_BEFORE_PADDING):
            return shapes
        free_side //= 2


def are_affordable(matrices: tuple[Tiles, ...]) -> bool:
    """Whether the masses fit the budget. Only very thin matrices can keep them from it."""
    entries = sum(tiles.entries for tiles in map(cut, matrices, tile_shapes(matrices)))
    return entries <= budget(matrices)


def _together(a: Tiles, b: Tiles) -> Tiles:
    core = max(a.core[0], b.core[0]), max(a.core[1], b.core[1])
    edges = a.edges[0] or b.edges[0], a.edges[1] or b.edges[1]
    return Tiles(a.number + b.number, core, edges, a.dense)


def _with_spare_slots(pool: Tiles, spare_entries: float) -> Tiles:
    """Adds empty tiles, so that their number splits evenly over as many devices as may be."""
    most = pool.number * (1 + np.clip(spare_entries / pool.entries, 0, _MOST_SPARE))
    rounded = (_rounded_up(pool.number, 2**power) for power in range(_ROUNDEST.bit_length()))
    return pool._replace(number=max(number for number in rounded if number <= most))


def pooled(kinds: Sequence[Tiles], budget: float) -> dict[tuple[int, ...], Tiles]:
    """Pads kinds of tiles to common shapes, the cheapest pair first, while it pays and fits.

    Returns:
        Each pool, with any empty tiles, by the indices of the kinds in it.
    """
    pools = list(kinds)
    members: dict[int, tuple[int, ...]] = {index: (index,) for index in range(len(kinds))}
    worthwhile = max(_OVERHEAD, _SMALL_SHARE * sum(kind.products for kind in kinds))
    spare = budget - sum(kind.entries for kind in kinds)
    products, entries = np.full((2, len(kinds), len(kinds)), np.inf)

    def price(i: int, j: int) -> None:
        a, b = pools[i], pools[j]
        if a.dense == b.dense:
            both = _together(a, b)
            products[i, j] = both.products - a.products - b.products
            entries[i, j] = both.entries - a.entries - b.entries

    for j in members:
        for i in range(j):
            price(i, j)
    while (allowed := (products <= worthwhile) & (entries <= max(spare, 0))).any():
        i, j = divmod(int(np.where(allowed, products, np.inf).argmin()), len(kinds))
        spare -= entries[i, j]
        pools[i], members[i] = _together(pools[i], pools[j]), members[i] + members.pop(j)
        products[j] = products[:, j] = np.inf
        for other in members.keys() - {i}:
            price(*sorted((i, other)))
    found = {}
    for index in sorted(members, key=lambda index: -pools[index].entries):
        found[tuple(sorted(members[index]))] = rounded = _with_spare_slots(pools[index], spare)
        spare -= rounded.entries - pools[index].entries
    return found

"""Which masses to fit, from what they cost beside a gradient."""

import math
from typing import NamedTuple

import jax
import numpy as np

from symoptax._minimize.backend import Array
from symoptax._minimize.objective import Objective, is_sparse
from symoptax._minimize.problem import Problem

# Work is counted in the time that a gradient takes for one number of dense data on a CPU.
_EPOCH_OVERHEAD = 1e6
_SPARSE_ENTRY = 12
_FREE_OUTPUTS = 3
_DENSE_ALGEBRA = 0.15  # For each cubed parameter.
_SKETCH_ALGEBRA = 1.0  # For each parameter and squared rank.
# Hessian products share a pass over the data, so each costs only this share of a gradient.
_PRODUCT_SHARE, _SPARSE_PRODUCT_SHARE = 1 / 8, 1 / 2
_SAMPLE_WORK = 2**21  # A longer sample falls out of the cache.

# Rows for each direction, and entries for each parameter. Curvature is then right to about 1/√24.
_OVERSAMPLING = 24
_DEAREST_FIRST_DENSE = 16  # Gradients. A dearer dense mass waits until a sketch has proved slow.
_DEAREST_SKETCH = 10
_RANKS = 8, 128
_SECANTS, _DENSE_SECANTS = (8, 100), 16
_ALWAYS_FITS = 2**23  # Numbers, 32 MB in float32.
_DENSE_COPIES = 12  # The matrices that a dense fit holds at once.


class Level(NamedTuple):
    """One way to fit a mass.

    Attributes:
        rows: The size of the sample of the data.
        rank: The rank of the sketch, or None for a dense mass.
        cost: The time that a fit takes, in gradients.
        secants: How many past steps correct the mass.
    """

    rows: int
    rank: int | None
    cost: float
    secants: int


class _Costs(NamedTuple):
    """Estimates, from shapes alone, of the work that a problem takes.

    Attributes:
        numbers: The numbers that the data holds.
        data_pass: The work of a gradient, less the overhead of an epoch.
        product_share: The work of a Hessian product, as a share of that.
    """

    numbers: int
    data_pass: float
    product_share: float

    @classmethod
    def of(cls, objective: Objective, count: int) -> "_Costs":
        leaves = jax.tree.leaves(objective.data, is_leaf=is_sparse)
        entries = sum(leaf.values.size for leaf in leaves if is_sparse(leaf))
        dense = sum(np.size(leaf) for leaf in leaves if not is_sparse(leaf))
        columns = max(1, sum(math.prod(np.shape(leaf)[1:]) for leaf in leaves))
        # With several parameters for each column, arithmetic outweighs reading the data.
        work = (dense + _SPARSE_ENTRY * entries) * max(1, count / columns / _FREE_OUTPUTS)
        share = _SPARSE_PRODUCT_SHARE if entries else _PRODUCT_SHARE
        return cls(max(1, dense + entries), max(1, work), share)


def plan(problem: Problem, x: Array) -> list[Level]:
    """A cheap level to start with, and a better one for when that proves slow."""
    objective, count, size = problem.objective, len(x), problem.objective.size
    numbers, data_pass, share = _Costs.of(objective, count)
    gradient = data_pass + _EPOCH_OVERHEAD
    # As many copies of the parameters take a gradient's time to read, and fit in the data's memory.
    copies = min(gradient, max(numbers, _ALWAYS_FITS) * 4) // count

    def level(rank: int | None, sampled: bool) -> Level:
        directions = rank or count
        needed = _OVERSAMPLING * max(directions, count * size / numbers)
        affordable = size * min(gradient / (share * directions), _SAMPLE_WORK) / data_pass
        rows = math.ceil(max(needed, affordable))
        if not sampled or 2 * rows > size or not objective.accepts(x, rows):
            rows = size
        algebra = _SKETCH_ALGEBRA * count * rank**2 if rank else _DENSE_ALGEBRA * count**3
        cost = (share * directions * data_pass * rows / size + algebra) / gradient
        secants = int(np.clip(copies // 16, *_SECANTS)) if rank else _DENSE_SECANTS
        return Level(rows, rank, cost, secants)

    rank = int(np.clip(min(copies / 32 * _PRODUCT_SHARE / share, count // 4), *_RANKS))
    while rank >= 2 * _RANKS[0] and level(rank, sampled=True).cost > _DEAREST_SKETCH:
        rank //= 2
    dense_fits = count**2 <= max(_ALWAYS_FITS, numbers // _DENSE_COPIES)
    last = level(None if dense_fits else rank, sampled=False)
    first = level(None, sampled=True)
    if not dense_fits or first.cost > _DEAREST_FIRST_DENSE:
        first = level(rank, sampled=True)
    return [first] if first == last else [first, last]

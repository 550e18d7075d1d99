"""Which masses to fit, from what they cost beside a gradient."""

import math
from typing import NamedTuple

import jax
import numpy as np

from symoptax._minimize.backend import Array
from symoptax._minimize.objective import Objective, is_sparse

# A rough model of a CPU. Its unit of work is a gradient's time for one number of dense data.
_EPOCH_OVERHEAD = 1e6  # Python and the calls into XLA.
_SPARSE_ENTRY = 12  # An entry needs a gather and a scatter.
_FREE_OUTPUTS = 3  # With more parameters for each column, arithmetic outweighs reading the data.
_DENSE_ALGEBRA = 0.15  # For each cubed parameter.
_SKETCH_ALGEBRA = 1.0  # For each parameter and squared rank.
# Hessian products share a pass over the data, so each costs only this share of a gradient.
_PRODUCT_SHARE, _SPARSE_PRODUCT_SHARE = 1 / 8, 1 / 2
_SAMPLE_WORK = 2**21  # A longer sample falls out of the cache.

# Rows for each direction, and entries for each parameter. Curvature is then right to about 1/√24.
_OVERSAMPLING = 24
# In gradients. A dearer dense mass waits until a sketch proves slow. A dearer sketch shrinks.
_MAX_FIRST_DENSE_COST, _MAX_SKETCH_COST = 16, 10
_MIN_RANK, _MAX_RANK = 8, 128  # Fewer probes misjudge the scales, and more make the algebra dear.
_MAX_RANK_SHARE = 1 / 4  # Of the parameters. A sketch of more would cost as much as a dense mass.
_MIN_SECANTS, _MAX_SECANTS = 8, 100  # The usual range of L-BFGS's memory.
_DENSE_SECANTS = 16  # A dense mass is seldom kept for more steps.
# A step reads each row of a sketch, and each secant, four times. With these shares of the spare
# vectors, they add an eighth and a quarter to a gradient's time.
_SKETCH_SHARE, _SECANT_SHARE = 1 / 32, 1 / 16

_ALWAYS_FITS = 2**23  # Numbers: 32 MB in float32, or a dense mass of 2,896 parameters.
_DENSE_COPIES = 12  # The matrices that a dense fit holds at once.
_SPARE_MEMORY = 4  # Times the data's. With the shares above, the solver holds less than the data.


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
        size: The rows of the data.
        parameters: The length of x.
        numbers: The numbers that the data holds.
        data_pass: The work of a gradient, less the overhead of an epoch.
        product_share: The work of a Hessian product, as a share of that.
    """

    size: int
    parameters: int
    numbers: int
    data_pass: float
    product_share: float

    @classmethod
    def of(cls, objective: Objective, parameters: int) -> "_Costs":
        leaves = jax.tree.leaves(objective.data, is_leaf=is_sparse)
        entries = sum(leaf.values.size for leaf in leaves if is_sparse(leaf))
        dense = sum(np.size(leaf) for leaf in leaves if not is_sparse(leaf))
        columns = max(1, sum(math.prod(np.shape(leaf)[1:]) for leaf in leaves))
        work = (dense + _SPARSE_ENTRY * entries) * max(1, parameters / columns / _FREE_OUTPUTS)
        share = _SPARSE_PRODUCT_SHARE if entries else _PRODUCT_SHARE
        return cls(objective.size, parameters, max(1, dense + entries), max(1, work), share)

    @property
    def gradient(self) -> float:
        return self.data_pass + _EPOCH_OVERHEAD

    @property
    def spare_vectors(self) -> float:
        """How many vectors like x can be read in a gradient's time, and fit in memory."""
        memory = _SPARE_MEMORY * max(self.numbers, _ALWAYS_FITS)
        return min(self.gradient, memory) // self.parameters

    def sample_size(self, rank: int | None) -> int:
        """The rows that a fit needs, or more if it still costs under a gradient."""
        directions = rank or self.parameters
        needed = _OVERSAMPLING * max(directions, self.parameters * self.size / self.numbers)
        work = min(self.gradient / (self.product_share * directions), _SAMPLE_WORK)
        return math.ceil(max(needed, self.size * work / self.data_pass))

    def level(self, rank: int | None, rows: int) -> Level:
        count = self.parameters
        products = self.product_share * (rank or count) * self.data_pass * rows / self.size
        algebra = _SKETCH_ALGEBRA * count * rank**2 if rank else _DENSE_ALGEBRA * count**3
        secants = int(np.clip(self.spare_vectors * _SECANT_SHARE, _MIN_SECANTS, _MAX_SECANTS))
        cost = (products + algebra) / self.gradient
        return Level(rows, rank, cost, secants if rank else _DENSE_SECANTS)


def plan(objective: Objective, x: Array) -> list[Level]:
    """A cheap level to start with, and a better one for when that proves slow."""
    costs, count, size = _Costs.of(objective, len(x)), len(x), objective.size

    def sampled(rank: int | None) -> Level:
        rows = costs.sample_size(rank)
        worthwhile = 2 * rows <= size and objective.accepts(x, rows)
        return costs.level(rank, rows if worthwhile else size)

    affordable = costs.spare_vectors * _SKETCH_SHARE * _PRODUCT_SHARE / costs.product_share
    rank = int(np.clip(min(affordable, count * _MAX_RANK_SHARE), _MIN_RANK, _MAX_RANK))
    while rank >= 2 * _MIN_RANK and sampled(rank).cost > _MAX_SKETCH_COST:
        rank //= 2
    dense_fits = count**2 <= max(_ALWAYS_FITS, costs.numbers // _DENSE_COPIES)
    first, last = sampled(None), costs.level(None if dense_fits else rank, size)
    if not dense_fits or first.cost > _MAX_FIRST_DENSE_COST:
        first = sampled(rank)
    return [first] if first == last else [first, last]

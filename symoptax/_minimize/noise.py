"""How much the rows differ, from which the dispersion is estimated."""

import functools
import math
from typing import NamedTuple

import numpy as np

from symoptax._minimize.backend import Array, namespace
from symoptax._minimize.objective import Objective

_PAIRS = 3  # The fewest whose median ignores an outlier.
_SHARE = 1 / 32  # Of the rows, in all the groups together, so that they cost little.
_MIN_GROUP, _MAX_GROUP = 2, 64  # Rows. A larger group is likelier to hold an outlier.
_SUM_RATIO = 1.5  # Halfway between a mean's 1 and a sum's 2.
_OFFSET_ROWS = 3  # From each group. A column's offset is needed only to a factor of a few.


class Noise(NamedTuple):
    """How the rows differ.

    Attributes:
        deviations: A few rows, each as large as the deviation of one row's gradient from the
            mean, on the scale of the whole loss. They are NaN if the loss cannot be split.
        is_sum: Whether the loss grows with the number of rows, unlike a mean.
    """

    deviations: Array
    is_sum: Array


@functools.lru_cache
def _groups(size: int) -> np.ndarray:
    """Disjoint groups of rows, the same at every call."""
    rows = int(np.clip(size * _SHARE / (2 * _PAIRS), _MIN_GROUP, _MAX_GROUP))
    chosen = np.random.default_rng(0).choice(size, (2 * _PAIRS, rows), replace=False)
    return np.sort(chosen).astype(np.int32)


def measure_noise(objective: Objective, x: Array) -> Noise:
    """√(m/2)·(g - g′) for a few pairs of groups of m rows. A regulariser cancels out."""
    xp = namespace(x)
    try:
        groups = _groups(objective.size)
        single = objective.group_gradients(x, groups)
        double = objective.group_gradients(x, np.repeat(groups[:2], 2, 1))
    except Exception:  # There are too few rows, or see `Objective.accepts`.
        return Noise(xp.full_like(x[None], np.nan), xp.asarray(False))
    differences, rows = single[::2] - single[1::2], groups.shape[1]
    # Repeating each row doubles the difference between two sums, but not between two means.
    is_sum = xp.abs(double[0] - double[1]).max() > _SUM_RATIO * xp.abs(differences[0]).max()
    deviations = math.sqrt(rows / 2) * differences
    return Noise(xp.where(is_sum, objective.size / rows * deviations, deviations), is_sum)


def largest_offset(objective: Objective, x: Array) -> Array:
    """How many times its spread a column of the data lies from zero, at most, or 0 if unknown."""
    try:
        return objective.largest_offset(x, _groups(objective.size)[:, :_OFFSET_ROWS].ravel())
    except Exception:  # There are too few rows, or they cannot be gathered across devices.
        return namespace(x).zeros_like(x[0])

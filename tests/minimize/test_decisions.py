"""What the solver plans from the shapes, and what it counts as progress."""

import types

import numpy as np
import pytest

from symoptax._minimize.convergence import Progress, Tolerances
from symoptax._minimize.plan import plan
from symoptax._minimize.region import Point


def levels(rows, columns, outputs=1, splits=True):
    data = np.broadcast_to(0.0, (rows, columns))
    objective = types.SimpleNamespace(data=data, size=rows, accepts=lambda x, rows: splits)
    return plan(objective, np.zeros(columns * outputs))


def test_a_small_problem_takes_the_whole_hessian_at_once():
    [only] = levels(1000, 20)
    assert (only.rows, only.rank, only.secants) == (1000, None, 16)


def test_a_tall_problem_starts_on_a_sample_if_the_loss_allows():
    first, last = levels(10**7, 400)
    assert (first.rows, last.rows) == (24 * 400, 10**7)
    assert first.rank is last.rank is None
    assert last.cost == pytest.approx(400 / 8, rel=1e-3)  # Eight products cost one gradient.
    assert levels(10**7, 40, splits=False) == levels(10**7, 40)[1:]


@pytest.mark.parametrize(
    ("shape", "dense"),
    [((100, 2896), True), ((100, 2897), False), ((48_000, 4000), True), ((47_999, 4000), False)],
)
def test_a_dense_mass_must_fit_in_32_mb_or_twelve_times_in_the_data(shape, dense):
    first, last = levels(*shape)[0], levels(*shape)[-1]
    assert first.rank
    assert (last.rank is None) == dense


@pytest.mark.parametrize(
    ("shape", "rank", "secants"),
    [((20, 100_000), 8, 8), ((990, 100_000), 31, 62), ((10**5, 100_000), 128, 100)],
)
def test_a_sketch_and_its_secants_take_a_small_share_of_a_gradients_time(shape, rank, secants):
    last = levels(*shape)[-1]
    assert (last.rank, last.secants) == (rank, secants)


def at(loss):
    return Point(np.zeros(1), np.float64(loss), np.zeros(1), np.zeros(1))


@pytest.mark.parametrize(
    ("loss", "decrement", "idle"),
    [(10, 0.49, 0), (10, 0.51, 1), (10, 3, 1), (9.9, 3, 0), (9.99, 3, 1), (10.1, 0.6, 1)],
)
def test_progress_is_half_the_decrement_or_a_fall_beyond_rounding(loss, decrement, idle):
    limits = Tolerances(*np.float64([1e-9, 1e-6, 1e-3]), loss_error=np.float64(1))
    progress = Progress.begin(at(10)).after(at(10), np.float64(1), limits)
    assert progress.after(at(loss), np.float64(decrement), limits).idle_epochs == idle

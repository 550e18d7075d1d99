"""`normalize_by_running_norm` against its recurrence, written again in NumPy."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import symoptax
from tests.helpers import feed

NORMALIZE = symoptax.normalize_by_running_norm()


def expected_norms(norms):
    running = 0
    for count, norm in enumerate(norms):
        if not norm:
            yield 0
            continue
        if count < 12:  # The first gradient may have been a spike.
            running = min(running, norm * 10**count)
        running = running or norm
        yield min(norm / running, 3)
        running += 0.5 / np.sqrt(count + 1) * (min(norm, 3 * running) - running)


@pytest.mark.parametrize("unit", [1e-12, 0.2, 40])
@pytest.mark.parametrize(
    "events",
    [{5: 100, 20: 1e4}, {0: 1e6}, {0: 0, 1: 0, 4: 0, 20: 0}, {11: 1e-13}, {12: 1e-14}],
    ids=["spikes", "first spike", "zeros", "last doubtful step", "first trusted step"],
)
def test_the_recurrence_in_numpy(unit, events):
    norms = np.random.default_rng(0).uniform(0.5, 2, 30)
    norms[list(events)] = list(events.values())
    with jax.enable_x64():
        found, _ = feed(NORMALIZE, unit * np.outer(norms, [0.6, -0.8]))
    assert_allclose(found, np.outer(list(expected_norms(norms)), [0.6, -0.8]), rtol=1e-9)


def test_a_norm_whose_square_overflows():
    found, state = feed(NORMALIZE, np.float32([[3e30, 4e30], [6e30, 8e30]]))
    assert_allclose(found, [[0.6, 0.8], [1.2, 1.6]], rtol=1e-6)
    assert_allclose(state.norm, 5e30 * (1 + 0.5 / np.sqrt(2)), rtol=1e-6)

import numpy as np
import pytest

import symoptax

SIGNS = np.random.default_rng(0).choice([-1.0, 1.0], (2, 64, 64))


def scales(table_size, kernel_size):
    params = {"table": table_size * SIGNS[0], "kernel": kernel_size * SIGNS[1]}
    return symoptax.step_sizes(symoptax.ksgd().init(params))


@pytest.mark.parametrize("table_size", [0, 1e-6, 1e-4])
def test_a_table_that_starts_near_zero_moves_like_the_rest_and_slows_nothing(table_size):
    assert scales(table_size, 0.125) == pytest.approx({"table": 0.125, "kernel": 0.125}, rel=1e-4)


def test_the_small_layers_of_a_sine_network_count():
    assert scales(0.005, 0.125)["table"] == pytest.approx((0.005 * 0.125) ** 0.5, rel=1e-4)


def test_a_model_in_tiny_units_keeps_them():
    assert scales(0, 1e-6) == pytest.approx({"table": 1e-6, "kernel": 1e-6}, rel=1e-4)

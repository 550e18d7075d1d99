"""Bounds on epochs and memory. Each fails without the part of the method that it names."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from symoptax import minimize
from tests.minimize.models import LOSSES, Table


def epochs(*args, **options):
    result = minimize(*args, **options)
    assert result.converged
    return result.epochs


def with_spectrum(rows, curvatures, seed=0):
    rng = np.random.default_rng(seed)
    rotation = np.linalg.qr(rng.normal(size=(len(curvatures),) * 2))[0]
    return rng.normal(size=(rows, len(curvatures))) * np.sqrt(curvatures) @ rotation


def drawn(family, x):
    return Table.draw(family, np.random.default_rng(1), x)


def test_a_dense_mass_solves_least_squares_at_once():
    assert epochs(*drawn("squares", with_spectrum(1000, np.geomspace(1, 1e-6, 40))).call) <= 3


def test_refitting_it_gives_newtons_pace():
    assert epochs(*drawn("poisson", with_spectrum(1000, np.geomspace(1, 1e-4, 40))).call) <= 9


@pytest.mark.parametrize("factor", ["mean", "sum"])
def test_a_sampled_mass_suits_a_mean_and_a_sum(factor):
    def loss(params, data):
        return LOSSES["logistic"](params, data, len(data[1]) if factor == "sum" else 1)

    table = drawn("logistic", with_spectrum(100_000, np.geomspace(1, 1e-4, 40)))
    assert epochs(loss, *table.call[1:]) <= 7


def ridge(w, data, l2):
    return jnp.mean((data[0] @ w - data[1]) ** 2) + l2 * w @ w


def wide(singular_values):
    """Too many columns for a dense mass."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(len(singular_values), 3000)) * singular_values[:, None]
    return np.zeros(3000), (x, rng.normal(size=len(x)))


def test_a_sketch_takes_the_stiffest_directions():
    assert (
        epochs(ridge, *wide(np.r_[np.geomspace(300, 3, 20), np.ones(580)]), args=(1.0,), tol=1e-2)
        <= 25
    )


def test_secants_extrapolate_along_the_rest():
    assert epochs(ridge, *wide(np.geomspace(1, 0.03, 600)), args=(0.005,)) <= 200


def test_scales_even_out_thousands_of_columns():
    start, (x, y) = wide(np.ones(600))
    units = np.geomspace(1e-6, 1e6, 3000)
    assert epochs(lambda w, d: ridge(w * units, d, 5.0), start, (x, y)) <= 60


def test_a_factor_on_the_loss_changes_no_decision_of_a_sketch():
    def loss(w, data, factor):
        return factor * (jax.nn.softplus(data[0] @ w * jnp.sign(data[1])).mean() + 0.1 * w @ w)

    plain, *scaled = (
        minimize(loss, *wide(np.geomspace(3, 0.1, 60)), args=(factor,)).history.loss / factor
        for factor in (1.0, 4.0**-12, 4.0**12)
    )
    np.testing.assert_allclose(scaled, [plain] * 2, rtol=1e-6)


def test_the_active_set_finds_the_zeros_of_correlated_columns():
    table = drawn("squares", with_spectrum(1000, np.geomspace(1, 1e-6, 40)))
    assert epochs(*table.call, l1=1e-4) <= 12


def test_momentum_speeds_up_the_papers_loops():
    x = with_spectrum(1000, np.geomspace(1, 1e-2, 10))
    call = ridge, np.zeros(10), (x, drawn("squares", x).y)
    plain, heavy = (epochs(*call, args=(0.0,), optimizer=optax.sgd(0.2, m)) for m in (None, 0.8))
    assert heavy <= 30
    assert plain > 2 * heavy


def test_the_inner_step_has_no_branch():
    def solve(x):
        return minimize(
            lambda w, x: jnp.mean((w - x) ** 2), 0.0, x, optimizer=optax.sgd(0.1), tol=0
        )

    assert " cond[" not in str(jax.make_jaxpr(solve)(np.zeros(99)))


@pytest.mark.parametrize(("rows", "columns"), [(1000, 100_000), (200_000, 500)])
def test_compiled_it_needs_less_memory_than_the_data(rows, columns):
    data = (
        jax.ShapeDtypeStruct((rows, columns), "float32"),
        jax.ShapeDtypeStruct((rows,), "float32"),
    )
    solve = jax.jit(lambda data: minimize(ridge, np.zeros(columns), data, args=(1.0,)))
    assert solve.lower(data).compile().memory_analysis().temp_size_in_bytes < 4 * rows * columns


def test_driven_from_python_too():
    rng = np.random.default_rng(0)
    data = jax.device_put((rng.standard_normal((1000, 30_000), np.float32), rng.normal(size=1000)))
    tracemalloc.start()
    assert minimize(ridge, np.zeros(30_000), data, args=(10.0,)).converged
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < data[0].nbytes / 2

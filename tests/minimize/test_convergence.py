"""`converged` is true at a minimum and nowhere else, in float32 and with the defaults."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn import datasets, linear_model

from symoptax import Status, minimize
from tests.minimize.models import FAMILIES, LOSSES, Table, random_columns

ROWS = 5000
compiled_minimize = jax.jit(minimize, static_argnums=0)
seeds = st.integers(0, 2**32 - 1)


def random_problem(family, seed, shape, largest_offset, dtype=np.float32):
    """A table that may be sorted or hold collinear indicators, and a factor and a constant."""
    rng = np.random.default_rng(seed)
    x = random_columns(rng, *shape, largest_offset)
    if shape[1] > 4 and rng.random() < 0.3:
        x[:, :3] = np.eye(3)[rng.integers(3, size=len(x))]
    table = Table.draw(family, rng, x, dtype)
    if rng.random() < 0.3:
        order = np.argsort(table.y)
        table = table._replace(x=table.x[order], y=table.y[order])
    factor = 10 ** rng.uniform(-4, 4)
    return table, (factor, factor * float(rng.choice([0, 0, 1e6, 1e9])))


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=40)
@given(seed=seeds, shape=st.sampled_from([(300, 1), (ROWS, 5), (20_000, 24)]))
def test_it_converges_whenever_float32_can_hold_the_answer(family, seed, shape):
    table, args = random_problem(family, seed, shape, 1e3)
    result = minimize(*table.call, args=args)
    assert result.converged, result.message
    assert table.gap(result.params) < 2e-5


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=40)
@given(seed=seeds)
def test_it_is_never_converged_and_wrong(family, seed):
    table, args = random_problem(family, seed, (ROWS, 5), 1e8)
    result = minimize(*table.call, args=args)
    # Columns that differ only in their last bit can still gain this much by chance.
    assert not result.converged or table.gap(result.params) < 3 / ROWS


@given(seed=seeds)
def test_the_same_holds_under_jit(seed):
    table, args = random_problem("logistic", seed, (20_000, 24), 1e3)
    result = compiled_minimize(*table.call, args=args)
    assert result.converged
    assert table.gap(result.params) < 2e-5


@pytest.mark.parametrize("family", ["squares", "logistic"])
@settings(max_examples=5)
@given(seed=seeds)
def test_the_same_holds_for_hundreds_of_columns(family, seed):
    table, args = random_problem(family, seed, (3000, 250), 1e3)
    result = minimize(*table.call, args=args)
    assert result.converged
    assert table.gap(result.params) < 2e-5


def test_a_weak_column_far_from_zero_among_hundreds():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 250))
    y = x.sum(1) / 10 + rng.normal(size=3000)
    x[:, 0] += 3e4
    table = Table("squares", x.astype(np.float32), y.astype(np.float32))
    result = minimize(*table.call, args=(1.0, 0.0))
    assert result.converged
    assert table.gap(result.params) < 2e-5


def test_targets_far_from_zero_beside_a_constant():
    rng = np.random.default_rng(0)
    table = Table.draw("squares", rng, rng.normal(size=(ROWS, 5)) + 100)
    table = table._replace(y=table.y + np.float32(1e4))
    result = minimize(*table.call, args=(1.0, 1e9))
    assert result.converged
    assert table.gap(result.params) < 2e-6


COLUMNS = {
    "house prices": lambda z: 4e5 + 1e5 * z,
    "Unix times in a year": lambda z: 1.7e9 + 1e7 * z,
    "Unix times in a week": lambda z: 1.7e9 + 2e5 * z,
    "huge": lambda z: 1e6 * z,
    "tiny": lambda z: 1e-6 * z,
    "latitudes": lambda z: 40.7 + 0.05 * z,
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("column", COLUMNS)
def test_one_raw_column(family, column):
    for seed in range(5):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(ROWS, 5))
        x[:, 0] = COLUMNS[column](x[:, 0])
        table = Table.draw(family, rng, x)
        result = minimize(*table.call, args=(1.0, 0.0))
        assert result.converged
        assert table.gap(result.params) < 1e-5


@pytest.mark.parametrize(
    "make",
    [
        lambda z: (3 + z[:, :1]) ** np.arange(1, 6),
        lambda z: np.c_[z[:, 0], 0.9999 * z[:, 0] + 0.01414 * z[:, 1], z[:, 2:5]],
        lambda z: z * np.geomspace(0.01, 100, 1000),
    ],
    ids=["polynomials", "correlated", "1,000 scales"],
)
def test_an_optimum_is_not_called_a_stall(make):
    rng = np.random.default_rng(0)
    table = Table.draw("squares", rng, make(rng.normal(size=(ROWS, 1000))))
    result = minimize(*table.call, args=(1.0, 0.0))
    assert result.converged
    assert table.gap(result.params) < 1e-6


def test_millisecond_times_in_float64():
    rng = np.random.default_rng(0)
    x = np.c_[1.7e12 + 1e6 * rng.normal(size=ROWS), rng.normal(size=(ROWS, 4))]
    table = Table.draw("logistic", rng, x, float)
    with jax.enable_x64():
        result = minimize(*table.call)
    assert result.converged
    assert table.gap(result.params) < 1e-11


@pytest.mark.parametrize(("spread", "convert"), [(10, np.asarray), (400, jnp.asarray)])
def test_a_column_that_float32_rounds_away_is_reported(spread, convert):
    rng = np.random.default_rng(0)
    z = rng.normal(size=(ROWS, 5))
    x = convert(np.c_[1.7e9 + spread * z[:, 0], z[:, 1:]])
    result = minimize(LOSSES["squares"], {"w": np.zeros(5), "b": 0.0}, (x, z.sum(1)))
    assert not result.converged
    assert "entre the columns" in result.message


@pytest.mark.parametrize("constant", [1e6, 1e9])
def test_a_constant_in_the_loss_changes_nothing(constant):
    rng = np.random.default_rng(0)
    table = Table.draw("logistic", rng, rng.normal(size=(ROWS, 5)))
    plain, shifted = (minimize(*table.call, args=(1.0, c)) for c in (0.0, constant))
    assert shifted.converged
    assert_allclose(shifted.params["w"], plain.params["w"], atol=3e-5)


def test_collinear_columns_keep_small_weights():
    rng = np.random.default_rng(0)
    x = np.c_[np.eye(3)[rng.integers(3, size=ROWS)], np.zeros(ROWS), np.ones(ROWS)]
    table = Table.draw("logistic", rng, x)
    result = minimize(*table.call, args=(1.0, 0.0))
    assert result.converged
    assert table.gap(result.params) < 1e-7
    assert np.abs(result.params["w"]).max() < 5
    assert abs(result.params["w"][3]) < 1e-6


@pytest.mark.parametrize("seed", [40, 117, 330, 346, 409, 436, 969])
def test_a_column_near_rounding_is_not_taken_for_the_symmetry_of_indicators(seed):
    """At these seeds, under one compiler setting or another, rounding fools the test step."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(ROWS, 5))
    x[:, :3] = np.eye(3)[rng.integers(3, size=ROWS)]
    x[:, 4] = (x[:, 4] + 10 ** rng.uniform(4.5, 6.3)) * 10 ** rng.uniform(-2, 2)
    table = Table.draw(FAMILIES[seed % 4], rng, x)
    loss, start, data = table.call
    result = minimize(loss, start, jax.device_put(data), args=(1.0, 0.0))
    assert not result.converged or table.gap(result.params) < 3 / ROWS


def test_the_biases_of_a_softmax_do_not_drift_together():
    def loss(params, data):
        logits = data[0] @ params["w"] + params["b"]
        penalty = jnp.sum(params["w"] ** 2) / 2 / len(y)
        return optax.softmax_cross_entropy_with_integer_labels(logits, data[1]).mean() + penalty

    x, y = datasets.load_wine(return_X_y=True)
    result = minimize(loss, {"w": np.zeros((13, 3)), "b": np.zeros(3)}, (x, y))
    model = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-10).fit(x, y)
    assert result.converged
    assert_allclose(result.params["w"], model.coef_.T, atol=3e-3)
    assert abs(result.params["b"].mean()) < 20


@pytest.mark.parametrize("rare", ["column", "baseline"])
def test_rows_that_a_sample_lacks(rare):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200_000, 40))
    y = x.sum(1) + rng.normal(size=len(x))
    x[:, 0] = 0 if rare == "column" else 1
    x[1234, 0] += 1e-6 if rare == "column" else 0.05
    y[1234] += 10
    table = Table("squares", x.astype(np.float32), y.astype(np.float32))
    result = minimize(*table.call)
    assert result.converged
    assert table.gap(result.params) < 2e-5  # That row alone is worth 2.5e-4.


def test_thousands_of_parameters_with_raw_columns():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 4000)) * 10 ** rng.uniform(-3, 3, 4000)
    x[:, 0] = 4e5 + 1e4 * rng.normal(size=300)
    y, weights = rng.normal(size=300) + x[:, 0] / 1e4, np.r_[0, x[:, 1:].var(0)]

    def loss(params, data):
        return LOSSES["squares"](params, data) + weights @ params["w"] ** 2 / 2

    result = minimize(loss, {"w": np.zeros(4000), "b": 0.0}, (x, y))
    fixed, z = np.c_[x[:, 0], np.ones(300)], x[:, 1:] / np.sqrt(weights[1:])
    whiten = np.linalg.inv(np.linalg.cholesky(np.eye(300) + z @ z.T / 300))
    least = np.linalg.lstsq(whiten @ fixed, whiten @ y)[1][0] / 600
    assert result.converged
    assert_allclose(result.loss, least, rtol=2e-5)


def test_a_weighted_average():
    y = np.where(np.arange(ROWS) < 2048, 0.0, 1.0)
    result = minimize(
        lambda m, d: jnp.average((m - d[0]) ** 2, weights=d[1]), 0.0, (y, 20 - 19 * y)
    )
    assert result.converged
    assert_allclose(result.params, 2952 / (2952 + 20 * 2048), rtol=1e-5)


@pytest.mark.parametrize("optimizer", [None, optax.sgd(2e-5)], ids=["automatic", "sgd"])
def test_a_sum_beside_a_penalty(optimizer):
    def loss(w, x):
        return jnp.sum((w * x - 2 * x) ** 2) + 2000 * w**2

    x = np.random.default_rng(0).normal(size=ROWS)
    result = minimize(loss, 0.0, x, optimizer=optimizer, inner_steps=2)
    assert result.converged
    assert_allclose(result.params, 2 * x @ x / (x @ x + 2000), rtol=1e-4)


def test_a_mean_over_a_rare_mask():
    def loss(w, data):
        x, y, mask = data
        return jnp.mean((x @ w - y) ** 2, where=mask)

    for seed in range(5):
        rng = np.random.default_rng(seed)
        x, y, mask = rng.normal(size=(ROWS, 5)), rng.normal(size=ROWS), rng.random(ROWS) < 0.05
        result = minimize(loss, np.zeros(5), (x, y, mask))
        assert result.converged
        assert_allclose(result.params, np.linalg.lstsq(x[mask], y[mask])[0], atol=3e-5)


def test_a_loss_that_couples_the_rows():
    def cox(w, x, xp=jnp):
        risk = x @ w
        return xp.mean(xp.log(xp.cumsum(xp.exp(risk))) - risk)

    rng = np.random.default_rng(0)
    x = rng.normal(size=(100_000, 12))
    x = x[np.argsort(-rng.exponential(np.exp(-0.8 * x[:, 0])))]
    result = minimize(cox, np.zeros(12), x)
    expected = scipy.optimize.minimize(cox, np.zeros(12), (x, np), jac="3-point", tol=1e-8).x
    assert result.converged
    assert_allclose(result.params, expected, atol=3e-4)


def test_a_loss_that_closes_over_a_column():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(100_000, 12)), rng.normal(size=100_000)
    result = minimize(lambda w, x: jnp.mean((x @ w - y) ** 2), np.zeros(12), x)
    assert result.converged
    assert_allclose(result.params, np.linalg.lstsq(x, y)[0], atol=1e-5)


@pytest.mark.parametrize("activation", [nn.tanh, nn.relu])
def test_a_network_of_zeros_leaves_its_saddle(activation):
    x = np.random.default_rng(0).normal(size=(500, 3))
    net = nn.Sequential([nn.Dense(4), activation, nn.Dense(1)])
    zeros = optax.tree.zeros_like(net.init(jax.random.key(0), x))
    y = np.tanh(x[:, :1]) + 1
    result = minimize(lambda p, d: jnp.mean((net.apply(p, d[0]) - d[1]) ** 2), zeros, (x, y))
    assert result.loss < 0.1 * y.var()


def test_a_small_network_is_fitted_to_its_noise():
    def loss(params, data):
        penalty = 1e-4 * optax.tree.norm(params, squared=True)
        return jnp.mean((net.apply(params, data[0]) - data[1]) ** 2) + penalty

    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, 3))
    y = np.sin(2 * x[:, :1]) + x[:, 1:2] * x[:, 2:] + 0.1 * rng.normal(size=(500, 1))
    net = nn.Sequential([nn.Dense(8), nn.tanh, nn.Dense(8), nn.tanh, nn.Dense(1)])
    assert minimize(loss, net.init(jax.random.key(0), x), (x, y)).loss < 0.02


@pytest.mark.parametrize("labels", [lambda x: x[:, 0] > x[:, 1], lambda x: x[:, 0] < np.inf])
@pytest.mark.parametrize("constant", [0.0, 1e6])
def test_separable_classes_run_off(labels, constant):
    for seed in range(5):
        x = np.random.default_rng(seed).normal(size=(ROWS, 5)).astype(np.float32)
        table = Table("logistic", x, labels(x).astype(np.float32))
        result = minimize(*table.call, args=(1.0, constant))
        assert (result.converged, result.status) == (False, Status.UNBOUNDED)
        assert "running off" in result.message
        assert np.isfinite(result.params["w"]).all()


def test_a_slight_penalty_stops_them():
    def loss(w, data):
        return jax.nn.softplus(-data * w).mean() + 1e-9 * w**2

    result = minimize(loss, 0.0, np.ones(100))
    expected = scipy.optimize.brentq(lambda w: 2e-9 * w - 1 / (1 + np.exp(w)), 0, 50)
    assert result.converged
    assert_allclose(result.params, expected, rtol=1e-4)


def test_a_linear_loss_runs_off():
    result = minimize(lambda x, batch: jnp.mean(x * batch), 0.0, np.ones(9))
    assert result.status == Status.UNBOUNDED
    assert np.isfinite(result.params)


@pytest.mark.parametrize("power", [2, 4])
def test_a_minimum_at_zero_with_no_noise(power):
    x = np.random.default_rng(0).normal(size=(100, 3))
    result = minimize(lambda w, x: jnp.mean((x @ w) ** power), np.ones(3), x)
    assert result.converged
    assert np.abs(result.params).max() < 1e-6


def test_a_kink_is_not_called_a_minimum():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(200, 5)), rng.normal(size=200)
    result = minimize(lambda w, d: jnp.abs(d[0] @ w - d[1]).mean(), np.zeros(5), (x, y))
    assert (result.converged, result.status) == (False, Status.STALLED)


@pytest.mark.parametrize(("family", "weight"), [("logistic", 300), ("poisson", 3), ("robust", 1e4)])
def test_a_far_start(family, weight):
    rng = np.random.default_rng(0)
    table = Table.draw(family, rng, rng.normal(size=(ROWS, 5)) + 0.5)
    result = minimize(LOSSES[family], {"w": np.full(5, 1.0 * weight), "b": 0.0}, table.call[2])
    assert result.converged
    assert table.gap(result.params) < 1e-7


def test_huber_loss_on_raw_prices():
    def loss(params, data):
        return optax.huber_loss(data[0] @ params["w"] + params["b"], data[1], delta=1e4).mean()

    rng = np.random.default_rng(0)
    x = rng.normal([1500, 3, 1980], [400, 1, 20], (ROWS, 3))
    y = 4e5 + (x - x.mean(0)) @ [200, 1e4, 500] + 1e4 * rng.standard_t(2, ROWS)
    result = minimize(loss, {"w": np.zeros(3), "b": 0.0}, (x, y))
    z = np.c_[x - x.mean(0), np.ones(ROWS)]
    start = np.linalg.lstsq(z, y)[0]
    best = scipy.optimize.least_squares(lambda w: z @ w - y, start, loss="huber", f_scale=1e4)
    assert result.converged
    assert_allclose(result.loss, best.cost / ROWS, rtol=1e-5)

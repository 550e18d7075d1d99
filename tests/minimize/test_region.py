"""`l1` and `bounds`, against scikit-learn and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model

from symoptax import minimize
from tests.minimize.models import LOSSES, Table, random_columns

TIGHT = {"tol": 1e-12, "max_iter": 100_000}


def elastic_net(params, data, l2):
    return LOSSES["squares"](params, data) + l2 / 2 * jnp.sum(params["w"] ** 2)


def correlated(family, rows, columns, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, columns)) + rng.normal(size=(rows, 1)) + 3
    z = (x[:, :8] - 3) @ rng.normal(size=8) + rng.normal(size=rows) + 1
    return Table(family, x, z if family == "squares" else 1.0 * (z > 0))


def assert_same_fit(result, model, atol):
    assert result.converged
    assert 0 < np.count_nonzero(model.coef_) < model.coef_.size
    assert_array_equal(result.params["w"] == 0, model.coef_.ravel() == 0)
    assert_allclose(result.params["w"], model.coef_.ravel(), atol=atol)


@pytest.mark.parametrize("shape", [(1000, 20), (60, 200), (100, 3000)], ids=str)
@pytest.mark.parametrize("ratio", [1.0, 0.5], ids=["lasso", "elastic net"])
def test_lasso_and_elastic_net(shape, ratio):
    table = correlated("squares", *shape)
    result = minimize(
        elastic_net, *table.call[1:], args=(0.2 * (1 - ratio),), l1={"w": 0.2 * ratio, "b": 0}
    )
    model = linear_model.ElasticNet(0.2, l1_ratio=ratio, **TIGHT).fit(table.x, table.y)
    assert_same_fit(result, model, 1e-3)
    penalty = 0.2 * (
        ratio * np.abs(model.coef_).sum() + (1 - ratio) / 2 * model.coef_ @ model.coef_
    )
    assert_allclose(result.loss, table.value(model.predict(table.x)) + penalty, rtol=1e-5)
    assert result.grad_norm < 1e-3


def test_l1_logistic_regression():
    table = correlated("logistic", 1000, 20)
    result = minimize(*table.call, l1={"w": 0.01, "b": None})
    model = linear_model.LogisticRegression(C=0.1, l1_ratio=1, solver="saga", **TIGHT)
    assert_same_fit(result, model.fit(table.x - 3, table.y), 3e-4)


def test_a_path_under_vmap():
    table, strengths = correlated("squares", 1000, 20), np.array([0.02, 0.1, 0.5])
    results = jax.vmap(lambda l1: minimize(*table.call, l1={"w": l1, "b": 0}))(strengths)
    for lane, l1 in enumerate(strengths):
        model = linear_model.Lasso(l1, **TIGHT).fit(table.x, table.y)
        assert_same_fit(jax.tree.map(lambda leaf, lane=lane: leaf[lane], results), model, 3e-4)


@given(st.integers(0, 2**32 - 1))
def test_the_lasso_on_raw_columns(seed):
    rng = np.random.default_rng(seed)
    table = Table.draw("squares", rng, random_columns(rng, 1000, 20, 1e3))
    x, l1 = table.x.astype(float), 10 ** rng.uniform(-3, -1)
    result = minimize(*table.call, l1={"w": l1 * x.std(0), "b": 0})
    z = (x - x.mean(0)) / x.std(0)
    model = linear_model.LassoLars(l1).fit(z, table.y.astype(float))
    least = table.value(model.predict(z)) + l1 * np.abs(model.coef_).sum()
    w = np.asarray(result.params["w"], float)
    assert result.converged
    assert table.value(x @ w + float(result.params["b"])) + l1 * x.std(0) @ abs(w) < least + 2e-5


def squares(w, data):
    return jnp.mean((data[0] @ w - data[1]) ** 2)


@given(st.integers(0, 2**32 - 1))
def test_non_negative_least_squares(seed):
    table = correlated("squares", 1000, 20, seed)
    result = minimize(squares, np.zeros(20), (table.x, table.y + 5), bounds=(0, None))
    expected = scipy.optimize.nnls(table.x, table.y + 5)[0]
    assert result.converged
    assert_allclose(result.params, expected, atol=3e-4)
    assert_array_equal(result.params == 0, expected == 0)


def test_a_box_is_met_exactly_from_a_start_outside_it():
    table = correlated("squares", 1000, 20)
    low, high = np.linspace(-0.3, 0.1, 20, dtype=np.float32), np.float32(0.3)
    result = minimize(squares, np.full(20, 9.0), (table.x, table.y), bounds=(list(low), high))
    expected = scipy.optimize.lsq_linear(table.x, table.y, (low, high), "bvls")
    assert result.converged
    assert_allclose(result.params, expected.x, atol=3e-4)
    assert_array_equal(
        1 * (result.params == high) - 1 * (result.params == low), expected.active_mask
    )


def test_both_together_and_a_prefix_of_the_tree():
    def loss(params, data):
        return sum(
            jnp.mean((leaf[:, None] - data.T) ** 2, 1).sum() / 2 for leaf in jax.tree.leaves(params)
        )

    params = {"layer": {"a": np.zeros(4), "b": np.zeros(4)}, "free": np.zeros(4)}
    data = np.array([[-3, 0.5, 1.5, 9]] * 2)
    result = minimize(
        loss, params, data, l1={"layer": 1, "free": 0}, bounds=(-1, {"layer": 2, "free": None})
    )
    assert result.converged
    expected = [[-1, 0.5, 1.5, 9], *[[-1, 0, 0.5, 2]] * 2]
    assert_allclose(jax.tree.leaves(result.params), expected, rtol=2e-5)


def test_a_penalty_that_zeroes_everything():
    result = minimize(squares, np.zeros(20), correlated("squares", 1000, 20)[1:], l1=1e3)
    assert (result.converged, result.epochs, result.params.any()) == (True, 0, False)


def test_bounds_stop_separable_classes():
    result = minimize(lambda w, d: jax.nn.softplus(-d * w).mean(), 0.0, np.ones(9), bounds=(-9, 9))
    assert (result.converged, result.params) == (True, 9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"l1": -1}, r"`l1` must be in \[0, inf\)"),
        ({"l1": np.nan}, r"`l1` must be in \[0, inf\)"),
        ({"l1": {"w": 1}}, "`l1` must be a number, or a tree like `params`"),
        ({"l1": {"w": np.ones(3), "b": 0}}, "broadcast"),
        ({"bounds": 0}, "must be a pair"),
        ({"bounds": (1, 0)}, "low ≤ high"),
        ({"l1": 1, "optimizer": optax.sgd(0.1)}, "Pass no `optimizer`"),
    ],
)
def test_clear_errors(options, message):
    with pytest.raises(ValueError, match=message):
        minimize(*correlated("squares", 1000, 20).call, **options)

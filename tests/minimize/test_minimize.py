"""`minimize`, against solutions from NumPy and SciPy."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
import scipy.special
from numpy.testing import assert_allclose

from symoptax import Status, minimize

N, D = 1003, 12  # No batch size but 1, 17 and 59 divides N.
rng = np.random.default_rng(0)
X = rng.normal(size=(N, D)) + 0.5
Y = np.where(X @ rng.normal(size=D) + 1 + rng.logistic(size=N) > 0, 1.0, -1.0)
START = {"w": np.zeros(D), "b": 0.0}


def logistic(params, batch, l2, scale):
    x, y = batch
    margins = y * (x @ params["w"] + params["b"])
    return scale * (jax.nn.softplus(-margins).mean() + l2 / 2 * jnp.sum(params["w"] ** 2))


def fit(x=X, y=Y, l2=1e-3, scale=1.0, start=START, **options):
    return minimize(logistic, start, (x, y), args=(l2, scale), **options)


def gap(params, x=X, y=Y, l2=1e-3):
    """The relative excess loss, in float64, over the minimum that SciPy finds on scaled columns."""
    x, penalty = np.c_[x, np.ones(len(x))], np.r_[np.full(D, l2), 0]
    units = np.sqrt(np.mean(x**2, 0) + penalty)

    def value_and_grad(z):
        w = z / units
        grad = penalty * w - x.T @ (y * scipy.special.expit(-y * (x @ w))) / len(y)
        return np.logaddexp(0, -y * (x @ w)).mean() + penalty @ w**2 / 2, grad / units

    best = scipy.optimize.minimize(value_and_grad, np.zeros(D + 1), jac=True, tol=1e-10).fun
    return value_and_grad(np.r_[params["w"], params["b"]] * units)[0] / best - 1


def test_it_converges_and_reports_the_truth():
    result = fit()
    assert (result.converged, result.status) == (True, Status.CONVERGED)
    assert gap(result.params) < 1e-7
    value, grad = jax.value_and_grad(logistic)(result.params, (X, Y), 1e-3, 1.0)
    assert_allclose(result.loss, value, rtol=1e-6)
    assert_allclose(result.grad_norm, optax.tree.norm(grad), atol=1e-7)
    assert_allclose(result.history.loss[np.array([0, result.epochs])], [np.log(2), value], 1e-6)
    assert np.isnan(result.history.grad_norm[result.epochs + 1 :]).all()


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_a_rescaled_loss(scale):
    result = fit(scale=scale)
    assert result.converged
    assert gap(result.params) < 1e-7
    assert result.epochs <= fit().epochs + 2


@pytest.mark.parametrize("l2", [0.0, 1e-3])
@pytest.mark.parametrize("units", [1e-3, 1e3, np.geomspace(1e-3, 1e3, D)])
def test_rescaled_features(units, l2):
    result = fit(X * units, l2=l2)
    assert result.converged
    assert gap(result.params, X * units, l2=l2) < 1e-5


def test_data_sorted_by_label_converges_as_fast():
    order = np.argsort(Y)
    result = fit(X[order], Y[order])
    assert gap(result.params) < 1e-7
    assert result.epochs <= fit().epochs + 2


def test_the_loss_never_rises():
    result = fit(start={"w": np.full(D, 300.0), "b": 0.0}, l2=0.0)
    assert np.nanmax(np.diff(result.history.loss)) < 1e-6
    assert result.converged
    assert gap(result.params, l2=0.0) < 1e-6


def test_a_start_at_the_solution_converges_at_once():
    start = jax.tree.map(np.float64, fit().params)
    assert fit(start=start | {"b": float(start["b"])}).epochs <= 2


def test_the_key_decides_the_batches():
    options = {"optimizer": optax.sgd(0.3), "tol": 1e-3}
    first, again, other = (fit(key=jax.random.key(seed), **options) for seed in (1, 1, 2))
    chex.assert_trees_all_equal(first.params, again.params)
    assert first.params["b"] != other.params["b"]


def test_a_tolerance_stops_it():
    result = fit(tol=1e-3)
    assert result.converged
    assert result.grad_norm <= 1e-3 < result.history.grad_norm[result.epochs - 1]
    unreachable = fit(tol=0.0)
    assert unreachable.status == Status.STALLED
    assert gap(unreachable.params) < 1e-7


@pytest.mark.parametrize("optimizer", [None, optax.sgd(0.1)], ids=["automatic", "sgd"])
def test_a_second_call_does_not_compile(optimizer):
    traces = []

    def loss(x, batch, shift):
        traces.append(None)
        return jnp.mean((x - batch - shift) ** 2)

    options = {"optimizer": optimizer}
    minimize(loss, 0.0, np.arange(9.0), args=(0.0,), tol=1e-3, **options)
    count = len(traces)
    result = minimize(loss, 1.0, np.ones(9), args=(2.0,), tol=1e-4, **options)
    assert_allclose(result.params, 3, atol=1e-4)
    assert len(traces) == count


@jax.numpy_rank_promotion("raise")
@jax.numpy_dtype_promotion("strict")
def test_a_regularisation_path_under_jit_and_vmap():
    strengths = np.array([1e-4, 1e-2, 1.0])
    results = jax.jit(jax.vmap(lambda l2: fit(l2=l2)))(strengths)
    assert results.converged.all()
    for lane, l2 in enumerate(strengths):
        assert gap({k: v[lane] for k, v in results.params.items()}, l2=l2) < 1e-7


def test_every_product_is_in_full_float32_whatever_the_default():
    with jax.default_matmul_precision("bfloat16"):
        program = jax.jit(lambda x: minimize(squares, np.zeros(D), (x, Y))).lower(X).as_text()
    found = re.findall(r"dot_general.*precision = \[(\w+, \w+)\]", program)
    assert found == ["HIGHEST, HIGHEST"] * program.count("dot_general") != []


def squares(w, batch):
    x, y = batch
    return jnp.mean((x @ w - y) ** 2)


@pytest.mark.parametrize("columns", [40, 520])
def test_ill_conditioned_least_squares_with_and_without_noise(columns):
    rng = np.random.default_rng(1)
    rotation = np.linalg.qr(rng.normal(size=(columns, columns)))[0]
    spectrum = np.arange(1, columns + 1) ** -(np.log(1e5) / np.log(columns))
    x = (rng.normal(size=(3001, columns)) * np.sqrt(spectrum)) @ rotation
    clean = x @ rng.normal(size=columns)
    for y in (clean, clean + 0.1 * rng.normal(size=len(x))):
        result = minimize(squares, np.zeros(columns), (x, y))
        best, found = (np.mean((x @ w - y) ** 2) for w in (np.linalg.lstsq(x, y)[0], result.params))
        assert result.converged
        assert found <= best * (1 + 1e-5) + 1e-8


def mean_square(x, batch):
    return jnp.mean((x - batch) ** 2) / 2


@pytest.mark.parametrize(("size", "batch_size"), [(1, None), (7, 3), (7, 100), (5000, 64)])
def test_every_example_counts_once(size, batch_size):
    data = np.arange(1.0, size + 1) ** 3
    result = minimize(mean_square, 0.0, data, batch_size=batch_size, optimizer=optax.sgd(0.5))
    assert result.converged
    assert_allclose(result.params, data.mean(), rtol=1e-5)


def test_the_random_iterate_is_uniform():
    def solve(key):  # Each step halves x, so x tells which of the six iterates it is.
        options = {"inner_steps": 3, "max_epochs": 2, "tol": 0, "random_iterate": True}
        return minimize(mean_square, 1.0, np.zeros(4), optimizer=optax.sgd(0.5), key=key, **options)

    results = jax.vmap(solve)(jax.random.split(jax.random.key(0), 3000))
    counts = np.bincount(np.round(-np.log2(results.random_iterate)).astype(int))
    assert_allclose(counts, np.full(6, 500), atol=75)
    assert (results.status == Status.MAX_EPOCHS).all()


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_progress(capsys, transform):
    options = {"optimizer": optax.sgd(0.01), "max_epochs": 3, "progress": True}
    solve = transform(lambda data: minimize(mean_square, 1.0, data, **options))
    for _ in range(2):
        result = solve(np.zeros(4))
        jax.effects_barrier()
        assert f"loss {result.loss:.8g}" in (bar := capsys.readouterr().err.split("\r")[-1])
        assert " 3 epochs" in bar
        assert "minimize:   4%|" in bar  # 48 steps of 0.99 take 0.21 of its 5.2 digits.
    assert not result.converged
    assert "max_epochs" in result.message
    assert result.loss == result.history.loss[3]


def test_the_bar_is_full_on_convergence(capsys):
    assert fit(progress=True).converged
    assert "100%|" in capsys.readouterr().err.split("\r")[-1]


def test_divergence_returns_the_best_finite_parameters():
    result = minimize(mean_square, 1.0, np.zeros(9), optimizer=optax.sgd(3.0))
    assert (result.converged, result.status, result.params) == (False, Status.DIVERGED, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit(X[:0], Y[:0]), "`data` is empty"),
        (lambda: fit(X, Y[1:]), r"share a leading axis.*1003.*1002"),
        (lambda: fit(batch_size=0), "`batch_size` must be"),
        (lambda: fit(tol=-1), "`tol` must be"),
        (lambda: minimize(lambda x, batch: x - batch, 0.0, Y), "one real scalar"),
        (lambda: minimize(lambda x, batch: (x, x), 0.0, Y), "one real scalar"),
        (lambda: minimize(mean_square, np.int32(0), Y), "no floating-point leaf"),
    ],
)
def test_clear_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()

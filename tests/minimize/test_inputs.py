"""Data, parameters and losses as people write them give the result of the tidy form."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.sparse
from flax import nnx
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose
from sklearn import linear_model

from symoptax import Status, minimize
from tests.minimize.models import LOSSES

rng = np.random.default_rng(0)
X = np.c_[rng.normal(size=400), rng.integers(9, size=400), rng.random(400) < 0.3]
Y = (X @ [1, 0.5, -1] + rng.normal(size=400)).round().astype(int)
FRAME = pd.DataFrame(X, columns=["size", "rooms", "new"]).astype({"rooms": int, "new": bool})
START = {"w": np.zeros(3), "b": 0.0}
EXPECTED = np.linalg.lstsq(np.c_[X, np.ones(400)], Y)[0]


def assert_solved(result, expected=EXPECTED):
    assert result.converged
    assert_allclose(np.r_[result.params["w"], result.params["b"]], expected, atol=3e-5)


@pytest.mark.parametrize(
    "data",
    [
        (FRAME, pd.Series(Y)),
        (FRAME.convert_dtypes(), pd.Series(Y, dtype="Int64")),
        (FRAME.to_numpy(), pd.Series(Y, dtype="category")),
        (X.tolist(), Y.tolist()),
        [X.tolist(), Y.tolist()],
        [np.asfortranarray(X), Y],
        (scipy.sparse.csr_matrix(X), Y),
        (scipy.sparse.coo_array(X), Y),
    ],
    ids=["frame", "nullable", "objects", "lists", "in a list", "Fortran", "CSR", "COO"],
)
def test_any_form_of_data(data):
    assert_solved(minimize(LOSSES["squares"], START, data))


def test_a_list_of_one_value_is_a_column():
    assert_allclose(minimize(lambda m, y: jnp.mean((m - y) ** 2), 0.0, [3.0]).params, 3, rtol=1e-6)


def test_a_frame_in_args_and_a_series_in_params():
    def loss(params, y, x):
        return LOSSES["squares"](params, (x, y))

    assert_solved(minimize(loss, {"w": pd.Series([0.0] * 3), "b": 0.0}, Y, args=(FRAME,)))


def test_integers_beyond_32_bits_do_not_wrap_around():
    times = 1_700_000_000_000 + 10**10 * X[:, 1:2].astype(np.int64)
    result = minimize(LOSSES["squares"], {"w": np.zeros(1), "b": 0.0}, (times, Y))
    assert_allclose(result.params["w"], np.polyfit(times[:, 0], Y, 1)[0], rtol=1e-4)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((FRAME.assign(city="Oslo"), Y), r"Column 'city' of `data\[0\]`.*'Oslo'.*get_dummies"),
        ((FRAME.assign(day=pd.Timestamp("2020-01-01")), Y), "Column 'day'.*dates into numbers"),
        ((X, ["yes"] * 400), r"`data\[1\]` must hold numbers.*'yes'"),
    ],
)
def test_what_is_not_a_number_is_named(data, message):
    with pytest.raises(TypeError, match=message):
        minimize(LOSSES["squares"], START, data)


@pytest.mark.parametrize(
    "data",
    [
        (FRAME.convert_dtypes().mask(FRAME == 3), Y),
        (X, [*Y[1:], None]),
        (np.where(X == 3, np.nan, X), Y),
        (np.ma.masked_equal(X, 3), Y),
    ],
)
def test_a_missing_value_is_reported(data):
    result = minimize(LOSSES["squares"], START, data)
    assert (result.converged, result.status, result.epochs) == (False, Status.BAD_START, 0)
    assert "missing value" in result.message
    assert not result.params["w"].any()


def test_a_python_integer_is_optimised():
    assert_solved(minimize(LOSSES["squares"], {"w": np.zeros(3), "b": 0}, (X, Y)))


def test_any_pytree_and_a_loss_with_no_curvature_at_the_start():
    def loss(params, batch):
        assert params["frozen"].dtype == jnp.int32
        distance = jnp.abs(params["z"] - batch["z"])
        return jnp.mean(distance + optax.huber_loss(params["m"], batch["t"]))

    params = {"z": 0j, "m": jnp.bfloat16(500), "frozen": np.int32(1), "absent": None}
    circle = 2 + 3j + np.exp(2j * np.pi * np.arange(50) / 50)
    result = minimize(loss, params, {"z": circle, "t": np.linspace(-1, 1, 50) + 7})
    assert result.converged
    assert_allclose([result.params["z"], result.params["m"]], [2 + 3j, 7], atol=1e-3)
    assert result.params["frozen"] == 1


@pytest.mark.parametrize(
    "model",
    [
        lambda: eqx.nn.MLP(3, 1, 2, 1, activation=lambda x: x, key=jax.random.key(0)),
        lambda: nnx.Linear(3, 1, rngs=nnx.Rngs(0)),
    ],
    ids=["Equinox", "NNX"],
)
def test_a_module_as_the_parameters(model):
    result = minimize(lambda m, d: jnp.mean((jax.vmap(m)(d[0])[:, 0] - d[1]) ** 2), model(), (X, Y))
    assert result.converged
    assert_allclose(result.params(jnp.ones(3)), EXPECTED.sum(), atol=1e-3)


def test_a_loss_through_odeint():
    def loss(rate, data):
        return jnp.mean(
            (odeint(lambda y, _: -rate * y, data[0], jnp.arange(2.0))[1] - data[1]) ** 2
        )

    start = np.linspace(1, 2, 30)
    end = start * np.exp(-0.7) + 0.05 * np.cos(np.arange(30))
    result = minimize(loss, 0.1, (start, end))
    assert result.converged
    assert_allclose(result.params, -np.log(start @ end / (start @ start)), rtol=1e-4)


@pytest.mark.parametrize("through_numpy", [False, True])
def test_a_loss_through_custom_vjp(through_numpy):
    def backward(r, cotangent):
        twice = jax.pure_callback(lambda r: 2 * r, r, r) if through_numpy else 2 * r
        return (cotangent * twice,)

    square = jax.custom_vjp(lambda r: r**2)
    square.defvjp(lambda r: (square(r), r), backward)
    assert_solved(
        minimize(lambda p, d: square(d[0] @ p["w"] + p["b"] - d[1]).mean(), START, (X, Y))
    )


def softmax(w, data):
    x, y = data
    return optax.softmax_cross_entropy_with_integer_labels(x @ w, y).mean() + jnp.sum(w**2) / 2000


@pytest.mark.parametrize(
    ("shape", "optimizer"),
    [((1000, 3000), None), ((40_000, 10), None), ((1000, 10), optax.sgd(2.0, 0.5))],
    ids=["wide", "sampled", "minibatches"],
)
def test_sparse_softmax_regression(shape, optimizer):
    x = scipy.sparse.random_array(shape, density=0.02 + 2 / shape[1], rng=0)
    y = np.argmax(x @ rng.normal(size=(shape[1], 3)) + rng.gumbel(size=(shape[0], 3)), 1)
    result = minimize(softmax, np.zeros((shape[1], 3)), (x, y), optimizer=optimizer)
    model = linear_model.LogisticRegression(C=1000 / len(y), fit_intercept=False, tol=1e-9)
    assert result.converged
    assert result.epochs < 40
    assert_allclose(result.params, model.fit(x, y).coef_.T, atol=1e-3)


def test_a_sparse_matrix_is_never_made_dense():
    rows = np.arange(200_000)  # Dense, it would take 160 GB.
    x = scipy.sparse.csr_array((np.ones(len(rows)), (rows, rows[::-1])))
    result = minimize(lambda w, d: jnp.sum((d[0] @ w - d[1]) ** 2), 0.0 * rows, (x, np.sin(rows)))
    assert result.converged
    assert_allclose(result.params, np.sin(rows[::-1]), atol=1e-5)


def test_rows_split_over_devices():
    mesh = jax.make_mesh((8,), ("rows",), (jax.sharding.AxisType.Auto,))
    data = jax.device_put((X, Y), jax.NamedSharding(mesh, jax.P("rows")))
    assert_solved(minimize(LOSSES["squares"], START, data))

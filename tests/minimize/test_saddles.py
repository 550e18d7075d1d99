"""A saddle is not called a minimum, nor a minimum a saddle, for any number of parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from symoptax import Status, minimize

# The first takes a dense mass, the second a sketch before a dense mass, the third only a sketch.
SHAPES = [(100, 3), (1000, 600), (300, 3000)]
OPTIMIZER = optax.sgd(1e-4)


def ridge_and_a_pair(params, data, height):
    """Where a = b = 1, the curvature along a - b is -height times that along a + b."""
    (a, b), w, (x, y) = params["pair"], params["w"], data
    pair = (a + b - 2) ** 2 / 2 + height * jnp.cos(a - b)
    return jnp.mean((x @ w - y) ** 2) + 0.01 * w @ w + pair / 4


def from_the_stationary_point(shape, height, noise=1.0, **options):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=shape), rng.normal(0, noise, shape[0])
    w = x.T @ np.linalg.solve(x @ x.T + 0.01 * len(x) * np.eye(len(x)), y)
    start = {"pair": np.ones(2), "w": w}
    return minimize(ridge_and_a_pair, start, (x, y), args=(height,), **options)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(
    ("height", "status"),
    [
        (0.5, Status.SADDLE),
        (0.01, Status.SADDLE),
        (0.0, Status.CONVERGED),
        (-0.5, Status.CONVERGED),
    ],
)
def test_one_direction_decides(shape, height, status):
    assert from_the_stationary_point(shape, height).status == status


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_direction_that_a_bound_closes_does_not_count(shape):
    bound = {"pair": 1, "w": None}
    assert from_the_stationary_point(shape, 0.5, bounds=(bound, bound)).converged


@pytest.mark.parametrize(("height", "converged"), [(0.5, False), (-0.5, True)])
def test_with_an_optimizer(height, converged):
    result = from_the_stationary_point(SHAPES[-1], height, 0.0, optimizer=OPTIMIZER, max_epochs=3)
    assert result.converged == converged


def test_under_jit():
    status = jax.jit(lambda height: from_the_stationary_point(SHAPES[-1], height).status)
    assert (status(0.5), status(-0.5)) == (Status.SADDLE, Status.CONVERGED)

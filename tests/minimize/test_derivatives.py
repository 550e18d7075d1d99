"""Derivatives of the solution, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from numpy.testing import assert_allclose

from symoptax import minimize

rng = np.random.default_rng(0)
X = rng.normal(size=(300, 4)) * [1, 1e3, 1e-2, 1] + [0, 1e4, 0, 1]
Y = X @ [1, 1e-3, 0, -2] + rng.normal(size=300)
GRAM = X.T @ X / 300


def ridge(w, data, l2):
    return jnp.mean((data[0] @ w - data[1]) ** 2) / 2 + l2 * w @ w / 2


def test_first_and_second_derivatives_in_args():
    def solve(l2):
        result = minimize(ridge, np.zeros(4), (X, Y), args=(l2,))
        return result.params, result.loss

    def with_slopes(l2):
        return jax.jvp(solve, (l2,), (1.0,))[1]

    (dw, d_loss), (ddw, _) = jax.jvp(with_slopes, (0.1,), (1.0,))
    inverse = np.linalg.inv(GRAM + 0.1 * np.eye(4))
    w = inverse @ X.T @ Y / 300
    assert_allclose(dw, -inverse @ w, rtol=2e-3)
    assert_allclose(ddw, 2 * inverse @ inverse @ w, rtol=2e-3)
    assert_allclose(d_loss, w @ w / 2, rtol=1e-4)


def test_the_gradient_in_the_data_and_in_a_closure_with_collinear_columns():
    x = np.c_[X, 2 * X[:, 0]]

    def prediction(y, shift):
        def loss(w, data):
            return jnp.mean((data[0] @ w - data[1] - shift) ** 2)

        return x[0] @ minimize(loss, np.zeros(5), (x, y)).params

    by_target, by_shift = jax.grad(prediction, (0, 1))(Y, 0.0)
    leverage = X[0] @ np.linalg.pinv(X)
    assert_allclose(by_target, leverage, atol=1e-5)
    assert_allclose(by_shift, leverage.sum(), rtol=1e-3)


def test_the_jacobian_in_l1_and_in_a_bound():
    def solve(l1, low):
        return minimize(ridge, np.zeros(4), (X, Y), args=(0.0,), l1=l1, bounds=(low, None)).params

    w = solve(0.05, -1.0)
    assert (w[2], w[3]) == (0, -1)
    by_l1, by_bound = jax.jit(jax.jacrev(solve, (0, 1)))(0.05, -1.0)
    inverse = np.linalg.inv(GRAM[:2, :2])
    assert_allclose(by_l1, [*-inverse @ np.sign(w[:2]), 0, 0], rtol=1e-3)
    assert_allclose(by_bound, [*-inverse @ GRAM[:2, 3], 0, 1], rtol=1e-3)


def test_a_sparse_matrix_of_thousands_of_columns():
    x, y = scipy.sparse.random_array((50, 3000), density=0.1, rng=0), rng.normal(size=50)

    def size(l2):
        return jnp.sum(minimize(ridge, np.zeros(3000), (x, y), args=(l2,)).params ** 2)

    inverse = np.linalg.inv((x @ x.T).toarray() + 50 * 3.0 * np.eye(50))
    expected = -2 * 50 * (x.T @ inverse @ y) @ (x.T @ inverse @ inverse @ y)
    assert_allclose(jax.grad(size)(3.0), expected, rtol=1e-3)

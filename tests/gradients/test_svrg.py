"""Variance reduction: the cases that break a plain build, and the estimator's properties."""

import itertools

import chex
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import symoptax
from symoptax import full_gradient, refresh, svrg, svrg_cm
from tests.helpers import path, step

pytestmark = pytest.mark.usefixtures("x64")

seeds = st.integers(0, 2**31 - 1)


def problem(seed, n, d):
    rng = np.random.default_rng(seed)
    a = rng.normal(size=(n, d))
    return a, a @ rng.normal(size=d) + rng.normal(size=n)


def robust(x, batch):
    """Not convex, and smooth with constant max ‖a‖²."""
    a, b = batch
    return jnp.mean(jnp.log1p((a @ x - b) ** 2) / 2)


def robust_grad(x, a, b):
    r = a @ x - b
    return a.T @ (r / (1 + r**2)) / len(b)


def squares(x, batch):
    a, b = batch
    return jnp.mean((a @ x - b) ** 2) / 2


def epochs(optimizer, loss, data, rows, x, refreshing=True):
    """Every iterate, for `rows` of shape (epochs, steps, batch size)."""
    data = jax.tree.map(jnp.asarray, data)

    def inner(carry, rows):
        carry = step(optimizer, *carry, lambda x: loss(x, [part[rows] for part in data]))
        return carry, carry[0]

    def outer(carry, rows):
        x, state = carry
        if refreshing:
            state = refresh(state, x, full_gradient(loss, x, [data]))
        return jax.lax.scan(inner, (x, state), rows)

    return jax.lax.scan(outer, (x, optimizer.init(x)), rows)[1].reshape(-1, len(x))


def update_at_snapshot(optimizer, slopes, mean=2.0):
    x, total = jnp.zeros(()), 0
    state = refresh(optimizer.init(x), x, mean)
    for slope in slopes:
        update, state = optimizer.update(slope, state, x, value_fn=lambda x, s=slope: s * x)
        total += update
    return total, state


def test_a_clip_inside_sees_the_corrected_gradient():
    optimizer = svrg(optax.chain(optax.clip(1), optax.sgd(0.1)))
    assert_allclose(update_at_snapshot(optimizer, [10.0])[0], -0.1)


def test_accumulation_inside():
    optimizer = svrg(optax.MultiSteps(optax.sgd(0.1), 2))
    assert_allclose(update_at_snapshot(optimizer, [1.0, 3.0])[0], -0.2)


def test_a_partition_inside():
    optimizer = svrg(optax.partition({0: optax.sgd(0.1), 1: optax.set_to_zero()}, [0, 1]))
    state = refresh(optimizer.init([0.0, 0.0]), [0.0, 0.0], [2.0, 2.0])
    assert_allclose(step(optimizer, [0.0, 0.0], state, lambda p: p[0] + p[1])[0], [-0.2, 0])


def test_a_nan_at_the_snapshot_is_skipped():
    optimizer = svrg(optax.apply_if_finite(symoptax.psgd(), 5))
    state = refresh(optimizer.init(0.0), -1.0, 2.0)
    x, after = step(optimizer, 1.0, state, jnp.sqrt)
    assert x == 1
    chex.assert_trees_all_equal(after.inner_state.inner_state, state.inner_state.inner_state)


def test_before_the_first_refresh_the_inner_optimizer_runs_as_it_is():
    inner, x = optax.adam(0.1), jnp.array([3.0, -1.0])
    assert_allclose(*(path(tx, x, 5, lambda x: jnp.sum(x**4)) for tx in (inner, svrg(inner=inner))))
    assert step(svrg(optax.sgd(1.0)), 4.0, svrg(optax.sgd(1.0)).init(-1.0), jnp.sqrt)[0] == 3.75


@pytest.mark.parametrize(
    ("coefficient", "expected"), [(0.25, -16), (optax.linear_schedule(1.0, 0.0, 1), -12)]
)
def test_the_coefficient(coefficient, expected):
    optimizer = svrg(optax.sgd(1.0), coefficient=coefficient)
    assert_allclose(update_at_snapshot(optimizer, [10.0, 10.0])[0], expected)


def test_value_fn_gets_the_extra_arguments_it_names():
    optimizer, x = svrg(optax.sgd(1.0)), jnp.ones(64)

    def value_fn(x, key):
        return jnp.sum(x**2 * jax.random.bernoulli(key, 0.5, x.shape))

    state, key = refresh(optimizer.init(x), x, 0 * x), jax.random.key(0)
    grads = jax.grad(value_fn)(x, key)
    assert grads.any()
    assert not optimizer.update(grads, state, x, value_fn=value_fn, key=key, other=1)[0].any()


def test_the_inner_optimizer_sees_one_corrected_objective():
    seen = {}

    def spy(updates, state, params, *, value, grad, value_fn):
        seen.update(given=(value, grad), taken=jax.value_and_grad(value_fn)(params))
        return updates, state

    optimizer = svrg(optax.GradientTransformationExtraArgs(lambda _: (), spy))
    state = refresh(optimizer.init(1.0), 1.0, 5.0)
    optimizer.update(6.0, state, 3.0, value=9.0, grad=6.0, value_fn=lambda x: x**2)
    assert seen["given"] == seen["taken"] == (9 + (5 - 2) * (3 - 1), 6 - 2 + 5)


def test_a_line_search_inside_converges():
    data, rows = problem(0, 256, 5), np.random.default_rng(0).integers(256, size=(25, 4, 64))
    optimizer = svrg(optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(20)))
    x = epochs(optimizer, squares, data, rows, jnp.zeros(5))[-1]
    assert np.linalg.norm(jax.grad(squares)(x, data)) < 1e-6


def test_complex_gradients_are_conjugated():
    def loss(z, batch):
        return jnp.mean(jnp.abs(z - batch) ** 2) / 2

    z, batches = jnp.array(0j), [jnp.array([1j]), jnp.array([2 + 3j])]
    optimizer = svrg(optax.sgd(0.5))
    state = refresh(optimizer.init(z), z, full_gradient(loss, z, batches))
    assert_allclose(step(optimizer, z, state, lambda z: loss(z, batches[0]))[0], 0.5 + 1j)


def test_refresh_reaches_any_depth_copies_and_keeps_dtypes():
    x = jnp.ones(2, jnp.bfloat16)
    state = optax.chain(optax.identity(), optax.apply_if_finite(svrg_cm(0.1), 1)).init(x)
    after = refresh(state, x, np.array([1 + 2**-12, 2]))
    x.delete()
    chex.assert_trees_all_equal_shapes_and_dtypes(state, after)
    assert optax.tree.get(after, "snapshot").tolist() == [1, 1]
    assert optax.tree.get(after, "full_grads").tolist() == [1 + 2**-12, 2]


def test_clear_errors():
    optimizer = svrg_cm(0.1)
    with pytest.raises(TypeError, match="value_fn=value_fn"):
        optimizer.update(1.0, optimizer.init(0.0), 0.0)
    with pytest.raises(ValueError, match="no SVRG state"):
        refresh(optax.sgd(0.1).init(0.0), 0.0, 0.0)
    with pytest.raises(ValueError, match=r"has shape \(2,\)"):
        refresh(optimizer.init(0.0), 0.0, np.ones(2))
    with pytest.raises(ValueError, match="no examples"):
        full_gradient(linear, 0.0, iter([]))
    with pytest.raises(ValueError, match="share a leading axis"):
        full_gradient(linear, 0.0, [(np.ones(2), np.ones(3))])


def linear(x, batch):
    return jnp.mean(x * batch)


def test_full_gradient_weights_batches_by_size():
    assert_allclose(full_gradient(linear, 1.0, [np.zeros(4), np.zeros(0), np.array([10.0])]), 2)


def test_full_gradient_over_many_bfloat16_batches():
    ones = jnp.ones(2, jnp.bfloat16)
    assert full_gradient(linear, ones[0], (ones for _ in range(1000))) == 1


@pytest.mark.parametrize("rho", [0, 0.8])
def test_recurrence_across_snapshots(rho):
    (a, b), rows = problem(0, 20, 3), np.random.default_rng(0).integers(20, size=(4, 5, 3))
    x, u, expected = np.ones(3), 0, []
    for epoch in rows:
        snapshot, mean = x, robust_grad(x, a, b)
        for i in epoch:
            v = robust_grad(x, a[i], b[i]) - robust_grad(snapshot, a[i], b[i]) + mean
            u = rho * u - 0.1 * v
            x = x + u
            expected.append(x)
    iterates = epochs(svrg_cm(0.1, momentum=rho), robust, (a, b), rows, jnp.ones(3))
    assert_allclose(iterates, expected, rtol=1e-11)


def test_a_full_batch_is_the_heavy_ball():
    data, rows = problem(0, 20, 3), np.tile(np.arange(20), (3, 4, 1))
    heavy_ball = path(optax.sgd(0.1, 0.9), jnp.ones(3), 12, lambda x: robust(x, data))
    assert_allclose(epochs(svrg_cm(0.1), robust, data, rows, jnp.ones(3)), heavy_ball, rtol=1e-11)


@jax.jit
def every_estimate(x, snapshot, data):
    """The estimate for each of the batches of two that can be drawn from five examples."""
    optimizer = svrg(optax.identity())
    state = refresh(optimizer.init(x), snapshot, full_gradient(robust, snapshot, [data]))

    def estimate(rows):
        return step(optimizer, x, state, lambda x: robust(x, [p[rows] for p in data]))[0] - x

    return jax.vmap(estimate)(jnp.array(list(itertools.product(range(5), repeat=2))))


@hypothesis.given(seeds, st.sampled_from([0, 0.01, 1]))
def test_the_estimate_is_unbiased_with_bounded_variance(seed, distance):
    a, b = problem(seed, 5, 3)
    snapshot, offset = np.random.default_rng(seed + 1).normal(size=(2, 3))
    x = snapshot + distance * offset
    errors = every_estimate(x, snapshot, (a, b)) - robust_grad(x, a, b)
    assert_allclose(errors.mean(0), 0, atol=1e-13)
    bound = np.sum(a**2, 1).max() ** 2 * np.sum((x - snapshot) ** 2) / 2
    assert np.mean(np.sum(errors**2, 1)) <= bound + 1e-28


@jax.jit
def mean_squared_gradient(rate, rho, data, rows):
    def one(rows):
        iterates = epochs(svrg_cm(rate, momentum=rho), robust, data, rows, jnp.zeros(3))
        visited = jnp.concatenate([jnp.zeros((1, 3)), iterates[:-1]])
        return jnp.mean(jnp.sum(jax.vmap(jax.grad(robust), (0, None))(visited, data) ** 2, 1))

    return jax.vmap(one)(rows).mean()


@hypothesis.given(seeds, st.floats(0, 0.95))
def test_the_nonconvex_bound(seed, rho):
    (a, b), inner, batch = problem(seed, 30, 3), 10, 4
    rows = np.random.default_rng(seed).integers(30, size=(8, 30, inner, batch))
    rate = (1 - rho) / np.sum(a**2, 1).max() * min((1 - rho) / 4, batch**0.5 / inner)
    bound = 4 * (1 - rho) * robust(np.zeros(3), (a, b)) / (rate * 30 * inner)
    assert mean_squared_gradient(rate, rho, (a, b), rows) <= bound


def test_it_removes_the_noise_floor_of_psgd_if_the_rate_suits_the_batch():
    data, rows = problem(0, 512, 10), np.random.default_rng(0).integers(512, size=(200, 32, 16))
    best = squares(np.linalg.lstsq(*data)[0], data)

    def gap(rate, refreshing):
        iterates = epochs(svrg(symoptax.psgd(rate)), squares, data, rows, jnp.zeros(10), refreshing)
        return np.mean([squares(x, data) for x in iterates[-500::50]]) - best

    assert gap(0.1, refreshing=False) > 1e-2
    assert gap(0.1, refreshing=True) < 1e-10
    assert gap(1.0, refreshing=True) > 1e-2


def test_a_partition_around_it_is_told_to_go_inside():
    params = {"a": jnp.ones(2), "b": jnp.ones(2)}
    parts = {"on": symoptax.svrg_cm(0.1), "off": optax.sgd(0.1)}
    optimizer = optax.partition(parts, {"a": "on", "b": "off"})
    with pytest.raises(ValueError, match="inside it"):
        symoptax.refresh(optimizer.init(params), params, params)
    with pytest.raises(ValueError, match="inside it"):
        optimizer.update(params, optimizer.init(params), params, value_fn=lambda p: p["b"].sum())

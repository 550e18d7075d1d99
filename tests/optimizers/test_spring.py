"""SPRING and its Jacobian."""

import functools
from pathlib import Path

import chex
import equinox as eqx
import flax.linen as nn
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from hypothesis.extra.numpy import arrays
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import symoptax
from tests.helpers import assert_close

RNG = np.random.default_rng(0)
TIMES = np.linspace(0, 1, 32, dtype=np.float32)
START = {"height": np.float32(1), "rate": np.float32(1)}


def step(optimizer, residual_fn, params, state, batch):
    residuals, jacobian = symoptax.residual_jacobian(residual_fn, params, batch)
    updates, state = optimizer.update(jacobian, state, params, residuals=residuals, colour="red")
    return eqx.apply_updates(params, updates), state


def run(optimizer, residual_fn, params, batch, steps):
    def body(carry, _):
        return step(optimizer, residual_fn, *carry, batch), None

    return jax.lax.scan(body, (params, optimizer.init(params)), length=steps)[0]


def linear(weights, example):
    return example[0] @ weights - example[1]


def decay(params, time):
    return params["height"] * jnp.exp(-params["rate"] * time) - 3 * jnp.exp(-2 * time)


def network(params, x):
    return jnp.tanh(x * params["in"] + params["bias"]) @ params["out"]


def network_start():
    rows = np.random.default_rng(1).normal(size=(3, 48)).astype(np.float32)
    return {"in": rows[0], "bias": 0 * rows[1], "out": rows[2] / 7}


@functools.cache
def five_steps():
    return run(symoptax.spring(), decay, START, TIMES, 5)


@pytest.mark.parametrize("columns", [3, 12])
def test_it_follows_the_recurrence(columns):
    along = np.linspace(0, 1, 8)[:, None]
    rows = np.cos(along * np.arange(columns))
    targets, theta, m, loss = 9 * np.sin(along[:, 0]), np.linspace(-4, 4, columns), 0, None
    with jax.enable_x64():
        found, _ = run(symoptax.spring(total_steps=10), linear, theta, (rows, targets), 10)
    for t in range(10):
        jacobian, r, fading = (
            rows / 8**0.5,
            (rows @ theta - targets) / 8**0.5,
            (1 + t / 100) ** -0.5,
        )
        loss = r @ r if loss is None else loss + (0.4 if r @ r < loss else 0.1) * (r @ r - loss)
        m = (1 - 0.1 * fading) * m + 0 * theta
        damping = 0.5 * fading**0.5 * loss / (1 + theta**2 / 9)
        squares = jacobian**2 @ (1 / damping) if columns > 8 else np.ones(8)
        weighted = jacobian.T * np.sqrt(squares.mean() / squares)
        m += np.linalg.solve(weighted @ jacobian + np.diag(damping), weighted @ (r - jacobian @ m))
        theta = theta - 0.45 * fading**0.5 * min(1, (10 - t) / 3) * m
    np.testing.assert_allclose(found, theta, rtol=1e-9)


@pytest.mark.parametrize("shape", [(40, 5), (5, 40)])
def test_one_undamped_step_solves_a_linear_problem(shape):
    rows, targets = RNG.normal(size=shape), RNG.normal(size=shape[0])
    found, _ = run(symoptax.spring(1, damping=0), linear, np.zeros(shape[1]), (rows, targets), 1)
    np.testing.assert_allclose(rows @ found, rows @ np.linalg.lstsq(rows, targets)[0], atol=1e-4)


def test_unscaled_columns_and_noisy_targets_give_the_least_squares_solution():
    scales = np.array([1e4, 1, 1e-2])
    rows = RNG.normal(size=(300, 3)) * scales
    targets = rows @ (1 / scales) + 0.1 * RNG.normal(size=300)
    found, _ = run(symoptax.spring(total_steps=600), linear, np.zeros(3), (rows, targets), 600)
    np.testing.assert_allclose(found, np.linalg.lstsq(rows, targets)[0], rtol=1e-3)


def test_it_solves_an_equation_for_a_constant_whatever_the_scale_of_the_residuals():
    """The equation u' = -ku with u(0) = 1 and u(1) = exp(-2) has k = 2."""

    def solve(scale):
        def equation(params, x):
            u, slope = jax.value_and_grad(functools.partial(network, params))(x)
            return scale * (slope + params["k"] * u)

        def ends(params, _):
            return scale * (network(params, 0.0) - 1), scale * (network(params, 1.0) - np.exp(-2))

        start, optimizer = network_start() | {"k": np.float32(0)}, symoptax.spring(total_steps=200)
        return run(optimizer, (equation, ends), start, (TIMES, None), 200)[0]

    found = jax.vmap(solve)(jnp.array([1e-3, 1, 1e3]))
    np.testing.assert_allclose(found["k"], 2, rtol=1e-4)
    np.testing.assert_allclose(found["in"], found["in"][np.ones(3, int)], atol=0.02)


@pytest.mark.parametrize("size", [60, 160])  # Fewer rows than parameters, and more.
def test_it_fits_noise_no_more_than_adam(size):
    rng, grid, start = np.random.default_rng(0), np.linspace(-1, 1, 200), network_start()
    residual = lambda params, example: network(params, example[0]) - example[1]  # noqa: E731
    adam, spring = (
        optax.adam(optax.linear_schedule(0.03, 0, 3000)),
        symoptax.spring(total_steps=500),
    )

    def errors(batch):
        def adam_step(carry, _):
            loss = lambda p: jnp.mean(jax.vmap(residual, (None, 0))(p, batch) ** 2)  # noqa: E731
            updates, state = adam.update(jax.grad(loss)(carry[0]), carry[1])
            return (optax.apply_updates(carry[0], updates), state), None

        theirs = jax.lax.scan(adam_step, (start, adam.init(start)), length=3000)[0][0]
        fits = run(spring, residual, start, batch, 500)[0], theirs
        return [jnp.linalg.norm(network(p, grid[:, None]) - np.sin(3 * grid)) for p in fits]

    x = rng.uniform(-1, 1, (5, size))
    ours, theirs = jax.lax.map(errors, (x, np.sin(3 * x) + 0.1 * rng.normal(size=x.shape)))
    assert np.median(ours / theirs) < 1.05


@jax.jit
def updates_for(jacobians, residuals):
    optimizer, params = symoptax.spring(), jnp.zeros(jacobians.shape[2])

    def body(state, given):
        return optimizer.update(given[0], state, params, residuals=given[1])[::-1]

    return jax.lax.scan(body, optimizer.init(params), (jacobians, residuals))


@pytest.mark.parametrize("columns", [3, 9])
def test_finite_input_gives_finite_steps_and_state(columns):
    """Hypothesis favours zeros, repeats and extremes."""
    numbers = st.floats(width=32, allow_nan=False, allow_infinity=False)

    @hypothesis.settings(max_examples=100)
    @hypothesis.given(arrays(np.float32, (4, 6, columns + 1), elements=numbers))
    def check(rows):
        chex.assert_tree_all_finite(updates_for(rows[..., 1:], rows[..., 0]))

    check()


@pytest.mark.parametrize("columns", [3, 9])
def test_nan_shows_in_the_step(columns):
    for place in range(2):
        rows = np.ones((4, 6, columns + 1), np.float32)
        rows[0, 0, place] = np.nan
        assert np.isnan(updates_for(rows[..., 1:], rows[..., 0])[1][0]).all()


@pytest.mark.parametrize("columns", [200, 300])
def test_repeated_rows_and_columns_do_not_stall_it(columns):
    jacobians = np.ones((1, 256, columns), np.float32)
    for size in RNG.uniform(1, 10, 8):
        _, updates = updates_for(size * jacobians, np.full((1, 256), 1e-6, np.float32))
        np.testing.assert_allclose(size * updates.sum(), -0.45e-6, rtol=0.01)


def test_the_rows_give_the_loss_and_its_gradient():
    params = {"w": np.array([1 + 2j, -1j], np.complex64), "b": 0.5, "count": np.arange(3)}
    terms = (lambda p, x: p["w"] * x[:2] + p["b"] ** 2, lambda p, x: jnp.abs(p["w"]) @ x["a"])
    batches = RNG.normal(size=(5, 3)), {"a": RNG.normal(size=(7, 2))}

    def loss(p):
        found = (jax.vmap(f, (None, 0))(p, b) for f, b in zip(terms, batches, strict=True))
        return sum(jnp.mean(jnp.abs(r) ** 2) for r in found)

    residuals, jacobian = jax.jit(lambda p: symoptax.residual_jacobian(terms, p, batches))(params)
    value, grads = jax.jit(jax.value_and_grad(loss, allow_int=True))(params)
    assert jacobian.pop("count") is None
    assert_close(residuals @ residuals, value)
    for name, rows in jacobian.items():
        assert_close(2 * jnp.tensordot(residuals, rows, 1), grads[name].conj())


def test_complex_half_precision_and_frozen_leaves():
    params = {"z": jnp.zeros(2, jnp.complex64), "half": jnp.zeros((), jnp.bfloat16)}
    params |= {"count": jnp.arange(2), "frozen": jnp.ones(())}
    optimizer = symoptax.spring(1, damping=0, momentum_dtype="bfloat16")

    @jax.jit
    def first_update(params):
        def residual(p, _):
            return 1j * p["z"] - jnp.array([1, 2j]), p["half"] + p["frozen"] + 0j

        residuals, jacobian = symoptax.residual_jacobian(residual, params, None)
        state = optimizer.init(params)
        return optimizer.update(jacobian | {"frozen": None}, state, params, residuals=residuals)

    updates, state = first_update(params)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, optimizer.init(params))
    assert optax.tree.get(state, "momentum")["half"].dtype == jnp.bfloat16
    wanted = {"z": np.array([-1j, 2]), "half": -1, "count": np.zeros(2), "frozen": 0}
    for name, update in updates.items():
        np.testing.assert_allclose(update.astype(complex), wanted[name], atol=2**-8)  # Bfloat16.


def test_linen_nnx_and_equinox_take_the_same_step():
    batch = RNG.normal(size=(6, 2)), RNG.normal(size=6)
    optimizer, kernel = symoptax.spring(), jnp.array([[0.5], [-1.0]])
    wanted = run(optimizer, linear, kernel[:, 0], batch, 1)[0]
    called = lambda model, example: model(example[0]) - example[1]  # noqa: E731

    def linen(variables, example):
        return called(functools.partial(nn.Dense(1, use_bias=False).apply, variables), example)

    found = run(optimizer, linen, {"params": {"kernel": kernel}}, batch, 1)[0]
    assert_close(found["params"]["kernel"][:, 0], wanted)

    model = eqx.nn.MLP(2, 1, 0, 0, use_final_bias=False, key=jax.random.key(0))
    model = eqx.tree_at(lambda m: m.layers[0].weight, model, kernel.T)
    found, _ = eqx.filter_jit(step)(optimizer, called, model, optimizer.init(model), batch)
    assert_close(found.layers[0].weight[0], wanted)

    @nnx.jit
    def nnx_step(model, optimizer):
        graph, params = nnx.split(model)
        residual = lambda params, example: called(nnx.merge(graph, params), example)  # noqa: E731
        residuals, jacobian = symoptax.residual_jacobian(residual, params, batch)
        optimizer.update(model, jacobian, residuals=residuals)

    model = nnx.Linear(2, 1, use_bias=False, kernel_init=lambda *_: kernel, rngs=nnx.Rngs(0))
    nnx_step(model, nnx.Optimizer(model, optimizer, wrt=nnx.Param))
    assert_close(model.kernel[...][:, 0], wanted)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_rows_split_over_a_mesh(kind):
    residual = lambda params, x: jnp.stack([network(params, x) - x**2, x])  # noqa: E731
    train = jax.jit(
        lambda params, x: run(symoptax.spring(), (residual,) * 2, params, (x, -x), 2)[0]
    )
    wanted, mesh = train(network_start(), TIMES), jax.make_mesh((4,), ("rows",), (kind,))
    with jax.set_mesh(mesh):
        found = train(network_start(), jax.device_put(TIMES, NamedSharding(mesh, P("rows"))))
    assert_close(found, wanted, atol=1e-4)


def test_inside_optax_wrappers_with_its_state_donated():
    optimizer = optax.inject_hyperparams(symoptax.spring)(damping=0.5)
    optimizer = optax.chain(optimizer, optax.zero_nans())
    advance = jax.jit(functools.partial(step, optimizer, decay), donate_argnums=(0, 1))
    params, state = jax.device_put(START), optimizer.init(START)
    for _ in range(5):
        params, state = advance(params, state, TIMES)
    assert_close(params, five_steps()[0])


def test_grad_through_steps_matches_finite_differences():
    @jax.jit
    @jax.value_and_grad
    def final(rate):
        return run(symoptax.spring(rate, momentum=0.5), decay, START, TIMES, 3)[0]["height"]

    slope = (final(0.21)[0] - final(0.19)[0]) / 0.02
    np.testing.assert_allclose(final(0.2)[1], slope, rtol=0.01)


def test_a_saved_state_loads():
    saved = (Path(__file__).parents[1] / "fixtures/states-v2/spring.msgpack").read_bytes()
    optimizer = symoptax.spring()
    upgraded = symoptax.upgrade_state(serialization.msgpack_restore(saved), optimizer, START)
    assert_close(upgraded, five_steps()[1])
    assert_close(serialization.from_bytes(optimizer.init(START), saved), five_steps()[1])


def test_mistakes_get_the_right_call():
    optimizer, params = symoptax.spring(), {"w": jnp.ones(3)}
    update = functools.partial(optimizer.update, params, optimizer.init(params), params)
    with pytest.raises(TypeError, match=r"(?s)not a gradient.*residual_jacobian"):
        update()
    with pytest.raises(ValueError, match=r"(?s)\['w'\].*\(3,\), not \(3, 3\).*residual_jacobian"):
        update(residuals=jnp.ones(3))
    with pytest.raises(ValueError, match="must be a real vector"):
        update(residuals=1.0)
    with pytest.raises(ValueError, match="a batch for each"):
        symoptax.residual_jacobian((decay, decay), START, TIMES)
    with pytest.raises(ValueError, match="`learning_rate` must be"):
        symoptax.spring(-1)
    with pytest.raises(ValueError, match="schedule of its own"):
        symoptax.spring(optax.constant_schedule(0.1), total_steps=10)

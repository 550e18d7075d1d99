"""Every optimizer in linen, NNX and Equinox."""

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training import train_state

import symoptax
import symoptax.flax
from tests.helpers import assert_close, build, every_optimizer, example_params, run

X = np.random.default_rng(0).normal(size=(16, 8)).astype(np.float32)
Y = np.tanh(X[:, :4] + X[:, 4:])


def error(prediction):
    return jnp.mean((prediction - Y) ** 2)


def plain(optimizer):
    params = example_params()
    value_fn = lambda p: error(X @ p["kernel"] + p["bias"])  # noqa: E731
    return run(optimizer, params, 3, value_fn, optimizer.init(params))[0]


def nnx_linear():
    model = nnx.Linear(8, 4, rngs=nnx.Rngs(0))
    nnx.update(model, example_params())
    return model


@every_optimizer
def test_linen(name):
    kind = symoptax.flax.TrainState if "svrg" in name else train_state.TrainState
    state = kind.create(apply_fn=nn.Dense(4).apply, params=example_params(), tx=build(name))

    @jax.jit
    def advance(state):
        def value_fn(params):
            return error(state.apply_fn({"params": params}, X))

        extra = {"value_fn": value_fn} if "svrg" in name else {}
        return state.apply_gradients(grads=jax.grad(value_fn)(state.params), **extra)

    assert_close(advance(advance(advance(state))).params, plain(build(name)))


@every_optimizer
def test_nnx(name):
    model = nnx_linear()
    optimizer = nnx.Optimizer(model, build(name), wrt=nnx.Param)

    @nnx.jit
    def advance(optimizer, model):
        if "svrg" in name:
            symoptax.flax.svrg_step(optimizer, model, lambda model, x: error(model(x)), X)
        else:
            optimizer.update(model, nnx.grad(lambda model: error(model(X)))(model))

    for _ in range(3):
        advance(optimizer, model)
    assert_close(nnx.to_pure_dict(nnx.state(model)), plain(build(name)))


def test_nnx_with_a_mask_by_path():
    def mask(params):
        return jax.tree.map_with_path(lambda p, _: "kernel" in jax.tree_util.keystr(p), params)

    model, tx = nnx_linear(), symoptax.psgd(0.1, weight_decay=0.5, mask=mask)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    for _ in range(3):
        optimizer.update(model, nnx.grad(lambda model: error(model(X)))(model))
    assert_close(nnx.to_pure_dict(nnx.state(model)), plain(tx))


@every_optimizer
def test_equinox_with_none_leaves(name):
    model, optimizer = eqx.nn.MLP(8, 4, 8, 1, key=jax.random.key(0)), build(name)

    def value_fn(model):
        return error(jax.vmap(model)(X))

    @eqx.filter_jit
    def advance(model, state):
        grads = eqx.filter_grad(value_fn)(model)
        updates, state = optimizer.update(grads, state, model, value_fn=value_fn)
        return eqx.apply_updates(model, updates), state

    trained, state = model, optimizer.init(eqx.filter(model, eqx.is_array))
    if "svrg" in name:
        state = symoptax.refresh(state, model, eqx.filter_grad(value_fn)(model))
    for _ in range(30):
        trained, state = advance(trained, state)
    assert value_fn(trained) < 0.8 * value_fn(model)


class NoisyNet(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first, self.last = nnx.Linear(8, 8, rngs=rngs), nnx.Linear(8, 4, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.last(self.dropout(self.norm(self.first(x))))


def noisy_loss(model, x):
    return error(model(x))


@pytest.mark.parametrize("transform", [lambda f, **_: f, nnx.jit], ids=["eager", "jit"])
def test_nnx_gives_both_gradients_one_mask_and_advances_once(transform):
    model, twin = NoisyNet(), NoisyNet()
    optimizer = nnx.Optimizer(model, symoptax.svrg_cm(1.0), wrt=nnx.Param)
    full = symoptax.flax.full_gradient(noisy_loss, model, [X, X])
    symoptax.flax.refresh(optimizer, model, optax.tree.zeros_like(full))
    value = transform(symoptax.flax.svrg_step, static_argnums=2)(optimizer, model, noisy_loss, X)

    twin_value, twin_grads = nnx.value_and_grad(noisy_loss)(twin, X)
    assert_close((value, jax.tree.leaves(full)), (twin_value, jax.tree.leaves(twin_grads)))
    not_keys = nnx.Not(nnx.RngKey)
    assert_close(*(nnx.to_pure_dict(nnx.state(net, not_keys)) for net in (model, twin)))


def test_train_state_replaces_fields_and_refreshes():
    class WithStats(symoptax.flax.TrainState):
        batch_stats: float

    state = WithStats.create(
        apply_fn=None, params={"x": 1.0}, tx=symoptax.svrg_cm(0.1), batch_stats=0.0
    ).refresh({"x": 2.0})
    after = state.apply_gradients(
        grads={"x": 10.0}, value_fn=lambda p: 10 * p["x"], batch_stats=3.0
    )
    assert (after.batch_stats, after.step, after.tx) == (3.0, 1, state.tx)
    chex.assert_trees_all_close(after.params, {"x": 0.8})

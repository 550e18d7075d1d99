"""With no tuning KSGD trains a model however it is stored, and its schedules do what they say."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from symoptax import ksgd
from tests.helpers import assert_close, example_params, loss, path, run

RNG = np.random.default_rng(0)
X = RNG.normal(size=(256, 16)).astype(np.float32)
Y = np.sin(X @ RNG.normal(size=(16, 16)) / 4) + 0.1 * RNG.normal(size=X.shape)
WEIGHTS = RNG.normal(size=(3, 16, 16)).astype(np.float32) / 4


def train(optimizer, params, value_fn, steps):
    return jax.jit(lambda p: value_fn(run(optimizer, p, steps, value_fn)[0]))(params)


# How to store three matrices, and how to read them again.
FORMS = {
    "apart": (lambda w: {f"Dense_{n}": {"kernel": w[n]} for n in range(3)}, jax.tree.leaves),
    "dotted and transposed": (
        lambda w: {"embed.weight": w[0].T, "norm.scale": w[1].T, "query.weight": w[2].T},
        lambda params: [w.T for w in jax.tree.leaves(params)],
    ),
    "stacked on axis 1": (lambda w: w.swapaxes(0, 1), lambda w: w.swapaxes(0, 1)),
    "fused": (np.hstack, lambda w: jnp.hsplit(w, 3)),
    "fused with heads": (
        lambda w: w.swapaxes(0, 1).reshape(16, 3, 2, 8),
        lambda w: w.reshape(16, 3, 16).swapaxes(0, 1),
    ),
}


@functools.cache
def final_loss(form):
    store, read = FORMS[form]

    def value_fn(params):
        gate, value, out = read(params)
        return jnp.mean(((jax.nn.sigmoid(X @ gate) * jnp.tanh(X @ value)) @ out - Y) ** 2)

    return train(ksgd(total_steps=300), store(WEIGHTS), value_fn, 300)


@pytest.mark.parametrize("form", list(FORMS)[1:])
def test_the_final_loss_does_not_depend_on_how_weights_are_stored(form):
    assert_allclose(final_loss(form), final_loss("apart"), rtol=0.2)
    assert final_loss(form) < 0.1 * Y.var()


def test_tables_under_any_name_and_of_width_one_train_with_no_horizon():
    users, items = RNG.integers(3000, size=20_000), RNG.integers(20, size=20_000)
    ratings = RNG.normal(size=3000)[users] * (1 + RNG.normal(size=20)[items])
    params = {"U": RNG.normal(size=(3000, 16)) / 4, "V": RNG.normal(size=(20, 16)) / 4}
    params |= {"embedding": RNG.normal(size=(3000, 1)), "empty": np.zeros((0, 16))}

    def value_fn(p):
        return jnp.mean(
            (jnp.sum(p["U"][users] * p["V"][items], 1) + p["embedding"][users, 0] - ratings) ** 2
        )

    assert optax.tree.size(jax.eval_shape(ksgd().init, params)) < 3 * optax.tree.size(params)
    assert train(ksgd(), params, value_fn, 150) < 0.01 * ratings.var()


def test_a_raw_vector_travels_far():
    assert train(ksgd(total_steps=500), jnp.zeros(5), lambda x: jnp.sum((x - 100) ** 2), 500) < 1e-3


def rates(optimizer, steps, state=None):
    def body(state, _):
        _, state = optimizer.update(jnp.ones(()), state)
        return state, optax.tree.get(state, "rate")

    return jax.lax.scan(body, optimizer.init(0.0) if state is None else state, length=steps)


def test_total_steps_brings_a_warm_up_and_a_decay():
    t = np.arange(1, 111)
    expected = 2 * np.clip(np.minimum(t / 5, (101 - t) / 95), 0, 1)
    assert_allclose(rates(ksgd(2.0, total_steps=100), 110)[1], expected, atol=1e-6)
    injected = optax.inject_hyperparams(ksgd)(total_steps=100)
    assert_close(
        *(run(tx, example_params(), 5, loss)[0] for tx in (injected, ksgd(total_steps=100)))
    )


def test_the_default_rates():
    t = np.arange(1, 3011)
    assert_allclose(rates(ksgd(), 3010)[1], 0.08 / np.sqrt(1 + t / 10), rtol=1e-5)
    left = np.clip((3001 - t) / 3000, 0, 1)
    landing = left * (1.15 * left / (left + 0.15)) ** 2
    expected = 0.08 * landing / (1 + t / 50) ** 0.25
    assert_allclose(rates(ksgd(total_steps=3000), 3010)[1], expected, rtol=1e-5)


@pytest.mark.parametrize("rate", [None, 0.05])
def test_a_cool_down_can_be_added_to_a_running_state(rate):
    state, _ = rates(ksgd(rate), 500)
    cooled = rates(ksgd(rate, total_steps=600, cooldown_steps=100), 101, state)[1]
    assert_allclose(cooled, rates(ksgd(rate), 101, state)[1] * np.linspace(1, 0, 101), rtol=1e-5)
    falling = rates(ksgd(rate, total_steps=600), 101, state)[1]
    assert falling[0] > falling[50] > falling[100] == 0


def test_a_warm_restart_does_not_inherit_the_boost_of_a_low_rate():
    optimizer = ksgd(lambda count: jnp.where(count < 200, 1e-6, 0.1))
    steps = -np.diff(path(optimizer, jnp.zeros(()), 201, lambda x: x))
    assert steps[-2] > 200 * 1e-6
    assert_allclose(steps[-1], 0.1, rtol=1e-3)


def test_clear_errors():
    with pytest.raises(ValueError, match=r"`total_steps` must be in \[1, inf\)"):
        ksgd(total_steps=0)
    with pytest.raises(ValueError, match="Choose one"):
        ksgd(optax.constant_schedule(0.1), total_steps=10)
    with pytest.raises(ValueError, match="needs `total_steps`"):
        ksgd(cooldown_steps=10)

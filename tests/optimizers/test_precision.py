"""Half precision, loss scaling, and a long run with faults."""

import chex
import jax
import jax.numpy as jnp
import optax
import pytest
from flax.training.dynamic_scale import DynamicScale

import symoptax
from tests.helpers import (
    OPTIMIZERS,
    every_optimizer,
    example_params,
    gradient,
    long_loop,
    loss,
    run,
    settling,
    start,
)


@every_optimizer
def test_half_precision_parameters_train(name):
    params = {"a": example_params(jnp.bfloat16), "b": example_params(jnp.float16)}
    trained, _ = run(settling(name, 300), params, 300)
    chex.assert_trees_all_equal_dtypes(trained, params)
    assert loss(trained) < 0.01 * loss(params)


def scale_gradient(tree, scale):
    """`optax.scale_gradient`, for a traced scale."""
    fixed = jax.lax.stop_gradient(tree)
    return optax.tree.add_scale(fixed, scale, optax.tree.sub(tree, fixed))


@every_optimizer
def test_dynamic_scale_with_float32_master_weights(name):
    optimizer, params = optax.apply_if_finite(settling(name, 400), 100), example_params()

    def half_loss(params):
        return loss(optax.tree.cast(params, jnp.float16))

    def body(carry, _):
        params, state, scaler = carry

        def value_fn(params):  # The same scaling, for the gradient that SVRG takes.
            inner = scale_gradient(params, 1 / carry[2].scale)
            return scale_gradient(half_loss(inner), carry[2].scale)

        scaler, finite, _, grads = scaler.value_and_grad(half_loss)(params)
        updates, state = optimizer.update(grads, state, params, value_fn=value_fn)
        return (optax.apply_updates(params, updates), state, scaler), finite

    first = params, start(optimizer, params), DynamicScale(scale=2.0**20)
    (trained, _, _), finite = jax.lax.scan(body, first, length=400)
    assert not finite[0]
    assert finite[-1]
    assert loss(trained) < 0.01 * loss(params)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_million_steps_with_nan_inf_and_spikes(name):
    steps, (factory, rate) = 10**6, OPTIMIZERS[name]
    schedule = optax.linear_schedule(rate, rate / 100, steps)
    # The integrators and SVRG-CM have no clip of their own.
    clip = optax.identity() if name in ("psgd", "ksgd") else symoptax.clip_by_norm(10)
    optimizer = optax.apply_if_finite(optax.chain(clip, factory(schedule)), 5)
    params = jax.tree.map(lambda leaf: leaf[:2], example_params())

    def body(index, carry):
        params, state = carry
        faults = [index % period == 500 for period in (1009, 2003, 5003)]
        factor = jnp.select(faults, [jnp.nan, jnp.inf, 1e6], 1.0)
        grads = jax.tree.map(lambda g: factor * (g + 0.01 * jnp.sin(index)), gradient(loss, params))
        updates, state = optimizer.update(grads, state, params, value_fn=loss)
        return optax.apply_updates(params, updates), state

    trained, state = long_loop(steps, body, (params, start(optimizer, params)))
    chex.assert_tree_all_finite((trained, state))
    assert state.total_notfinite > 1400
    assert loss(trained) < 0.01 * loss(params)

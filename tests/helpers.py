"""The table of optimizers that the shared tests run over, and small loops to run them in."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import symoptax


def svrg_psgd(learning_rate, momentum_dtype=None):
    return symoptax.svrg(symoptax.psgd(learning_rate, momentum_dtype=momentum_dtype))


# Each factory, with a rate that suits `loss` below.
OPTIMIZERS = {
    "psgd": (symoptax.psgd, 0.25),
    "ksgd": (symoptax.ksgd, 0.25),
    "esgd": (symoptax.esgd, 0.25),
    "sg_symp": (symoptax.sg_symp, 0.25),
    "sg_symp_adapt": (symoptax.sg_symp_adapt, 1.0),
    "sg_symp_adv": (symoptax.sg_symp_adv, 1.0),
    "sg_symp_warm": (symoptax.sg_symp_warm, 0.25),
    "rgd": (symoptax.rgd, 0.0625),
    "svrg_cm": (symoptax.svrg_cm, 0.0625),
    "svrg": (svrg_psgd, 0.25),
}

WRAPPERS = {
    "chain": lambda tx: optax.chain(optax.identity(), tx),
    "apply_if_finite": lambda tx: optax.apply_if_finite(tx, 3),
    "masked": lambda tx: optax.masked(tx, lambda p: jax.tree.map(lambda _: True, p)),
    "MultiSteps": lambda tx: optax.MultiSteps(tx, 2),
}

every_optimizer = pytest.mark.parametrize("name", OPTIMIZERS)
assert_close = functools.partial(chex.assert_trees_all_close, rtol=1e-4, atol=1e-5)


def build(name, **options):
    factory, rate = OPTIMIZERS[name]
    return factory(rate, **options)


def settling(name, steps):
    """At a constant rate some optimizers circle the minimum, at a distance set by rounding."""
    factory, rate = OPTIMIZERS[name]
    return factory(optax.linear_schedule(rate, rate / 10, steps))


def example_params(dtype=jnp.float32):
    rng = np.random.default_rng(0)
    return {
        "bias": jnp.asarray(rng.normal(size=4), dtype),
        "kernel": jnp.asarray(rng.normal(size=(8, 4)), dtype),
    }


def loss(params):
    """Smooth, not quadratic, least at 1, and defined on any tree."""
    total = jnp.float32(0)
    for leaf in jax.tree.leaves(params):
        if jnp.issubdtype(jnp.result_type(leaf), jnp.inexact):
            error = jnp.asarray(leaf) - 1
            square = jnp.real(error * jnp.conj(error)).astype(jnp.float32)
            total += jnp.sum(jnp.sqrt(1 + square) - 1)
    return total


def gradient(value_fn, params):
    return optax.tree.conj(jax.grad(value_fn)(params))


def start(optimizer, params):
    """The first state. SVRG's gets a snapshot with a correction that is not zero."""
    state = optimizer.init(params)
    if optax.tree.get(state, "SvrgState") is None and not isinstance(state, symoptax.SvrgState):
        return state
    return symoptax.refresh(state, params, gradient(lambda p: 1.0625 * loss(p), params))


def step(optimizer, params, state, value_fn=loss):
    updates, state = optimizer.update(gradient(value_fn, params), state, params, value_fn=value_fn)
    return optax.apply_updates(params, updates), state


def run(optimizer, params, steps, value_fn=loss, state=None):
    """The parameters and state after a scan, whose carry must keep its types."""
    state = start(optimizer, params) if state is None else state
    return jax.lax.scan(
        lambda carry, _: (step(optimizer, *carry, value_fn), None), (params, state), length=steps
    )[0]


def long_loop(steps, body, carry):
    """`fori_loop`, with the optimisation that conftest.py turns off."""
    loop = functools.partial(jax.lax.fori_loop, 0, steps, body)
    return jax.jit(loop, compiler_options={"xla_backend_optimization_level": 2})(carry)


@functools.cache
def reference(name):
    """Four plain steps from the example parameters."""
    return run(build(name), example_params(), 4)[0]


def path(optimizer, params, steps, value_fn, state=None):
    """The parameters after each step."""

    def body(carry, _):
        carry = step(optimizer, *carry, value_fn)
        return carry, carry[0]

    state = optimizer.init(params) if state is None else state
    return jax.lax.scan(body, (params, state), length=steps)[1]


def first_update(optimizer, grads, params=None):
    params = optax.tree.zeros_like(grads) if params is None else params
    return optimizer.update(grads, optimizer.init(params), params)[0]


@functools.partial(jax.jit, static_argnums=0)
def feed(optimizer, history):
    """The updates for a history of gradients, and the last state."""
    state = optimizer.init(jax.tree.map(lambda leaf: leaf[0], history))
    return jax.lax.scan(lambda state, g: optimizer.update(g, state)[::-1], state, history)[::-1]

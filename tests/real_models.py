"""The runs behind the saved states of real models. A change here outdates those fixtures.

Format 1 was saved after 120 steps, and format 2 after 20.
"""

import functools

import flax.linen as nn
import jax
import numpy as np
import optax

import symoptax


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(11, 16)(tokens) + nn.Embed(6, 16).embedding
        for _ in range(2):
            x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x))
            hidden = nn.gelu(nn.Dense(100)(nn.LayerNorm()(x)))
            x += nn.Dense(16)(hidden)
        return nn.Dense(11)(nn.LayerNorm()(x)).mean(1)


class ConvNet(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = jax.nn.one_hot(tokens, 11)[..., None]
        x = nn.relu(nn.Conv(6, (3, 3), 2)(x))
        x = nn.relu(nn.GroupNorm(2)(nn.Conv(8, (3, 3), use_bias=False)(x)))
        return nn.Dense(11)(x.reshape(len(x), -1))


MODELS = {"transformer": Transformer(), "convnet": ConvNet()}
TOKENS = np.random.default_rng(0).integers(11, size=(64, 16, 6))


def optimizer(name):
    if name == "transformer":
        inner = optax.chain(optax.clip(10), symoptax.ksgd(total_steps=600, weight_decay=0.01))
        return optax.MultiSteps(optax.apply_if_finite(inner, 3), 2)
    return optax.inject_hyperparams(symoptax.ksgd)(0.02)


def init(name):
    return jax.jit(MODELS[name].init)(jax.random.key(0), TOKENS[0])["params"]


def loss(name, params, tokens):
    logits = MODELS[name].apply({"params": params}, tokens)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 2]).mean()


@functools.partial(jax.jit, static_argnums=0)
def _step(name, params, state, tokens):
    updates, state = optimizer(name).update(jax.grad(loss, 1)(name, params, tokens), state, params)
    return (
        optax.apply_updates(params, updates),
        state,
        loss(name, params, TOKENS[-8:].reshape(-1, 6)),
    )


def train(name, params, state, steps):
    """The parameters and state after some steps, and the loss on fixed rows before each."""
    losses = np.zeros(steps)
    for index in range(steps):
        params, state, losses[index] = _step(name, params, state, TOKENS[index % len(TOKENS)])
    return (params, state), losses

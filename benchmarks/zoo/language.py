"""Models of Tiny Shakespeare."""

import functools
from collections.abc import Callable

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks import data, models, tasks
from benchmarks.tasks import Batch
from benchmarks.training import Task
from benchmarks.zoo.modules import from_equinox

CHARACTERS = 65


def characters(init: Callable, apply: Callable, context: int, batch_size: int, steps: int) -> Task:
    """Predicts each next character, and is scored on the last tenth of the text."""
    text = data.shakespeare()
    cut = len(text) * 9 // 10
    windows = np.lib.stride_tricks.sliding_window_view(text[cut:], context + 1)[::400]

    def sample(text: jax.Array, key: jax.Array) -> Batch:
        starts = jax.random.randint(key, (batch_size, 1), 0, len(text) - context)
        window = text[starts + jnp.arange(context + 1)]
        return window[:, :-1], window[:, 1:]

    loss = functools.partial(tasks.cross_entropy, apply)
    examples = jax.device_put((text[:cut], (windows[:, :-1], windows[:, 1:])))
    return Task(*examples, init, loss, loss, steps, sample)


def transformer() -> Task:
    """Two layers of Flax's own attention."""
    model = models.Transformer(CHARACTERS, 48, layers=2, heads=4)
    return characters(*tasks.linen(model, np.zeros((1, 16), int)), 16, 12, 800)


def fused_gpt() -> Task:
    """GPT-2's recipe in plain JAX: weights of 0.02, fused projections, a tied head, one scan."""
    layers, width, heads, context = 2, 48, 4, 16

    def init(key: jax.Array) -> optax.Params:
        keys = iter(jax.random.split(key, 6))

        def normal(*shape: int, scale: float = 0.02) -> jax.Array:
            return scale * jax.random.normal(next(keys), shape)

        residual = 0.02 / (2 * layers) ** 0.5
        blocks = {
            "qkv": normal(layers, width, 3 * width),
            "proj": normal(layers, width, width, scale=residual),
            "up": normal(layers, width, 4 * width),
            "down": normal(layers, 4 * width, width, scale=residual),
            "attention_scale": jnp.ones((layers, width)),
            "mlp_scale": jnp.ones((layers, width)),
        }
        tables = {"wte": normal(CHARACTERS, width), "wpe": normal(context, width)}
        return tables | {"blocks": blocks, "final_scale": jnp.ones(width)}

    def block(x: jax.Array, p: optax.Params) -> tuple[jax.Array, None]:
        qkv = (p["attention_scale"] * jax.nn.standardize(x) @ p["qkv"]).reshape(
            *x.shape[:2], 3, heads, -1
        )
        mixed = jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=2), is_causal=True)
        x += mixed.reshape(x.shape) @ p["proj"]
        return x + jax.nn.gelu(p["mlp_scale"] * jax.nn.standardize(x) @ p["up"]) @ p["down"], None

    def apply(p: optax.Params, tokens: jax.Array) -> jax.Array:
        x, _ = jax.lax.scan(block, p["wte"][tokens] + p["wpe"], p["blocks"], unroll=True)
        return p["final_scale"] * jax.nn.standardize(x) @ p["wte"].T

    return characters(init, apply, context, 12, 800)


class _Recurrent(eqx.Module):
    embed: eqx.nn.Embedding
    cell: eqx.nn.LSTMCell
    head: eqx.nn.Linear

    def __init__(self, key: jax.Array) -> None:
        keys = jax.random.split(key, 3)
        self.embed = eqx.nn.Embedding(CHARACTERS, 24, key=keys[0])
        self.cell = eqx.nn.LSTMCell(24, 64, key=keys[1])
        self.head = eqx.nn.Linear(64, CHARACTERS, key=keys[2])

    def __call__(self, tokens: jax.Array) -> jax.Array:
        def read(state: Batch, x: jax.Array) -> tuple[Batch, jax.Array]:
            state = self.cell(x, state)
            return state, state[0]

        _, hidden = jax.lax.scan(read, (jnp.zeros(64),) * 2, jax.vmap(self.embed)(tokens))
        return jax.vmap(self.head)(hidden)


def lstm() -> Task:
    """An LSTM in Equinox."""
    return characters(*from_equinox(_Recurrent), 16, 16, 800)


class _Experts(nn.Module):
    """Each token takes the best two of four gated experts."""

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        experts, width, stacked = 4, 32, nn.initializers.lecun_normal(batch_axis=0)
        x = nn.Embed(CHARACTERS, width)(tokens) + nn.Embed(tokens.shape[1], width).embedding
        attention = nn.MultiHeadDotProductAttention(2, use_bias=False)
        x += attention(nn.RMSNorm()(x), mask=nn.make_causal_mask(tokens))
        normed = nn.RMSNorm()(x)
        votes = nn.Dense(experts, use_bias=False, name="router")(normed)
        shares = nn.softmax(votes, where=(votes[..., None] < votes[..., None, :]).sum(-1) < 2)
        up = self.param("wi", stacked, (experts, width, 4 * width))
        gate, value = jnp.split(jnp.einsum("btd,edf->btef", normed, up), 2, -1)
        down = self.param("wo", stacked, (experts, 2 * width, width))
        x += jnp.einsum("btef,efd->btd", shares[..., None] * nn.silu(gate) * value, down)
        return nn.Dense(CHARACTERS, use_bias=False, name="head")(nn.RMSNorm()(x))


def mixture_of_experts() -> Task:
    """One transformer layer, with its experts in arrays of three axes."""
    return characters(*tasks.linen(_Experts(), np.zeros((1, 16), int)), 16, 16, 800)


class _LinearRecurrence(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(CHARACTERS, 32)(tokens)
        log_rates = self.param("log_rates", lambda _: jnp.linspace(-2.5, 1, 64))
        lags = jnp.arange(tokens.shape[1])[:, None] - jnp.arange(tokens.shape[1])
        memory = (lags >= 0) * jnp.exp(-jnp.exp(log_rates)[:, None, None] * jnp.abs(lags))
        drive, gate = jnp.split(nn.Dense(128, use_bias=False)(nn.RMSNorm()(x)), 2, -1)
        states = jnp.einsum("cts,bsc->btc", memory, drive)
        x += nn.Dense(32, use_bias=False)(nn.RMSNorm()(states) * nn.silu(gate))
        return nn.Dense(CHARACTERS, name="head")(nn.RMSNorm()(x))


def linear_recurrence() -> Task:
    """A gated state-space layer, whose rates of decay are a raw vector."""
    return characters(*tasks.linen(_LinearRecurrence(), np.zeros((1, 16), int)), 16, 16, 800)


def bag_of_words() -> Task:
    """Logistic regression on word counts: is a line in the second half of the text?"""
    words, labels = data.shakespeare_words()
    layer, vocabulary = nn.Dense(1), int(words.max()) + 1

    def loss(params: optax.Params, batch: Batch) -> jax.Array:
        logits = jnp.sum(params["kernel"][batch[0], 0], 1, where=batch[0] >= 0) + params["bias"]
        return optax.sigmoid_binary_cross_entropy(logits, batch[1]).mean()

    init, _ = tasks.linen(layer, np.zeros(vocabulary))
    return tasks.minibatched(init, loss, (words, labels), 4000, 64, 600)

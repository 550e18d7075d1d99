"""Models of signals and of strings of symbols."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.integrate import solve_ivp

from benchmarks import data, models, tasks
from benchmarks.training import Task


class _Reader(nn.Module):
    @nn.compact
    def __call__(self, signal: jax.Array) -> jax.Array:
        states = nn.RNN(nn.GRUCell(40))(signal.reshape(len(signal), 10, 4))
        return nn.Dense(10, name="head")(states[:, -1])


def gru() -> Task:
    """Flax's GRU, whose recurrent weights start orthogonal, reads MNIST-1D."""
    return tasks.classifier(_Reader(), data.mnist1d(300_000), 5000, 32, 1000)


class _Sorter(nn.Module):
    @nn.compact
    def __call__(self, numbers: jax.Array) -> jax.Array:
        small = nn.initializers.truncated_normal(0.02)
        dense = functools.partial(nn.Dense, kernel_init=small)
        words, places = (nn.Embed(n, 32, embedding_init=small) for n in (24, numbers.shape[1]))
        x = nn.LayerNorm()(words(numbers) + places.embedding)
        for _ in range(2):
            x = nn.LayerNorm()(x + nn.MultiHeadDotProductAttention(2, kernel_init=small)(x))
            x = nn.LayerNorm()(x + dense(32)(nn.gelu(dense(64)(x))))
        return dense(24, name="head")(x)


def post_norm_encoder() -> Task:
    """BERT's recipe, with weights of 0.02 and norms after the sums, sorts twelve numbers."""
    numbers = np.random.default_rng(0).integers(24, size=(50_000, 12))
    return tasks.classifier(_Sorter(), (numbers, np.sort(numbers)), 1000, 12, 600)


class _DilatedNet(nn.Module):
    @nn.compact
    def __call__(self, signal: jax.Array) -> jax.Array:
        x, skipped = nn.Dense(16)(signal[..., None]), 0
        for lag in (1, 2, 4, 8):
            taps = jnp.stack([x, jnp.pad(x, ((0, 0), (lag, 0), (0, 0)))[:, :-lag]], 2)
            value, gate = jnp.split(nn.DenseGeneral(32, (2, 3))(taps), 2, -1)
            gated = jnp.tanh(value) * nn.sigmoid(gate)
            x, skipped = x + nn.Dense(16)(gated), skipped + gated
        return models.MLP((16, 1))(skipped)[:, 16:, 0]


def forecaster() -> Task:
    """WaveNet's gated dilated layers predict a noisy coordinate of Lorenz's system, unscaled."""

    def lorenz(_: float, state: np.ndarray) -> np.ndarray:
        x, y, z = state.reshape(3, -1)
        return np.r_[10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z]

    rng, times = np.random.default_rng(0), 3 + 0.08 * np.arange(34)
    paths = solve_ivp(lorenz, (0, times[-1]), rng.normal(0, 8, 3 * 20_000), t_eval=times, rtol=1e-6)
    signals = paths.y[:20_000]
    seen = signals[:, :-2] + 0.2 * rng.normal(size=(len(signals), 32))
    init, apply = tasks.linen(_DilatedNet(), seen[:1])
    loss = functools.partial(tasks.squared_error, apply)
    return tasks.minibatched(init, loss, (seen, signals[:, 18:]), 1000, 8, 1000)


def skip_gram() -> Task:
    """Word2vec's two tables, one of them zero, tell neighbours in Shakespeare from chance pairs."""
    lines, vocabulary, rng = data.shakespeare_words()[0], 1000, np.random.default_rng(0)
    counts = np.bincount(lines[lines >= 0])
    ranks = np.argsort(np.argsort(-counts, stable=True)).clip(max=vocabulary - 1)
    pairs = np.stack([lines[:, :-1], lines[:, 1:]], -1).reshape(-1, 2)
    words, neighbours = ranks[pairs[pairs[:, 1] >= 0]].T
    candidates = np.c_[neighbours, rng.choice(neighbours, (len(words), 4))]

    def init(key: jax.Array) -> optax.Params:
        embedding = jax.random.uniform(key, (vocabulary, 16), minval=-1) / 32
        return {"embedding": embedding, "context_embedding": jnp.zeros_like(embedding)}

    def loss(params: optax.Params, batch: tasks.Batch) -> jax.Array:
        vectors = params["embedding"][batch[0]], params["context_embedding"][batch[1]]
        logits = jnp.einsum("bd,bcd->bc", *vectors)
        return optax.sigmoid_binary_cross_entropy(logits, jnp.arange(5) == 0).mean()

    return tasks.minibatched(init, loss, (words, candidates), 15_000, 128, 1000)

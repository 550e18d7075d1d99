"""Models of rows, ratings and graphs."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.sparse.csgraph import shortest_path
from sklearn import datasets

from benchmarks import data, models, tasks
from benchmarks.training import Task


def mlp() -> Task:
    """An MLP on MNIST-1D."""
    return tasks.classifier(models.MLP((64, 64, 64, 10)), data.mnist1d(300_000), 10_000, 64, 5000)


def raw_regression() -> Task:
    """Friedman's first function, with targets near 100."""
    x, y = datasets.make_friedman1(50_000, noise=0.3, random_state=0)
    init, apply = tasks.linen(models.MLP((64, 64, 1)), x[:1])
    loss = functools.partial(tasks.squared_error, apply)
    return tasks.minibatched(init, loss, (x, y[:, None] + 85), 5000, 64, 1500)


def raw_table() -> Task:
    """The log of a diamond's price, from columns that nobody has scaled."""
    x, price = data.diamonds()
    order = np.random.default_rng(0).permutation(len(x))
    init, apply = tasks.linen(models.MLP((64, 64, 1), nn.silu), x[:1])

    def loss(params: optax.Params, batch: tasks.Batch) -> jax.Array:
        return optax.huber_loss(apply(params, batch[0])[:, 0], batch[1]).mean()

    return tasks.minibatched(init, loss, (x[order], np.log(price[order])), 5000, 64, 2000)


class _Recommender(nn.Module):
    users: int
    items: int

    @nn.compact
    def __call__(self, pairs: jax.Array) -> jax.Array:
        user, item = pairs.T
        match = jnp.sum(nn.Embed(self.users, 16)(user) * nn.Embed(self.items, 16)(item), -1)
        biases = nn.Embed(self.users, 1)(user) + nn.Embed(self.items, 1)(item)
        return match + biases[:, 0] + self.param("mean", nn.initializers.zeros, ())


def factorisation() -> Task:
    """Generated ratings of rank 8, in which a few items are popular and most are rare."""
    rng, users, items, size = np.random.default_rng(0), 2000, 400, 300_000
    popularity = 1 / np.arange(10, items + 10)
    user, item = (
        rng.integers(users, size=size),
        rng.choice(items, size, p=popularity / popularity.sum()),
    )
    tastes, traits = (rng.normal(size=(n, 9)) * 0.55 for n in (users, items))
    ratings = np.sum(tastes[user, 1:] * traits[item, 1:], 1) + tastes[user, 0] + traits[item, 0]
    pairs = np.c_[user, item]
    init, apply = tasks.linen(_Recommender(users, items), pairs[:1])
    examples = pairs, 3.5 + ratings + 0.3 * rng.normal(size=size)
    loss = functools.partial(tasks.squared_error, apply)
    return tasks.minibatched(init, loss, examples, 10_000, 512, 1200)


class _DeepFm(nn.Module):
    values: int

    @nn.compact
    def __call__(self, fields: jax.Array) -> jax.Array:
        tiny = nn.initializers.normal(1e-4)
        vectors, linear = (nn.Embed(self.values, n, embedding_init=tiny)(fields) for n in (8, 1))
        pairs = jnp.sum(vectors.sum(1) ** 2 - jnp.sum(vectors**2, 1), 1) / 2
        deep = models.MLP((48, 1))(vectors.reshape(len(fields), -1))
        return linear.sum((1, 2)) + pairs + deep[:, 0]


def click_model() -> Task:
    """Guo et al.'s DeepFM, whose tables start near zero, on clicks from six generated fields."""
    rng, values, size = np.random.default_rng(0), 200, 200_000
    popularity = 1 / np.arange(3, values + 3)
    fields = rng.choice(values, (size, 6), p=popularity / popularity.sum()) + values * np.arange(6)
    traits = rng.normal(size=(6 * values, 3))[fields]
    logits = np.sum(traits[:, :3] * traits[:, 3:], (1, 2)) / 2 + np.tanh(traits[..., 0].sum(1)) - 1
    init, apply = tasks.linen(_DeepFm(6 * values), fields[:1])

    def loss(params: optax.Params, batch: tasks.Batch) -> jax.Array:
        return optax.sigmoid_binary_cross_entropy(apply(params, batch[0]), batch[1]).mean()

    clicks = (rng.logistic(size=size) < logits).astype(np.float32)
    return tasks.minibatched(init, loss, (fields, clicks), 20_000, 128, 1000)


class _MessagePassing(nn.Module):
    @nn.compact
    def __call__(self, adjacency: jax.Array) -> jax.Array:
        x = nn.Dense(32)(jnp.zeros_like(adjacency[..., :1]).at[:, 0].set(1))
        for _ in range(3):
            messages = jnp.concatenate([x, adjacency @ x], -1)
            x = nn.LayerNorm()(x + models.MLP((32, 32))(messages))
        return nn.Dense(1, name="head")(x)[..., 0]


def graph_net() -> Task:
    """Three rounds of messages find each node's distance from the first, in random graphs."""
    edges = np.triu(np.random.default_rng(0).random((8000, 12, 12)) < 0.22, 1)
    graphs = (edges | edges.mT).astype(np.float32)
    distances = np.stack([shortest_path(graph, indices=0) for graph in graphs]).clip(max=5)
    init, apply = tasks.linen(_MessagePassing(), graphs[:1])
    loss = functools.partial(tasks.squared_error, apply)
    return tasks.minibatched(init, loss, (graphs, distances), 1000, 16, 1000)


class _TableResNet(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.Dense(32)(x)
        for _ in range(2):
            x += models.MLP((64, 32))(nn.LayerNorm()(x))
        return nn.Dense(2, name="head")(nn.relu(nn.LayerNorm()(x)))


def census() -> Task:
    """Gorishniy et al.'s residual net for tables, on the noisy labels of UCI Adult."""
    x, labels = data.libsvm("a9a")
    return tasks.classifier(_TableResNet(), (x, (labels > 0).astype(np.int32)), 8000, 64, 600)

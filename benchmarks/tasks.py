"""The workloads. Every score is on held-out data where there is any, and lower is better."""

import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.stats import qmc

from benchmarks import data, models
from benchmarks.training import Task

Batch = tuple[jax.Array, jax.Array]
PAPER_WIDTHS = {2: (64,), 4: (64,) * 3, 6: (128,) * 5}


def _cross_entropy(model: nn.Module, params: optax.Params, batch: Batch) -> jax.Array:
    logits = model.apply({"params": params}, batch[0])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()


def _classifier(
    model: nn.Module, train: data.Examples, held_out: data.Examples, steps: int, **fields
) -> Task:
    loss = functools.partial(_cross_entropy, model)
    example = held_out[0][:1]
    return Task(
        *jax.device_put((train, held_out)),
        init=lambda key: model.init(key, example)["params"],
        loss=loss,
        score=loss,
        steps=steps,
        **fields,
    )


def _rows(size: int, examples: Batch, key: jax.Array) -> Batch:
    rows = jax.random.randint(key, (size,), 0, len(examples[0]))
    return examples[0][rows], examples[1][rows]


def _minibatched(
    model: nn.Module, examples: data.Examples, held_out: int, batch_size: int, steps: int
) -> Task:
    x, y = examples
    split = (x[held_out:], y[held_out:]), (x[:held_out], y[:held_out])
    return _classifier(model, *split, steps, sample=functools.partial(_rows, batch_size))


def paper_model(layers: int) -> nn.Module:
    """The PSGD paper's MLP of two, four or six layers."""
    return models.MLP((*PAPER_WIDTHS[layers], 2), pytorch_init=True)


@functools.cache  # The same functions for every data set, so that each model compiles once.
def _paper_task(layers: int) -> Task:
    examples = data.paper_points("moons", 2)
    return _classifier(paper_model(layers), examples, examples, 0)


def paper(points: str = "moons", layers: int = 2, size: int = 5000, steps: int = 200) -> Task:
    """A task of the PSGD paper: full batch, and scored by training loss."""
    examples = jax.device_put(data.paper_points(points, size))
    return dataclasses.replace(_paper_task(layers), data=examples, held_out=examples, steps=steps)


def digits() -> Task:
    """An MLP on scikit-learn's digits."""
    return _minibatched(models.MLP((64, 64, 10)), data.digits(), 360, 64, 300)


def mlp(scale: float = 1, size: int = 300_000) -> Task:
    """An MLP on MNIST-1D."""
    model = models.MLP((int(128 * scale),) * 3 + (10,))
    return _minibatched(model, data.mnist1d(size), 10_000, 256, 4000)


def cnn(scale: float = 1) -> Task:
    """A CNN on MNIST-1D."""
    return _minibatched(models.CNN(int(32 * scale)), data.mnist1d(300_000), 10_000, 128, 2000)


def transformer(scale: float = 1) -> Task:
    """A two-layer character transformer on Tiny Shakespeare."""
    context, batch_size = 32, 16
    text = data.shakespeare()
    cut = len(text) * 9 // 10
    windows = np.lib.stride_tricks.sliding_window_view(text[cut:], context + 1)[::200]

    def sample(text: jax.Array, key: jax.Array) -> Batch:
        starts = jax.random.randint(key, (batch_size, 1), 0, len(text) - context)
        window = text[starts + jnp.arange(context + 1)]
        return window[:, :-1], window[:, 1:]

    model = models.Transformer(int(text.max()) + 1, int(64 * scale), layers=2, heads=4)
    return _classifier(model, text[:cut], (windows[:, :-1], windows[:, 1:]), 1200, sample=sample)


def burgers(scale: float = 1) -> Task:
    """A physics-informed net for Burgers' equation, scored by relative L2 error."""
    model = models.MLP((int(20 * scale),) * 4 + (1,), jnp.tanh)

    def solution(params: optax.Params, t: jax.Array, x: jax.Array) -> jax.Array:
        return model.apply({"params": params}, jnp.stack([2 * t - 1, x], -1))[..., 0]

    def loss(params: optax.Params, batch: tuple[Batch, Batch]) -> jax.Array:
        (t, x), (edge, edge_values) = batch
        ones = jnp.ones_like(x)

        def with_slope(x: jax.Array) -> Batch:
            return jax.jvp(lambda x: solution(params, t, x), (x,), (ones,))

        (u, u_x), (_, u_xx) = jax.jvp(with_slope, (x,), (ones,))
        _, u_t = jax.jvp(lambda t: solution(params, t, x), (t,), (ones,))
        residual = u_t + u * u_x - 0.01 / np.pi * u_xx
        return jnp.mean(residual**2) + jnp.mean((solution(params, *edge.T) - edge_values) ** 2)

    def score(params: optax.Params, reference: Batch) -> jax.Array:
        points, u = reference
        return jnp.linalg.norm(solution(params, *points.T) - u) / jnp.linalg.norm(u)

    t, x = qmc.Sobol(2, rng=0).random(2048).astype(np.float32).T
    x = 2 * x - 1
    x = 0.3 * x + 0.7 * x**3  # Denser near the shock, which 2,048 even points do not resolve.
    line = np.linspace(0, 1, 64, dtype=np.float32)
    edge = np.concatenate([np.c_[0 * line, 2 * line - 1], np.c_[line, np.resize([-1, 1], 64)]])
    edge_values = -np.sin(np.pi * edge[:, 1])
    return Task(
        *jax.device_put((((t, x), (edge, edge_values)), data.burgers())),
        init=lambda key: model.init(key, jnp.zeros(2))["params"],
        loss=loss,
        score=score,
        steps=3000,
    )

"""How a model and its data make a task, and the tasks of the demo and the PSGD paper."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from benchmarks import models
from benchmarks.training import Task

Batch = tuple[jax.Array, jax.Array]
PAPER_WIDTHS = {2: (64,), 4: (64,) * 3, 6: (128,) * 5}


def linen(model: nn.Module, *example: Any) -> tuple[Callable, Callable]:
    """A module as `init(key)` and `apply(params, *inputs)`."""
    return (
        lambda key: model.init(key, *example)["params"],
        lambda params, *inputs: model.apply({"params": params}, *inputs),
    )


def cross_entropy(apply: Callable, params: optax.Params, batch: Batch) -> jax.Array:
    """The mean, for integer labels."""
    return optax.softmax_cross_entropy_with_integer_labels(apply(params, batch[0]), batch[1]).mean()


def squared_error(apply: Callable, params: optax.Params, batch: Batch) -> jax.Array:
    """The mean."""
    return jnp.mean((apply(params, batch[0]) - batch[1]) ** 2)


def rows(size: int, examples: Any, key: jax.Array) -> Any:
    """A random batch."""
    chosen = jax.random.randint(key, size, 0, len(jax.tree.leaves(examples)[0]))
    return jax.tree.map(lambda column: column[chosen], examples)


def minibatched(
    init: Callable,
    loss: Callable,
    examples: tuple,
    held_out: int,
    batch_size: int,
    steps: int,
    score: Callable | None = None,
) -> Task:
    """Holds out the first rows, and by default is scored by its loss on them."""
    split = (tuple(x[part] for x in examples) for part in (slice(held_out, None), slice(held_out)))
    sample = functools.partial(rows, batch_size)
    return Task(*map(jax.device_put, split), init, loss, score or loss, steps, sample)


def classifier(
    model: nn.Module, examples: tuple, held_out: int, batch_size: int, steps: int
) -> Task:
    """A minibatched task with the cross-entropy."""
    init, apply = linen(model, examples[0][:1])
    loss = functools.partial(cross_entropy, apply)
    return minibatched(init, loss, examples, held_out, batch_size, steps)


def paper_model(layers: int) -> nn.Module:
    """The PSGD paper's MLP of two, four or six layers."""
    return models.MLP((*PAPER_WIDTHS[layers], 2), pytorch_init=True)


@functools.cache  # The same functions for every data set, so that each model compiles once.
def _paper_task(layers: int) -> Task:
    init, apply = linen(paper_model(layers), jnp.zeros((1, 2)))
    loss = functools.partial(cross_entropy, apply)
    return Task(None, None, init, loss, loss, 0)


def paper(points: str = "moons", layers: int = 2, size: int = 5000, steps: int = 200) -> Task:
    """A task of the PSGD paper: full batch, and scored by training loss."""
    from benchmarks import data  # Only here, so that the accelerator's study needs no pandas.

    examples = jax.device_put(data.paper_points(points, size))
    return dataclasses.replace(_paper_task(layers), data=examples, held_out=examples, steps=steps)


def digits() -> Task:
    """An MLP on scikit-learn's digits."""
    from benchmarks import data

    return classifier(models.MLP((64, 64, 10)), data.digits(), 360, 64, 300)

"""The training loop that every experiment runs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import optax

Carry = tuple[optax.Params, optax.OptState]


def _whole(data: Any, key: jax.Array) -> Any:
    return data


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Task:
    """A model with its data. It is a pytree, so the data is not compiled into programs.

    A model that makes its own data has `collect(params, data, key)`, which `train` calls.
    """

    data: Any
    held_out: Any
    init: Callable[[jax.Array], optax.Params] = dataclasses.field(metadata={"static": True})
    loss: Callable[[optax.Params, Any], jax.Array] = dataclasses.field(metadata={"static": True})
    score: Callable[[optax.Params, Any], jax.Array] = dataclasses.field(metadata={"static": True})
    steps: int = dataclasses.field(metadata={"static": True})
    sample: Callable[[Any, jax.Array], Any] = dataclasses.field(
        default=_whole, metadata={"static": True}
    )
    collect: Callable | None = dataclasses.field(default=None, metadata={"static": True})
    collect_every: int = dataclasses.field(default=1, metadata={"static": True})

    @property
    def full_batch(self) -> bool:
        """Whether every step sees all the data."""
        return self.sample is _whole


def step(
    task: Task, optimizer: optax.GradientTransformation, carry: Carry, key: jax.Array
) -> tuple[Carry, tuple[jax.Array, optax.Updates]]:
    """Takes one step, and also returns the loss and the gradient before it."""
    params, state = carry
    batch = task.sample(task.data, key)

    def value_fn(params: optax.Params) -> jax.Array:
        return task.loss(params, batch)

    if optax.tree.get(state, "ScaleByZoomLinesearchState") is None:
        value, grads = jax.value_and_grad(value_fn)(params)
    else:  # A line search has already evaluated this point.
        value, grads = optax.value_and_grad_from_state(value_fn)(params, state=state)
    updates, state = optax.with_extra_args_support(optimizer).update(
        grads, state, params, value=value, grad=grads, value_fn=value_fn
    )
    return (optax.apply_updates(params, updates), state), (value, grads)


def train(
    task: Task, optimizer: optax.GradientTransformation, key: jax.Array, steps: jax.typing.ArrayLike
) -> Carry:
    """Trains from scratch. `steps` may be traced, so one program serves every budget."""
    init_key, batch_key = jax.random.split(key)
    params = task.init(init_key)

    def body(index: jax.Array, both: tuple[Task, Carry]) -> tuple[Task, Carry]:
        (task, carry), key = both, jax.random.fold_in(batch_key, index)
        if task.collect:
            key, other = jax.random.split(key)
            due = index % task.collect_every == 0
            collect = functools.partial(task.collect, carry[0], key=other)
            task = dataclasses.replace(
                task, data=jax.lax.cond(due, collect, lambda x: x, task.data)
            )
        return task, step(task, optimizer, carry, key)[0]

    return jax.lax.fori_loop(0, steps, body, (task, (params, optimizer.init(params))))[1]


def train_with_curves(
    task: Task, optimizer: optax.GradientTransformation, key: jax.Array
) -> tuple[optax.Params, jax.Array, jax.Array]:
    """Returns the trained parameters, and the loss and gradient norm before each step."""
    init_key, batch_key = jax.random.split(key)
    params = task.init(init_key)

    def body(carry: Carry, key: jax.Array) -> tuple[Carry, tuple[jax.Array, jax.Array]]:
        carry, (value, grads) = step(task, optimizer, carry, key)
        return carry, (value, optax.tree.norm(grads))

    keys = jax.random.split(batch_key, task.steps)
    (params, _), (losses, norms) = jax.lax.scan(body, (params, optimizer.init(params)), keys)
    return params, losses, norms

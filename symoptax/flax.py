"""Variance reduction with Flax. The other optimizers need nothing from here.

Import it as `symoptax.flax`: `import symoptax` alone does not load Flax.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, Self

import jax
import optax
from flax import nnx
from flax.training import train_state

from symoptax._gradients import full_gradient as _full_gradient
from symoptax._gradients import svrg as _svrg

__all__ = ["TrainState", "full_gradient", "refresh", "svrg_step"]

ModelLoss = Callable[..., jax.Array]


class TrainState(train_state.TrainState):
    """Linen's `TrainState`, which also forwards extra arguments such as `value_fn`."""

    def apply_gradients(self, *, grads: optax.Updates, **kwargs: Any) -> Self:
        """Takes a step. Keywords that name a field replace it; the rest go to `tx.update`."""
        names = {field.name for field in dataclasses.fields(self)}
        fields = {name: kwargs.pop(name) for name in names & kwargs.keys()}
        update = functools.partial(optax.with_extra_args_support(self.tx).update, **kwargs)
        bound = self.replace(tx=optax.GradientTransformation(self.tx.init, update))
        stepped = train_state.TrainState.apply_gradients(bound, grads=grads)
        return stepped.replace(**{"tx": self.tx, **fields})

    def refresh(self, full_grads: optax.Updates) -> Self:
        """Takes a snapshot of the current parameters, whose full gradient is `full_grads`."""
        return self.replace(opt_state=_svrg.refresh(self.opt_state, self.params, full_grads))


def _run_on_copy(
    params: Any, batch: Any, loss_fn: ModelLoss, graph: Any, rest: Any
) -> tuple[jax.Array, Any]:
    """The loss, and the other variables after it. The model's own keys do not advance."""
    model = nnx.merge(graph, params, *rest, copy=True)
    return loss_fn(model, batch), model


def _pure_loss(*args: Any) -> jax.Array:
    return _run_on_copy(*args)[0]


def svrg_step(
    optimizer: nnx.Optimizer, model: nnx.Module, loss_fn: ModelLoss, batch: Any, **extra_args: Any
) -> jax.Array:
    """Takes one variance-reduced step in place, and returns the loss before it.

    Both gradients see the same dropout masks. Keys and batch statistics advance once, from the
    pass at the current parameters. Call it under `nnx.jit`.

    Args:
        optimizer: Holds `svrg(...)` or `svrg_cm(...)`.
        model: The model to train.
        loss_fn: `loss_fn(model, batch)`, the mean loss of a batch.
        batch: The batch.
        **extra_args: Passed on to the optimizer.
    """
    graph, params, *rest = nnx.split(model, optimizer.wrt, ...)

    def value_and_rest(params: Any) -> tuple[jax.Array, Any]:
        loss, after = _run_on_copy(params, batch, loss_fn, graph, rest)
        return loss, nnx.state(after, nnx.Not(optimizer.wrt))

    (loss, after), grads = jax.value_and_grad(value_and_rest, has_aux=True)(params)
    optimizer.update(
        model, grads, value=loss, value_fn=lambda p: value_and_rest(p)[0], **extra_args
    )
    nnx.update(model, after)
    return loss


def full_gradient(
    loss_fn: ModelLoss, model: nnx.Module, batches: Iterable[Any], *, wrt: Any = nnx.Param
) -> optax.Updates:
    """`symoptax.full_gradient` of `loss_fn(model, batch)`. It leaves the model as it is."""
    graph, params, *rest = nnx.split(model, wrt, ...)
    args = (jax.tree_util.Partial(loss_fn), graph, rest)
    return _full_gradient.full_gradient(_pure_loss, params, batches, args=args)


def refresh(optimizer: nnx.Optimizer, model: nnx.Module, full_grads: optax.Updates) -> None:
    """`symoptax.refresh` for an `nnx.Optimizer`, in place."""
    pure = nnx.as_pure((optimizer.opt_state, nnx.state(model, optimizer.wrt), full_grads))
    nnx.update(optimizer.opt_state, nnx.state(_svrg.refresh(*pure)))

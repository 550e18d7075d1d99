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
    """Linen's `TrainState`, which also forwards extra arguments such as `value_fn`.

    Examples:
        >>> import jax, symoptax.flax
        >>> tx, loss = symoptax.svrg_cm(0.1), lambda params: (params["x"] - 7) ** 2
        >>> state = symoptax.flax.TrainState.create(apply_fn=None, params={"x": 0.0}, tx=tx)
        >>> state = state.refresh({"x": -3.0})
        >>> state = state.apply_gradients(grads=jax.grad(loss)(state.params), value_fn=loss)
        >>> print(f"{state.params['x']:.2f}")
        0.30
    """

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

    Examples:
        >>> import jax.numpy as jnp, symoptax.flax
        >>> from flax import nnx
        >>> model = nnx.Dict(x=nnx.Param(jnp.zeros(())))
        >>> loss = lambda model, batch: jnp.mean((model.x - batch) ** 2)
        >>> optimizer = nnx.Optimizer(model, symoptax.svrg_cm(0.1), wrt=nnx.Param)
        >>> before = symoptax.flax.svrg_step(optimizer, model, loss, jnp.array([3.0]))
        >>> print(before, f"{model.x[...]:.1f}")
        9.0 0.6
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
    """`symoptax.full_gradient` of `loss_fn(model, batch)`. It leaves the model as it is.

    Examples:
        >>> import jax.numpy as jnp, symoptax.flax
        >>> from flax import nnx
        >>> model = nnx.Dict(x=nnx.Param(jnp.zeros(())))
        >>> loss = lambda model, batch: jnp.mean((model.x - batch) ** 2)
        >>> print(symoptax.flax.full_gradient(loss, model, [jnp.zeros(1), jnp.ones(1)])["x"][...])
        -1.0
    """
    graph, params, *rest = nnx.split(model, wrt, ...)
    args = (jax.tree_util.Partial(loss_fn), graph, rest)
    return _full_gradient.full_gradient(_pure_loss, params, batches, args=args)


def refresh(optimizer: nnx.Optimizer, model: nnx.Module, full_grads: optax.Updates) -> None:
    """`symoptax.refresh` for an `nnx.Optimizer`, in place.

    Examples:
        >>> import jax.numpy as jnp, symoptax.flax
        >>> from flax import nnx
        >>> model = nnx.Dict(x=nnx.Param(jnp.zeros(())))
        >>> optimizer = nnx.Optimizer(model, symoptax.svrg_cm(0.1), wrt=nnx.Param)
        >>> symoptax.flax.refresh(optimizer, model, nnx.state(model, nnx.Param))
        >>> print(optimizer.opt_state.refreshed[...])
        True
    """
    pure = nnx.as_pure((optimizer.opt_state, nnx.state(model, optimizer.wrt), full_grads))
    nnx.update(optimizer.opt_state, nnx.state(_svrg.refresh(*pure)))

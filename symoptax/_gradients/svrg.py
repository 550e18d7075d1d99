"""Stochastic variance-reduced gradients, for any Optax optimizer."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from symoptax._core import arguments, norms, trees
from symoptax._core.arguments import Scalar
from symoptax._core.guard import check_gradients, guarded, tidy_gradients
from symoptax._core.trees import Tree

_USAGE = """SVRG takes a second gradient of the batch, so `update` needs `params` and `value_fn`:

    value_fn = lambda p: loss(p, batch)
    updates, state = optimizer.update(jax.grad(value_fn)(params), state, params, value_fn=value_fn)

With Flax, use `symoptax.flax.TrainState` or `symoptax.flax.svrg_step`."""


class SvrgState(NamedTuple):
    """The state of `svrg`.

    Attributes:
        count: The number of steps taken.
        refreshed: Whether `refresh` has been called.
        snapshot: The parameters at the last `refresh`.
        full_grads: The gradient over all the data there, in at least float32.
        inner_state: The inner optimizer's state.

    Examples:
        >>> import optax, symoptax
        >>> print(symoptax.svrg(optax.sgd(0.1)).init(0.0).refreshed)
        False
    """

    count: jax.Array  # type: ignore[assignment]  # Optax's name, though tuples have a `count`.
    refreshed: jax.Array
    snapshot: Tree
    full_grads: Tree
    inner_state: optax.OptState


@jax.jit
def _correct(grads: Tree, at_snapshot: Tree, full: Tree, weight: Scalar) -> tuple[Tree, Tree]:
    """Returns the corrected gradient, and the correction."""

    def weighted(grad: jax.Array) -> jax.Array:  # At weight 0, not even a NaN gets through.
        return trees.scale(weight, jnp.where(weight == 0, 0, grad))

    def correct(grad: jax.Array, old: jax.Array, mean: jax.Array) -> jax.Array:
        # In this order the result is exactly the full gradient at the snapshot.
        return ((grad.astype(mean.dtype) - old.astype(mean.dtype)) + mean).astype(grad.dtype)

    at_snapshot, full = jax.tree.map(weighted, (at_snapshot, full))
    return jax.tree.map(correct, grads, at_snapshot, full), optax.tree.sub(full, at_snapshot)


def _check_whole(params: Tree) -> None:
    if trees.find(optax.MaskedNode, params):
        raise ValueError(
            "`svrg` needs all the parameters to evaluate the loss. Put `optax.partition` or "
            "`optax.masked` inside it, as in `svrg(optax.partition(...))`."
        )


def svrg(
    inner: optax.GradientTransformation, *, coefficient: optax.ScalarOrSchedule = 1.0
) -> optax.GradientTransformationExtraArgs:
    """Hands an optimizer the variance-reduced gradient `g(θ) - c·(g(θ̃) - μ)`.

    θ̃ is a snapshot of the parameters and μ the full gradient there, both set by `refresh`. Until
    the first `refresh` the correction is zero. Each step costs a second gradient, and the state
    holds two more buffers per parameter.

    `update` needs `params` and `value_fn`, the batch's loss as a function of the parameters. One
    closure gives both gradients the same batch, dropout key and augmentation, so whatever is done
    to the gradient, such as `pmean` or loss scaling, belongs inside it. As in Optax, it receives
    the extra arguments that it names.

    Args:
        inner: Any Optax optimizer. Put clipping, decay, `partition`, `MultiSteps` and
            `apply_if_finite` in here, where they see the corrected gradient. If it reads `value`,
            `grad` or `value_fn`, it gets those of the corrected objective.
        coefficient: The c above, a number or a schedule. Deep networks do better with less than 1,
            decaying to 0.

    Examples:
        >>> import jax, jax.numpy as jnp, optax, symoptax
        >>> loss = lambda x, batch: jnp.mean((x - batch) ** 2) / 2
        >>> batches = [jnp.array([0.0, 1.0]), jnp.array([5.0, 6.0])]
        >>> optimizer = symoptax.svrg(optax.sgd(0.5))
        >>> x = jnp.array(0.0)
        >>> state = optimizer.init(x)
        >>> for epoch in range(10):
        ...     state = symoptax.refresh(state, x, symoptax.full_gradient(loss, x, batches))
        ...     for batch in batches:
        ...         value_fn = lambda x: loss(x, batch)
        ...         updates, state = optimizer.update(
        ...             jax.grad(value_fn)(x), state, x, value_fn=value_fn
        ...         )
        ...         x = optax.apply_updates(x, updates)
        >>> print(f"{x:.4f}")
        3.0000

    References:
        Johnson and Zhang, Accelerating Stochastic Gradient Descent using Predictive Variance
        Reduction, 2013. Yin et al., A Coefficient Makes SVRG Effective, 2023.
    """
    if not hasattr(inner, "update"):
        raise TypeError(
            f"`inner` must be an optimizer, such as `optax.sgd(0.1)`, but is {inner!r}."
        )
    strength = arguments.schedule("coefficient", coefficient)
    reads_objective = isinstance(inner, optax.GradientTransformationExtraArgs)
    inner = guarded(inner)

    def init(params: optax.Params) -> SvrgState:
        moving = trees.trainable(params)
        return SvrgState(
            count=jnp.zeros((), jnp.int32),
            refreshed=jnp.zeros((), bool),
            snapshot=jax.tree.map(lambda x: jnp.array(x, x.dtype), moving),
            full_grads=jax.tree.map(lambda x: jnp.zeros_like(x, trees.wide_dtype(x)), moving),
            inner_state=inner.init(params),
        )

    def update(
        updates: optax.Updates,
        state: SvrgState,
        params: optax.Params | None = None,
        *,
        value_fn: Callable[..., jax.Array] | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, SvrgState]:
        if value_fn is None or params is None:
            raise TypeError(_USAGE)
        named = list(inspect.signature(value_fn).parameters)[1:]
        batch_loss = functools.partial(
            value_fn, **{name: extra_args[name] for name in named if name in extra_args}
        )
        grads = tidy_gradients(updates, params)
        _check_whole(params)
        snapshot = trees.restrict(state.snapshot, grads)
        check_gradients(grads, snapshot)
        _, at_snapshot = trees.value_and_descent_gradient(
            batch_loss, trees.overlay(snapshot, params)
        )
        grads, correction = _correct(
            grads,
            *(trees.restrict(tree, grads) for tree in (at_snapshot, state.full_grads)),
            jnp.where(state.refreshed, strength(state.count), 0),
        )

        def corrected(value: jax.typing.ArrayLike, point: Tree) -> jax.Array:
            shift = norms.inner(correction, optax.tree.sub(trees.restrict(point, grads), snapshot))
            return shift + jnp.asarray(value, shift.dtype)

        @functools.wraps(value_fn)  # Line searches read its signature.
        def corrected_loss(point: Tree, **kwargs: Any) -> jax.Array:
            return corrected(batch_loss(trees.overlay(point, params), **kwargs), point)

        if reads_objective:
            value = extra_args["value"] if "value" in extra_args else batch_loss(params)
            extra_args.update(value=corrected(value, params), grad=grads, value_fn=corrected_loss)
        updates, inner_state = inner.update(grads, state.inner_state, params, **extra_args)
        count = optax.safe_increment(state.count)
        return updates, state._replace(count=count, inner_state=inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def refresh(
    state: optax.OptState, params: optax.Params, full_grads: optax.Updates
) -> optax.OptState:
    """Takes a new snapshot. The inner optimizer's state, momentum included, carries over.

    It is a call of its own because a branch inside `update` would, under `vmap`, take the full
    gradient at every step.

    Args:
        state: Any state that holds that of `svrg`, at any depth.
        params: The new snapshot. It is copied, so it may be donated afterwards.
        full_grads: The gradient over all the data at `params`, as from `full_gradient`.

    Examples:
        >>> import optax, symoptax
        >>> state = symoptax.svrg(optax.sgd(0.1)).init(0.0)
        >>> state = symoptax.refresh(state, params=2.0, full_grads=-3.0)
        >>> print(state.snapshot, state.full_grads)
        2.0 -3.0
    """
    if not trees.find(SvrgState, state):
        raise ValueError(
            "`refresh` found no SVRG state. Pass the state of `svrg(...)` or `svrg_cm(...)`; "
            "for an `nnx.Optimizer`, use `symoptax.flax.refresh`."
        )
    grads = tidy_gradients(full_grads, params)

    def renew(old: SvrgState) -> SvrgState:
        _check_whole(old.snapshot)
        check_gradients(grads, old.snapshot)
        snapshot, full = jax.tree.map(jnp.copy, (trees.trainable(params), grads))
        return old._replace(
            refreshed=jnp.ones_like(old.refreshed),
            snapshot=trees.overlay(snapshot, old.snapshot),
            full_grads=trees.overlay(full, old.full_grads),
        )

    return trees.replace(SvrgState, renew, state)

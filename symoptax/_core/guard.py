"""The boundary between input as users pass it and the tidy trees that the pieces work on."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from symoptax._core import trees
from symoptax._core.trees import Tree

Check = Callable[[Tree, Tree], None]


def check_gradients(grads: Tree, like: Tree) -> None:
    """Rejects gradients that do not fit `like`: the parameters, or a state of their form."""

    def check(path: Any, grad: jax.Array | None, other: Any) -> None:
        if grad is None or (trees.can_train(other) and grad.shape == np.shape(other)):
            return
        name = jax.tree_util.keystr(path) or "the only leaf"
        if not trees.can_train(other):
            raise TypeError(
                f"There is a gradient for {name}, but that parameter is not floating point. "
                "Convert it to a float before `init`, or pass None as its gradient."
            )
        raise ValueError(
            f"The gradient of {name} has shape {grad.shape}, but the parameter has shape "
            f"{np.shape(other)}. Reshape the gradient, or call `init` on the new parameters."
        )

    jax.tree.map_with_path(check, grads, like, is_leaf=trees.is_none)


def tidy_gradients(grads: Tree, params: Tree | None, check: Check = check_gradients) -> Tree:
    """Floating arrays for the leaves that train, and None for the rest."""

    def tidy(grad: Any, param: Any) -> jax.Array | None:
        if trees.can_train(grad):
            return trees.as_array(grad)
        if grad is None or getattr(grad, "dtype", None) == jax.dtypes.float0:
            return None
        if params is None:
            return jnp.asarray(grad, float)
        return jnp.asarray(grad, jnp.result_type(param)) if trees.can_train(param) else None

    tidied = jax.tree.map(tidy, grads, grads if params is None else params, is_leaf=trees.is_none)
    if params is not None:
        check(tidied, params)
    return tidied


def _standstill(leaf: Any) -> jax.Array | None:
    if getattr(leaf, "dtype", None) == jax.dtypes.float0:
        return jnp.full(leaf.shape, 0)
    numeric = isinstance(leaf, int | float | complex | np.generic | np.ndarray | jax.Array)
    return jnp.zeros_like(leaf) if numeric else None


def guarded(
    inner: optax.GradientTransformation, check: Check = check_gradients
) -> optax.GradientTransformationExtraArgs:
    """Lets `inner` assume floating arrays of the right shapes, and None for all else.

    Updates come back in their gradient's dtype, and as zeros for leaves that do not train.
    `check(grads, params)` rejects shapes that do not fit.
    """
    inner = optax.with_extra_args_support(inner)

    def init(params: optax.Params) -> optax.OptState:
        return inner.init(trees.trainable(params))

    def update(
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, optax.OptState]:
        grads = tidy_gradients(updates, params, check)
        moving = None if params is None else trees.trainable(trees.restrict(params, grads))
        # Hyperparameters may be traced in any dtype. Every result is cast back.
        with jax.numpy_dtype_promotion("standard"):
            steps, state = inner.update(grads, state, moving, **extra_args)

        def finish(grad: jax.Array | None, step: jax.Array, like: Any) -> Any:
            if grad is None:
                return jax.tree.map(_standstill, like)
            return trees.cast(step, grad.dtype)

        like = updates if params is None else params
        return jax.tree.map(finish, grads, steps, like, is_leaf=trees.is_none), state

    return optax.GradientTransformationExtraArgs(init, update)

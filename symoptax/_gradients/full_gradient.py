"""The gradient over a stream of batches."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from symoptax._core import trees
from symoptax._core.trees import Tree


def count_examples(data: Tree, is_leaf: Callable[[Any], bool] | None = None) -> int:
    """The length of the leading axis that the arrays share. Scalars, such as keys, are ignored."""
    lengths = {
        jax.tree_util.keystr(path): np.shape(leaf)[0]
        for path, leaf in jax.tree.leaves_with_path(data, is_leaf)
        if np.ndim(leaf)
    }
    if len(set(lengths.values())) != 1:
        raise ValueError(
            "The data must be arrays that share a leading axis, with one row per example, but "
            f"their lengths are {lengths}. Pass anything else through `args`."
        )
    return next(iter(lengths.values()))


def scalar_loss(value: Any) -> jax.Array:
    """Rejects a loss that is not one real number."""
    if not (trees.can_train(value) and np.ndim(value) == 0) or jnp.iscomplexobj(value):
        raise ValueError(
            "`loss_fn` must return one real scalar, such as the mean over the batch, but returned "
            f"{jax.tree.map(jax.typeof, value)}."
        )
    return trees.as_array(value)


@functools.partial(jax.jit, static_argnames="loss_fn", donate_argnames="mean")
def _accumulate(
    mean: Tree, share: float, loss_fn: Callable[..., Any], params: Tree, batch: Tree, args: tuple
) -> Tree:
    _, grads = trees.value_and_descent_gradient(
        lambda p: scalar_loss(loss_fn(p, batch, *args)), params
    )
    return trees.add_scaled(mean, share, optax.tree.sub(trees.widen(grads), mean))


def full_gradient(
    loss_fn: Callable[..., jax.Array],
    params: optax.Params,
    batches: Iterable[Tree],
    *,
    args: tuple = (),
) -> optax.Updates:
    """The mean gradient over all examples, in at least float32, holding one batch at a time.

    Args:
        loss_fn: `loss_fn(params, batch, *args)`, the mean loss of a batch. It is compiled, so it
            must be pure. Pass the same function each time to compile once.
        params: Where to take the gradient.
        batches: Any iterable of pytrees of arrays. Each is weighted by its leading axis.
        args: Further arrays for `loss_fn`, such as batch statistics.

    Examples:
        >>> import jax.numpy as jnp, symoptax
        >>> loss = lambda x, batch: jnp.mean(x * batch)
        >>> print(symoptax.full_gradient(loss, 1.0, [jnp.zeros(4), jnp.array([10.0])]))
        2.0
    """
    mean = jax.tree.map(lambda x: jnp.zeros_like(x, trees.wide_dtype(x)), trees.trainable(params))
    seen = 0
    for batch in batches:
        if size := count_examples(batch):
            seen += size
            mean = _accumulate(mean, size / seen, loss_fn, params, batch, args)
    if not seen:
        raise ValueError("`batches` held no examples. If it is a generator, make a new one.")
    return mean

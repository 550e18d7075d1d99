"""The residuals of a least-squares loss, with the gradient of each."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from symoptax._core import trees
from symoptax._core.trees import Tree

ResidualFn = Callable[[Any, Any], Any]


def _term(residual_fn: ResidualFn, params: Tree, batch: Tree) -> tuple[jax.Array, Tree]:
    """One term's rows, whose squares add up to its mean square."""

    def rows_of(trainable: Tree, example: Tree) -> jax.Array:
        found = residual_fn(trees.overlay(trainable, params), example)
        rows = jnp.concatenate([jnp.ravel(part) for part in jax.tree.leaves(found)])
        rows = trees.scale(rows.size**-0.5, rows)
        return jnp.concatenate([rows.real, rows.imag]) if jnp.iscomplexobj(rows) else rows

    def linearised(example: Tree) -> tuple[jax.Array, Tree]:
        # `jax.jacrev` fails inside a `vmap` over an Explicit axis.
        rows, pull_back = jax.vjp(lambda part: rows_of(part, example), trees.trainable(params))
        return rows, jax.vmap(pull_back)(jnp.eye(len(rows), dtype=rows.dtype))[0]

    of_batch = jax.vmap(linearised, axis_size=1 if batch is None else None)
    residuals, jacobian = of_batch(jax.tree.map(trees.as_array, batch))
    rows = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2).conj(), (residuals, jacobian))
    return trees.scale(max(len(residuals), 1) ** -0.5, rows)


def residual_jacobian(
    residual_fn: ResidualFn | Sequence[ResidualFn], params: optax.Params, batch: Any
) -> tuple[jax.Array, optax.Updates]:
    """The residuals of a batch as one vector, and their Jacobian, as `symoptax.spring` takes them.

    Rows are scaled so that `sum(residuals**2)` is the sum of the terms' mean squares. To weigh a
    term, multiply its residual. Call this under `jit`.

    Args:
        residual_fn: `residual_fn(params, example)` gives one example's residual: a number, an
            array or a tree of them. For a loss of several terms, pass a tuple of functions.
        params: Any tree. Leaves that are not floating point stay fixed.
        batch: Arrays with a row for each example, or a tuple with a batch for each term. A term
            that needs no examples takes None.

    Returns:
        The residuals, and a tree like the parameters with a leading axis of rows. A complex
        residual makes two rows.

    Examples:
        >>> import jax.numpy as jnp, symoptax
        >>> residual = lambda line, x: line["slope"] * x - 1
        >>> line, points = {"slope": 0.0}, jnp.arange(4)
        >>> residuals, jacobian = symoptax.residual_jacobian(residual, line, points)
        >>> print(residuals, jacobian["slope"])
        [-0.5 -0.5 -0.5 -0.5] [0.  0.5 1.  1.5]
    """
    if callable(residual_fn):
        return _term(residual_fn, params, batch)
    if not (isinstance(batch, tuple | list) and 0 < len(batch) == len(residual_fn)):
        raise ValueError(
            f"There are {len(residual_fn)} residual functions, so `batch` must be a tuple with a "
            "batch for each, as in `residual_jacobian((pde, boundary), params, (inside, edge))`."
        )
    terms = [_term(term, params, part) for term, part in zip(residual_fn, batch, strict=True)]
    return jax.tree.map(lambda *rows: jnp.concatenate(rows), *terms)

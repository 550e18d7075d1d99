"""Pytree arithmetic that keeps dtypes, survives overflow and works on any mesh."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from symoptax._core.arguments import Scalar

Tree = Any
Node = TypeVar("Node")

# JAX's default is bfloat16 on a TPU and TF32 on a GPU.
matmul = functools.partial(jnp.matmul, precision="highest")


def is_none(node: Any) -> bool:
    """An `is_leaf` that stops at the None which marks a leaf that does not train."""
    return node is None


def can_train(leaf: Any) -> bool:
    """Whether a leaf is a floating or complex number or array."""
    if isinstance(leaf, float | complex):
        return True
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact)


def trainable(tree: Tree) -> Tree:
    """The leaves that can train, as arrays, with None in place of the rest."""
    return jax.tree.map(lambda x: as_array(x) if can_train(x) else None, tree)


def leaf_name(path: tuple[Any, ...]) -> str:
    """A path such as `encoder/kernel`. NNX adds `.value` at `init` and not at `update`."""
    if path and path[-1] == jax.tree_util.GetAttrKey("value"):
        path = path[:-1]
    return jax.tree_util.keystr(path, simple=True, separator="/") or "root"


def by_name(tree: Tree) -> dict[str, Any]:
    """The leaves, in their order."""
    return {leaf_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def as_array(leaf: Any) -> jax.Array:
    """`jnp.asarray`, without its cost on what is an array already."""
    return leaf if isinstance(leaf, jax.Array) else jnp.asarray(leaf)


def restrict(tree: Tree, support: Tree) -> Tree:
    """`tree` with None wherever `support` has None."""
    return jax.tree.map(lambda s, x: None if s is None else x, support, tree, is_leaf=is_none)


def pad(part: Tree, whole: Tree) -> Tree:
    """`part` with zeros for the leaves of `whole` that it lacks."""
    return jax.tree.map(
        lambda x, like: jax.tree.map(jnp.zeros_like, like) if x is None else x,
        part,
        whole,
        is_leaf=is_none,
    )


def overlay(part: Tree, whole: Tree) -> Tree:
    """`whole` with the leaves that `part` has put in, at the dtypes of those they replace."""
    return jax.tree.map(
        lambda new, old: old if new is None else cast(new, jnp.result_type(old)),
        part,
        whole,
        is_leaf=is_none,
    )


def cast(leaf: jax.Array, dtype: jax.typing.DTypeLike) -> jax.Array:
    """A strongly typed array of the dtype."""
    return leaf if leaf.dtype == dtype and not leaf.weak_type else leaf.astype(dtype)


def wide_dtype(leaf: jax.Array) -> np.dtype:
    """The dtype to compute in: the leaf's, but at least float32."""
    return leaf.dtype if leaf.dtype.itemsize >= 4 else np.dtype(np.float32)


def widen(tree: Tree) -> Tree:
    """The tree in at least float32."""
    return jax.tree.map(lambda x: cast(x, wide_dtype(x)), tree)


def zeros_to_store(params: Tree, dtype: np.dtype | None) -> Tree:
    """A buffer like the parameters: in `dtype` if it is given and fits, or at least float32."""

    def zeros(param: jax.Array) -> jax.Array:
        wide = dtype is None or jnp.iscomplexobj(param)
        return jnp.zeros_like(param, wide_dtype(param) if wide else dtype)

    return jax.tree.map(zeros, params)


def real_dtype(tree: Tree) -> np.dtype:
    """The dtype of a scalar that sums up the tree."""
    return np.result_type(
        np.float32, *{jnp.finfo(wide_dtype(x)).dtype for x in jax.tree.leaves(tree)}
    )


@jax.jit
def scale(factor: Scalar, tree: Tree) -> Tree:
    """The product in each leaf's wide dtype, whatever the factor's."""
    factor_as = functools.cache(lambda dtype: jnp.asarray(factor, dtype))
    return jax.tree.map(lambda x: factor_as(x.dtype) * x, widen(tree))


@jax.jit
def add_scaled(base: Tree, factor: Scalar, tree: Tree) -> Tree:
    """`base + factor·tree`, in at least float32."""
    return jax.tree.map(jnp.add, base, scale(factor, tree))


def after(earlier: jax.Array, tree: Tree) -> Tree:
    """The tree, made to wait for a finite scalar, so that XLA need not hold two things at once.

    A CPU's scheduler ignores `optimization_barrier`.
    """
    return scale(1 + 0 * jax.lax.stop_gradient(earlier), tree)


@jax.custom_batching.custom_vmap
def in_any_lane(flag: jax.Array) -> jax.Array:
    """One flag for all the lanes of a `vmap`, so that a `cond` on it still skips a branch."""
    return flag


@in_any_lane.def_vmap
def _in_any_lane(size: int, batched: Any, flags: jax.Array) -> tuple[jax.Array, bool]:
    return in_any_lane(flags.any()), False


def value_and_descent_gradient(
    function: Callable[[Tree], jax.Array], params: Tree
) -> tuple[jax.Array, Tree]:
    """The value and the gradient as Optax wants it: conjugated, and None where nothing trains."""
    value, grads = jax.value_and_grad(lambda part: function(overlay(part, params)))(
        trainable(params)
    )
    return value, jax.tree.map(lambda g: g.conj() if jnp.iscomplexobj(g) else g, grads)


def real_coordinates(tree: Tree) -> tuple[jax.Array, Callable[[jax.Array], Tree]]:
    """The leaves that can train as one real vector of at least float32, and the way back."""
    leaves, structure = jax.tree.flatten(widen(trainable(tree)))
    vector, unravel = ravel_pytree([(x.real, x.imag) if jnp.iscomplexobj(x) else x for x in leaves])

    def to_tree(vector: jax.Array) -> Tree:
        parts = unravel(vector)
        return jax.tree.unflatten(
            structure, [jax.lax.complex(*x) if isinstance(x, tuple) else x for x in parts]
        )

    return vector, to_tree


def find(kind: type[Node], state: Tree) -> list[Node]:
    """Every node of a type, at any depth."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def replace(kind: type[Node], change: Callable[[Node], Any], state: Tree) -> Tree:
    """The state with every node of a type changed."""
    return jax.tree.map(
        lambda node: change(node) if isinstance(node, kind) else node,
        state,
        is_leaf=lambda node: isinstance(node, kind),
    )

"""Lets one solver run on NumPy arrays, with nothing to compile, and on traced JAX arrays.

Outside `jit`, only the loss and its derivatives are compiled, and Python drives them. The solver
takes `xp = namespace(array)` for its arithmetic, and these functions for all that differs.
"""

import contextlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.linalg import get_lapack_funcs

Array = Any  # Of NumPy or of JAX.
Operator = Callable[[Array], Array]
State = TypeVar("State")

_QR_BLOCK = 32  # LAPACK needs this much workspace for each column to use its blocked method.


def namespace(array: Array) -> ModuleType:
    """`numpy` or `jax.numpy`."""
    return np if isinstance(array, np.ndarray | np.generic) else jnp


def is_traced(tree: Any) -> bool:
    """Whether any leaf is under `jit`, `vmap` or `grad`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


@contextlib.contextmanager
def standard_arithmetic() -> Iterator[None]:
    """Full float32 and NumPy's promotion, whatever the caller's settings and the device's."""
    with (
        jax.default_matmul_precision("highest"),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


def while_loop(
    condition: Callable[[State], Array], body: Callable[[State], State], state: State
) -> State:
    """`while condition(state): state = body(state)`."""
    going = condition(state)
    if namespace(going) is jnp:
        return jax.lax.while_loop(condition, body, state)
    while going:
        state = body(state)
        going = condition(state)
    return state


def apply_if(condition: Array, change: Callable[[State], State], state: State) -> State:
    """`change(state) if condition else state`, for a change that is dear and seldom made."""
    if namespace(condition) is np:
        return change(state) if condition else state
    # Under `vmap` a `cond` always runs both branches, but a loop runs only if some lane needs it.
    _, state = jax.lax.while_loop(
        lambda pair: pair[0], lambda pair: (jnp.array(False), change(pair[1])), (condition, state)
    )
    return state


def select(condition: Array, if_true: State, if_false: State) -> State:
    """One of two trees."""
    if namespace(condition) is np:
        return if_true if condition else if_false
    return optax.tree.where(condition, if_true, if_false)


def set_at(array: Array, index: Any, value: Array) -> Array:
    """The array with `array[index] = value`. The old array must not be used again."""
    if namespace(array) is jnp:
        return array.at[index].set(value)
    array[index] = value
    return array


def finite_or_zero(array: Array) -> Array:
    """The array with 0 in place of NaN and infinity."""
    xp = namespace(array)
    return xp.where(xp.isfinite(array), array, 0)


def random_signs(like: Array, count: int) -> Array:
    """Rows of ±1, the same at every call."""
    if namespace(like) is jnp:
        return jax.random.rademacher(jax.random.key(0), (count, len(like)), like.dtype)
    bits = np.random.default_rng(0).integers(2, size=(count, len(like)), dtype=np.int8)
    return (2 * bits - 1).astype(like.dtype)


def cholesky(matrix: Array) -> Array:
    """The upper triangular R with RᵀR = matrix. It holds NaN if there is none."""
    if namespace(matrix) is jnp:
        return jnp.linalg.cholesky(matrix).T
    factor, failed = get_lapack_funcs("potrf", [matrix])(matrix.T)
    return factor * np.nan if failed else factor


def triangular_inverse(upper: Array) -> Array:
    """The inverse of an upper triangular matrix."""
    if namespace(upper) is jnp:
        return jax.scipy.linalg.solve_triangular(upper, jnp.eye(len(upper), dtype=upper.dtype))
    return get_lapack_funcs("trtri", [upper])(upper)[0]


def orthonormalizer(matrix: Array, columns: Array) -> Array:
    """The upper triangular B, zero outside the chosen columns, that makes matrix·B orthonormal."""
    if namespace(matrix) is jnp:
        padded = jnp.vstack([matrix * columns, jnp.diag(~columns).astype(matrix.dtype)])
        return triangular_inverse(jnp.linalg.qr(padded, mode="r")) * columns
    chosen, basis = np.flatnonzero(columns), np.zeros_like(matrix)
    if len(chosen):
        qr = get_lapack_funcs("geqrf", [matrix])
        packed, *_ = qr(matrix[:, chosen], lwork=_QR_BLOCK * len(chosen))
        basis[np.ix_(chosen, chosen)] = triangular_inverse(np.triu(packed[: len(chosen)]))
    return basis

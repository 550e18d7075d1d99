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
State = TypeVar("State")


def namespace(array: Array) -> ModuleType:
    """`numpy` or `jax.numpy`."""
    return np if isinstance(array, np.ndarray | np.generic) else jnp


@contextlib.contextmanager
def own_arithmetic() -> Iterator[None]:
    """Full float32 and NumPy's promotion, whatever the caller's settings and the device's."""
    with (
        jax.default_matmul_precision("highest"),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


def loop(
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


def when(condition: Array, change: Callable[[State], State], state: State) -> State:
    """`change(state) if condition else state`, for a change that is dear and seldom made."""
    if namespace(condition) is np:
        return change(state) if condition else state
    # Under `vmap` a `cond` always runs both branches, but a loop runs only if some lane needs it.
    return loop(lambda c: c[0], lambda c: (jnp.array(False), change(c[1])), (condition, state))[1]


def select(condition: Array, if_true: State, if_false: State) -> State:
    """One of two trees."""
    if namespace(condition) is np:
        return if_true if condition else if_false
    return optax.tree.where(condition, if_true, if_false)


def put(array: Array, index: Any, value: Array) -> Array:
    """The array with `array[index] = value`. The old array must not be used again."""
    if namespace(array) is jnp:
        return array.at[index].set(value)
    array[index] = value
    return array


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
        packed = get_lapack_funcs("geqrf", [matrix])(matrix[:, chosen], lwork=32 * len(chosen))[0]
        basis[np.ix_(chosen, chosen)] = triangular_inverse(np.triu(packed[: len(chosen)]))
    return basis

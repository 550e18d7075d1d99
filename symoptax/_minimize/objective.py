"""The caller's loss as a function of one real vector, and its compiled derivatives.

Values and gradients always come from the whole data, so the loss may have any form. Samples of
the rows serve only to estimate curvature and noise.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from symoptax._core.trees import Tree
from symoptax._gradients.full_gradient import scalar_loss
from symoptax._minimize.backend import Array, namespace, standard_arithmetic
from symoptax._minimize.inputs import Template
from symoptax._minimize.sparse import SparseMatrix

_NO_DERIVATIVE = ValueError, TypeError, NotImplementedError  # As of a callback, or a while loop.
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
# The numbers in one activation of a block of Hessian products: a CPU's cache, or 0.25 GB.
_CPU_BLOCK, _ACCELERATOR_BLOCK = 2**21, 2**26
_DATA_PER_BLOCK = 16  # Beside large data a block may be larger, up to this fraction of it.


def is_sparse(node: Any) -> bool:
    """An `is_leaf` that stops at a sparse matrix."""
    return isinstance(node, SparseMatrix)


def _stratified_rows(size: int, count: int) -> np.ndarray:
    """One row from each of `count` strata, at uneven offsets in case the data is periodic."""
    edges = np.arange(count + 1) * size // count
    offsets = np.arange(1, count + 1) * _GOLDEN_RATIO % 1 * np.diff(edges)
    return (edges[:-1] + offsets).astype(np.int32)


def _compiled(*static: str) -> Callable[[Callable], Callable]:
    """Compiles a method. For a NumPy x it returns NumPy arrays."""

    def decorate(method: Callable) -> Callable:
        jitted = jax.jit(standard_arithmetic()(method), static_argnames=static)

        @functools.wraps(method)
        def call(objective: "Objective", x: Array, *args: Any, **kwargs: Any) -> Any:
            result = jitted(objective, x, *args, **kwargs)
            if namespace(x) is np:
                return jax.tree.map(np.asarray, result)
            return jax.lax.stop_gradient(result)  # The solution is differentiated implicitly.

        return call

    return decorate


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Objective:
    """`loss_fn(params, data, *args)` for data of `size` rows."""

    template: Template
    data: Tree
    args: tuple
    loss_fn: Callable[..., jax.Array] = dataclasses.field(metadata={"static": True})
    size: int = dataclasses.field(metadata={"static": True})
    eps: float = dataclasses.field(metadata={"static": True})

    def take(self, rows: Array) -> Tree:
        """Some rows of the data."""

        def take(leaf: Any) -> Any:
            if is_sparse(leaf):
                return leaf.take(rows)
            return leaf.at[rows].get(mode="promise_in_bounds") if np.ndim(leaf) else leaf

        return jax.tree.map(take, self.data, is_leaf=is_sparse)

    def loss(self, x: jax.Array, batch: Tree) -> jax.Array:
        """The loss on a batch."""
        params = self.template.rebuild(self.template.arrays_at(x))
        return scalar_loss(self.loss_fn(params, batch, *self.args)).astype(x.dtype)

    def _sample(self, rows: int) -> Tree:
        return self.data if rows == self.size else self.take(_stratified_rows(self.size, rows))

    @functools.partial(jax.jit, static_argnames="rows")
    @standard_arithmetic()
    def _sample_loss(self, x: jax.Array, rows: int) -> jax.Array:
        return self.loss(x, self._sample(rows))

    def accepts(self, x: Array, rows: int) -> bool:
        """Whether the loss runs on this many rows. One that closes over a column does not."""
        try:
            Objective._sample_loss.trace(self, x, rows=rows)
        except Exception:  # The loss ran on the whole data, so the number of rows is the cause.
            return False
        return True

    @jax.jit
    @standard_arithmetic()
    def value_and_grad(self, x: jax.Array) -> jax.Array:
        """The gradient on the whole data, with the loss as a last entry to save a transfer."""
        value, grad = jax.value_and_grad(self.loss)(x, self.data)
        return jnp.append(grad, value)

    @_compiled("rows")
    def hessian_times(self, x: jax.Array, directions: jax.Array, rows: int) -> jax.Array:
        """The products of each row of `directions` with the Hessian on a sample of the data."""
        gradient = functools.partial(jax.grad(self.loss), batch=self._sample(rows))
        try:  # Reverse mode twice, since `odeint` and `custom_vjp` have no forward mode.
            pullback = jax.vjp(gradient, x)[1]
            block_size = self._block_size(pullback, x)
        except _NO_DERIVATIVE:
            return jax.lax.map(functools.partial(self._central_difference, gradient, x), directions)
        blocks = math.ceil(len(directions) / block_size)
        # Equal blocks, so that the loss is compiled once.
        padded = jnp.pad(directions, ((0, -len(directions) % blocks), (0, 0)))
        products = jax.lax.map(jax.vmap(pullback), padded.reshape(blocks, -1, len(x)))[0]
        return products.reshape(padded.shape)[: len(directions)]

    def _block_size(self, product: Callable, x: jax.Array) -> int:
        """How many Hessian products to take at once, from the largest array that one makes."""
        equations = jax.make_jaxpr(product)(x).eqns
        activation = max([len(x), *(v.aval.size for e in equations for v in e.outvars)])
        block = _CPU_BLOCK if jax.default_backend() == "cpu" else _ACCELERATOR_BLOCK
        numbers = sum(np.size(leaf) for leaf in jax.tree.leaves(self.data))
        return max(1, max(block, numbers // _DATA_PER_BLOCK) // activation)

    def _central_difference(
        self, gradient: Callable, x: jax.Array, direction: jax.Array
    ) -> jax.Array:
        """Hv ≈ (g(x + hv) - g(x - hv)) / 2h. A relative step of ∛eps makes the error least."""
        step = self.eps ** (1 / 3) / jnp.max(jnp.abs(direction) / jnp.maximum(jnp.abs(x), 1))
        return (gradient(x + step * direction) - gradient(x - step * direction)) / (2 * step)

    @_compiled()
    def slope_along(self, x: jax.Array, direction: jax.Array) -> jax.Array:
        """gᵀv as forward mode would sum it, by transposing the pullback."""
        pullback = jax.vjp(functools.partial(self.loss, batch=self.data), x)[1]
        try:
            return jax.grad(lambda weight: pullback(weight)[0] @ direction)(jnp.ones_like(x[0]))
        except _NO_DERIVATIVE:
            return jnp.zeros_like(x[0])

    @_compiled()
    def largest_offset(self, x: jax.Array, rows: jax.Array) -> jax.Array:
        """Among the dense columns that vary on some rows, the largest ratio of size to spread."""

        def offset(leaf: jax.Array) -> jax.Array:
            values = jnp.abs(leaf).astype(x.dtype)
            spread = jnp.ptp(values, 0)
            return jnp.where(spread > 0, values[0] / spread, 0).max(initial=0)

        leaves = jax.tree.leaves(self.take(rows), is_leaf=is_sparse)
        tables = [leaf for leaf in leaves if not is_sparse(leaf) and np.ndim(leaf) > 1]
        return functools.reduce(jnp.maximum, map(offset, tables), jnp.zeros_like(x[0]))

    @_compiled()
    def group_gradients(self, x: jax.Array, groups: jax.Array) -> jax.Array:
        """The gradient on each group of rows, which is a row of indices."""
        return jax.vmap(lambda rows: jax.grad(self.loss)(x, self.take(rows)))(groups)

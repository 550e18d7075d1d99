"""A loss over a data set, as a function of one real vector."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from symoptax._core.trees import Tree
from symoptax._gradients.full_gradient import count_examples

# Large enough to amortise a loop's overhead, small enough to stay in cache between the forward
# and the backward pass, and to bound the memory that activations take.
_CHUNK_NUMBERS = 2**17
_CHUNK_ROWS = 256, 2048


class FiniteSum(NamedTuple):
    """`loss(x, batch)` is the mean over a batch of the rows of `data`."""

    loss: Callable[[jax.Array, Tree], jax.Array]
    data: Tree

    @property
    def size(self) -> int:
        return count_examples(self.data)

    @property
    def numbers(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.data))

    def _select(self, select: Callable[[jax.Array], jax.Array]) -> Tree:
        return jax.tree.map(lambda leaf: select(leaf) if leaf.ndim else leaf, self.data)

    def value_and_grad(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The loss and gradient with every example counted once."""
        fewest, most = _CHUNK_ROWS
        rows = min(self.size, most, max(fewest, _CHUNK_NUMBERS * self.size // self.numbers))
        chunks, rest = divmod(self.size, rows)

        def share(rows: int, start: jax.Array | int) -> jax.Array:
            chunk = self._select(lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, start, rows))
            value, grad = jax.value_and_grad(self.loss)(x, chunk)
            return jnp.append(grad, value) * (rows / self.size)

        def add(
            index: jax.Array, carry: tuple[jax.Array, jax.Array]
        ) -> tuple[jax.Array, jax.Array]:
            total, lost = carry  # Kahan's sum, so that the error does not grow with the data.
            term = share(rows, index * rows) - lost
            return total + term, (total + term - total) - term

        zeros = jnp.zeros(len(x) + 1, x.dtype)
        first = share(rest, chunks * rows) if rest else zeros
        total, _ = jax.lax.fori_loop(0, chunks, add, (first, zeros))
        return total[-1], total[:-1]

    def batches(self, size: int, noise: jax.Array) -> Callable[[jax.Array], Tree]:
        """A random partition of the data, as a function from an index to a batch.

        Each batch takes one row from each of `size` runs of neighbouring rows, so sorted data
        does no harm, and nothing is shuffled or copied. The rows left over change with `noise`,
        which holds random integers, and so each row is equally likely to be in any batch.
        """
        count = self.size // size
        starts = noise[-1] % self.size + count * jnp.arange(size, dtype=noise.dtype)

        def batch(index: jax.Array) -> Tree:
            rows = (starts + (noise[:size] + index.astype(noise.dtype)) % count) % self.size
            return self._select(lambda leaf: leaf.at[rows].get(mode="promise_in_bounds"))

        return batch

    def hessian_product(self, x: jax.Array, batch: Tree, direction: jax.Array) -> jax.Array:
        return jax.jvp(lambda x: jax.grad(self.loss)(x, batch), (x,), (direction,))[1]

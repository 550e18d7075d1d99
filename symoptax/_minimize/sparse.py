"""The form in which a loss receives a SciPy sparse matrix."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# A CPU is quickest on blocks of entries that stay in its cache. An accelerator wants long ones.
_CPU_BLOCK, _ACCELERATOR_BLOCK = 2**13, 2**22
_INTERLEAVING = 8  # Neighbouring entries add to one row, so they are set this far apart.
_UNCHECKED: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(
    shape: tuple[int, int], rows: jax.Array, columns: jax.Array, values: jax.Array, dense: jax.Array
) -> jax.Array:
    """The product with a dense array, a block of entries at a time."""

    def add(total: jax.Array, block: tuple[jax.Array, jax.Array, jax.Array]) -> tuple:
        rows, columns, values = block
        weights = values.astype(dense.dtype).reshape(-1, *[1] * (dense.ndim - 1))
        return total.at[rows].add(weights * dense.at[columns].get(**_UNCHECKED), **_UNCHECKED), None

    zeros = jnp.zeros((shape[0], *dense.shape[1:]), dense.dtype)
    return jax.lax.scan(add, zeros, (rows, columns, values))[0]


def _product_forward(shape: tuple[int, int], *arrays: jax.Array) -> tuple:
    *entries, _ = arrays
    return _product(shape, *arrays), entries


def _product_backward(shape: tuple[int, int], entries: list, cotangent: jax.Array) -> tuple:
    """The product with the transpose. JAX's own would make a whole dense vector for each block."""
    rows, columns, values = entries
    return None, None, None, _product(shape[::-1], columns, rows, values, cotangent)


_product.defvjp(_product_forward, _product_backward)


def _in_blocks(entries: np.ndarray) -> np.ndarray:
    """Pads to (blocks, length), with neighbours set apart so that no sum waits on the last."""
    longest = _CPU_BLOCK if jax.default_backend() == "cpu" else _ACCELERATOR_BLOCK
    blocks = max(1, math.ceil(len(entries) / longest))
    run = max(1, math.ceil(len(entries) / (blocks * _INTERLEAVING)))
    padded = np.pad(entries, (0, blocks * _INTERLEAVING * run - len(entries)))
    return padded.reshape(blocks, _INTERLEAVING, run).transpose(0, 2, 1).reshape(blocks, -1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SparseMatrix:
    """A matrix that offers `x @ w`, `x.dot(w)`, `x.shape` and `len(x)`.

    Attributes:
        rows: The row of each entry, in blocks.
        columns: The column of each entry, in blocks.
        values: The value of each entry, in blocks.
        starts: Where each row starts among the entries, in their order before blocking.
        shape: The numbers of rows and of columns.
        capacities: Entry k is the most entries that any 2ᵏ rows hold.
    """

    rows: Any
    columns: Any
    values: Any
    starts: Any
    shape: tuple[int, int] = dataclasses.field(metadata={"static": True})
    capacities: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    ndim = 2

    @classmethod
    def from_scipy(cls, matrix: Any) -> "SparseMatrix":
        """Converts a matrix in any of SciPy's formats."""
        matrix = matrix.tocsr()
        lengths = np.diff(matrix.indptr)
        rows = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
        longest_first = np.sort(lengths)[::-1]
        capacities = (longest_first[: 2**k].sum() for k in range(len(lengths).bit_length() + 1))
        values = matrix.data.astype(np.result_type(matrix.dtype, np.float32), copy=False)
        return cls(
            _in_blocks(rows),
            _in_blocks(matrix.indices.astype(np.int32, copy=False)),
            _in_blocks(values),
            matrix.indptr.astype(np.int32),
            matrix.shape,
            tuple(map(int, capacities)),
        )

    def __len__(self) -> int:
        return self.shape[0]

    def __matmul__(self, dense: jax.typing.ArrayLike) -> jax.Array:
        dense = jnp.asarray(dense)
        if dense.ndim not in (1, 2) or len(dense) != self.shape[1]:
            raise TypeError(
                f"A sparse matrix of shape {self.shape} needs a vector or a matrix of "
                f"{self.shape[1]} rows to its right, but got shape {dense.shape}."
            )
        dense = dense.astype(jnp.result_type(dense, self.values))
        return _product(self.shape, self.rows, self.columns, self.values, dense)

    dot = __matmul__

    def take(self, chosen: jax.Array) -> "SparseMatrix":
        """The matrix of some distinct rows, which cannot be sampled again.

        Shapes must be static, so it has slots for the longest rows, and zeros in those left over.
        """
        slots = jnp.arange(self.capacities[(len(chosen) - 1).bit_length()], dtype=jnp.int32)
        starts, stops = self.starts.at[jnp.stack([chosen, chosen + 1])].get(**_UNCHECKED)
        ends = jnp.cumsum(stops - starts)
        rows, filled = jnp.searchsorted(ends[:-1], slots, side="right"), slots < ends[-1]
        index = self._blocked_index(jnp.where(filled, (stops - ends)[rows] + slots, 0))
        return SparseMatrix(
            rows=rows[None],
            columns=self.columns.at[index].get(**_UNCHECKED)[None],
            values=jnp.where(filled, self.values.at[index].get(**_UNCHECKED), 0)[None],
            starts=None,
            shape=(len(chosen), self.shape[1]),
            capacities=(),
        )

    def _blocked_index(self, entries: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Where `_in_blocks` put these entries."""
        blocks, length = self.values.shape
        shape = blocks, _INTERLEAVING, length // _INTERLEAVING
        block, strand, step = jnp.unravel_index(entries, shape)
        return block, step * _INTERLEAVING + strand

"""The form in which a loss receives a SciPy sparse matrix."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# A CPU is quickest on blocks of entries that stay in its cache. An accelerator wants long ones.
_CPU_BLOCK, _ACCELERATOR_BLOCK = 2**13, 2**22
_INTERLEAVING = 8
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


# JAX's own transpose would make a whole dense vector for each block.
_product.defvjp(
    lambda shape, *arrays: (_product(shape, *arrays), arrays[:3]),
    lambda shape, entries, cotangent: (
        *[None] * 3,
        _product(shape[::-1], entries[1], entries[0], entries[2], cotangent),
    ),
)


def _in_blocks(entries: np.ndarray) -> np.ndarray:
    """Pads to (blocks, length), with neighbours set apart so that no sum waits on the last."""
    longest = _CPU_BLOCK if jax.default_backend() == "cpu" else _ACCELERATOR_BLOCK
    blocks = max(1, -(-len(entries) // longest))
    run = max(1, -(-len(entries) // (blocks * _INTERLEAVING)))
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
        """The matrix of some distinct rows, which cannot be sampled again."""
        capacity = self.capacities[(len(chosen) - 1).bit_length()]
        starts, stops = self.starts.at[jnp.stack([chosen, chosen + 1])].get(**_UNCHECKED)
        ends, slots = jnp.cumsum(stops - starts), jnp.arange(capacity, dtype=jnp.int32)
        rows = jnp.searchsorted(ends[:-1], slots, side="right")
        places = jnp.where(slots < ends[-1], (stops - ends)[rows] + slots, 0)
        run = self.values.shape[1] // _INTERLEAVING
        # Undoes `_in_blocks`.
        block, strand, step = jnp.unravel_index(places, (len(self.values), _INTERLEAVING, run))
        index = block, step * _INTERLEAVING + strand
        values = jnp.where(slots < ends[-1], self.values.at[index].get(**_UNCHECKED), 0)
        columns = self.columns.at[index].get(**_UNCHECKED)
        shape = len(chosen), self.shape[1]
        return SparseMatrix(rows[None], columns[None], values[None], None, shape, ())

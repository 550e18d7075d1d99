"""Brings data and parameters, as people pass them, to arrays on the device."""

import dataclasses
import functools
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from symoptax._core import trees
from symoptax._core.trees import Tree
from symoptax._minimize.sparse import SparseMatrix

_ALIGNMENT = 64  # XLA uses host memory in place only at multiples of this many bytes.
_PIECE = 2**25  # Bytes. More is copied by several threads, since fresh pages are slow to map.
_ROWS_INSPECTED = 64  # Enough to see a column's spread, at no cost beside the copy.
_FEWEST_LEVELS = 128  # A column that spans fewer rounding steps has lost what it said.
_NUMERIC, _TEXT_OR_TIME = "biufc", "SUTMm"  # Values of `dtype.kind`.
_FLOAT32_EPS = 2.0**-23


def _not_numeric(name: str, example: Any) -> TypeError:
    return TypeError(
        f"{name} must hold numbers, but holds values such as {example!r}. Encode strings and "
        "categories, as `pandas.get_dummies` does, and turn dates into numbers."
    )


def _from_table(name: str, table: Any) -> np.ndarray:
    """A DataFrame's or a Series's values. Nullable and mixed columns become floats."""
    if table.ndim == 2 and (values := table.dtypes.to_numpy()).size:
        if not all(isinstance(dtype, np.dtype) and dtype.kind in _NUMERIC for dtype in values):
            columns = [_to_numpy(f"Column {key!r} of {name}", part) for key, part in table.items()]
            return np.stack(columns).T
        return table.to_numpy(np.result_type(*set(values)))
    if table.dtype.kind in _NUMERIC and table.hasnans:
        return table.to_numpy(float, na_value=np.nan)
    return table.to_numpy()


def _to_numpy(name: str, leaf: Any) -> np.ndarray:
    """A numeric NumPy array, with NaN for a missing value."""
    array = _from_table(name, leaf) if hasattr(leaf, "iloc") else np.asarray(leaf)
    if isinstance(leaf, np.ma.MaskedArray) and leaf.mask.any():
        return np.ma.filled(leaf.astype(float), np.nan)
    if array.dtype.kind == "O":
        for value in array.flat:
            if not isinstance(value, int | float | np.number | np.bool_ | None):
                raise _not_numeric(name, value)
        return array.astype(float)
    if array.dtype.kind in _TEXT_OR_TIME:
        raise _not_numeric(name, array.flat[0] if array.size else array.dtype)
    return array


def _working_dtype(array: np.ndarray) -> np.dtype:
    """JAX's type for an array, or a float if its integers are too large for that."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype != array.dtype and dtype.kind in "iu" and array.size:
        limits = np.iinfo(dtype)
        if array.min() < limits.min or array.max() > limits.max:  # JAX would wrap them around.
            return jax.dtypes.canonicalize_dtype(float)
    return dtype


def _to_device(array: np.ndarray) -> jax.Array:
    """Converts and aligns in one copy, which takes a third of the time of JAX's own."""
    dtype = _working_dtype(array)
    length = array.size * dtype.itemsize
    memory = np.empty(length + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    aligned = memory[start : start + length].view(dtype).reshape(array.shape)
    copy = functools.partial(np.copyto, casting="unsafe")
    if length < _PIECE:
        copy(aligned, array)
    else:
        pieces = length // _PIECE + 1
        with ThreadPoolExecutor() as pool:
            list(pool.map(copy, np.array_split(aligned, pieces), np.array_split(array, pieces)))
    return jax.device_put(aligned)


def _is_rounded_away(array: np.ndarray) -> bool:
    """Whether a column varies, but by so little beside its size that rounding hides how."""
    dtype = _working_dtype(array)
    if dtype != np.float32 or not array.ndim or not array.size:
        return False
    rows = array[:: math.ceil(len(array) / _ROWS_INSPECTED)]
    high, low = rows.max(0).astype(float), rows.min(0).astype(float)
    with np.errstate(invalid="ignore"):
        spread, size = high - low, np.abs(high)
    varies = spread > _FEWEST_LEVELS * np.finfo(float).eps * size
    return bool(np.any(varies & (spread < _FEWEST_LEVELS * np.finfo(dtype).eps * size)))


def _is_column(node: Any) -> bool:
    """Whether a list holds values, or rows of values, and not arrays."""
    if not isinstance(node, list) or not node:
        return False
    first = node[0]
    if isinstance(first, list | tuple):
        alike = all(isinstance(row, list | tuple) and len(row) == len(first) for row in node)
        return alike and all(_is_column(list(row)) and np.ndim(row[0]) == 0 for row in node[:2])
    return all(value is None or np.isscalar(value) for value in (first, node[-1]))


def to_arrays(name: str, tree: Tree, *, lists_are_columns: bool = False) -> tuple[Tree, bool]:
    """Returns the tree on the device, and whether float32 has rounded a column away."""
    rounded_away = []

    def convert(path: Any, leaf: Any) -> Any:
        if isinstance(leaf, jax.Array | int | float | complex):
            return leaf
        if scipy.sparse.issparse(leaf):
            return jax.tree.map(_to_device, SparseMatrix.from_scipy(leaf))
        array = _to_numpy(f"`{name}{jax.tree_util.keystr(path)}`", leaf)
        rounded_away.append(_is_rounded_away(array))
        return _to_device(array)

    is_leaf = _is_column if lists_are_columns else None
    return jax.tree.map_with_path(convert, tree, is_leaf=is_leaf), any(rounded_away)


def to_vector(tree: Tree) -> jax.Array:
    """The real coordinates x of the leaves that train."""
    return trees.real_coordinates(tree)[0]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Template:
    """Parameters as an argument of `jit`: arrays apart from the rest, such as activations."""

    arrays: list[Any]
    others: tuple[Any, ...] = dataclasses.field(metadata={"static": True})
    structure: Any = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, params: Tree) -> "Template":
        """Splits the parameters. A Python integer, such as the 0 of `b=0`, becomes a float."""

        def as_array(leaf: Any) -> Any:
            if type(leaf) is int:
                return float(leaf)
            if isinstance(leaf, jax.Array) and leaf.weak_type and leaf.dtype.kind == "i":
                return leaf * 1.0  # What `jit` makes of a Python integer.
            if hasattr(leaf, "iloc"):
                return _to_numpy("`params`", leaf)
            return leaf if isinstance(leaf, float | complex) or hasattr(leaf, "dtype") else None

        leaves, structure = jax.tree.flatten(params)
        arrays = [as_array(leaf) for leaf in leaves]
        if not any(trees.can_train(array) and np.size(array) for array in arrays):
            raise ValueError(
                "`params` has no floating-point leaf to optimise. Convert it to floats."
            )
        others = tuple(
            x if array is None else None for x, array in zip(leaves, arrays, strict=True)
        )
        return cls(arrays, others, structure)

    @property
    def eps(self) -> float:
        """The relative rounding of the coarsest leaf, once it is in at least float32."""
        dtypes = [jnp.result_type(array) for array in self.arrays if trees.can_train(array)]
        return min(max(float(jnp.finfo(dtype).eps) for dtype in dtypes), _FLOAT32_EPS)

    def _trainable_arrays(self, x: jax.Array) -> list[Any]:
        _, unravel = trees.real_coordinates(self.arrays)
        return unravel(x)

    def arrays_at(self, x: jax.Array) -> list[Any]:
        """The arrays whose real coordinates are x."""
        moved = self._trainable_arrays(x)
        return [old if new is None else new for new, old in zip(moved, self.arrays, strict=True)]

    def trainable_at(self, x: jax.Array) -> Tree:
        """The tree that an optimizer sees: the caller's, with None for what does not train."""
        return self.structure.unflatten(self._trainable_arrays(x))

    def rebuild(self, arrays: list[Any]) -> Tree:
        """The parameters that hold these arrays."""
        pairs = zip(arrays, self.others, strict=True)
        return self.structure.unflatten([other if x is None else x for x, other in pairs])

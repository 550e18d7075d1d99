"""Guesses which axes of a weight make its matrix.

A wrong guess costs some preconditioning and nothing more, since no step size depends on it.
"""

import math

Shape = tuple[int, ...]
Axes = tuple[int, ...]

_MOST_CONVOLUTION_INPUTS = 4096
_SHORTEST_HEAD = 8  # Tells a head from a convolution's window.
_HEAD_OUTPUTS = {"out", "o", "wo", "o_proj", "out_proj", "proj"}


def without_trailing_ones(shape: Shape) -> Shape:
    """Equinox pads the bias of a convolution so that it broadcasts."""
    return without_trailing_ones(shape[:-1]) if len(shape) > 1 and shape[-1] == 1 else shape


def _splits_by_bias(shape: Shape, bias: Shape) -> list[tuple[int, int]]:
    """A bias has its kernel's stack and output axes, and so shows which are the input axes."""
    inputs = len(shape) - len(bias)
    outputs_last = [
        (n, inputs) for n in range(len(bias)) if shape[:n] + shape[n + inputs :] == bias
    ]
    bias = without_trailing_ones(bias)
    outputs_first = [(len(bias) - 1, 1)] if bias and shape[: len(bias)] == bias else []
    found = outputs_last * (inputs > 0) + outputs_first
    return [(stack, rows) for stack, rows in found if stack + rows < len(shape)]


def _splits_by_shape(shape: Shape, words: list[str]) -> list[tuple[int, int]]:
    """The readings as attention heads or as a convolution, the likeliest first."""
    ndim, found = len(shape), []
    if _HEAD_OUTPUTS & set(words) and shape[-3] * shape[-2] == shape[-1]:
        found.append((ndim - 3, 2))
    for axis in range(ndim - 2):  # Features to heads: all of them, a group, or three fused.
        heads = math.prod(shape[axis + 1 :])
        if shape[-1] >= _SHORTEST_HEAD and (shape[axis] % heads == 0 or heads == 3 * shape[axis]):
            found.append((axis, 1))
    windows = []
    for size in range(min(3, ndim - 2), 1, -1):  # Equal sides, as Flax or PyTorch orders them.
        stack = ndim - size - 2
        if len(set(shape[stack:-2])) == 1:
            windows.append((shape[stack], math.prod(shape[stack:-1]), (stack, size + 1)))
        if len(set(shape[-size:])) == 1:
            windows.append((shape[-1], math.prod(shape[stack + 1 :]), (stack, 1)))
    if not windows and any("conv" in word for word in words):
        found.append((0, ndim - 1 if shape[0] < shape[-1] else 1))
    windows.sort(key=lambda window: window[0])
    return found + [split for _, inputs, split in windows if inputs <= _MOST_CONVOLUTION_INPUTS]


def view(shape: Shape, words: list[str], bias: Shape | None) -> tuple[int | Axes, int | Axes]:
    """The `stack` and `rows` of a route, for a leaf of two or more axes.

    Args:
        shape: The leaf's shape.
        words: The names of its module and of itself, in lower case.
        bias: The shape of the bias beside it, if there is one.
    """
    if len(shape) == 2:
        return 0, 1
    by_shape = _splits_by_shape(shape, words)
    by_bias = [] if bias is None else _splits_by_bias(shape, bias)
    if splits := [split for split in by_shape if split in by_bias] + by_bias + by_shape:
        return splits[0]
    # With nothing to go by, the two longest axes are the matrix.
    *stack, first, second = sorted(range(len(shape)), key=shape.__getitem__)
    if min(first, second) == len(stack):
        return len(stack), 1
    return tuple(sorted(stack)), (min(first, second),)

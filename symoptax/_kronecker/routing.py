"""Decides, from a weight's name and shape, how the Kronecker mass views it."""

import math
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import jax
import numpy as np

from symoptax._core import trees
from symoptax._core.trees import Tree

Shape = tuple[int, ...]

_VECTOR_NAMES = {"bias", "b", "scale", "offset", "gamma", "beta"}
_QUERIES_AND_KEYS = {"query", "key", "q", "k", "q_proj", "k_proj"}
_HEAD_INPUTS = _QUERIES_AND_KEYS | {"value", "v", "v_proj"}
_HEAD_OUTPUTS = {"out", "o", "o_proj", "out_proj"}
_LONGEST_DENSE = 4096
_SHORT_TABLE = 256  # A batch reaches too few rows of a longer one to fit their factor.
_WIDE = 100
_VECTOR_SPEED = 0.2
_TOP_SPEED = 0.3


class Route(NamedTuple):
    """How the Kronecker mass treats one leaf. Its axes are, in order: stack, rows, columns.

    Attributes:
        stack: How many leading axes index separate layers, as `scan` makes them.
        rows: How many of the next axes are the matrix's rows. With 0 the leaf is not a matrix,
            and each entry has a mass of its own.
        speed: The root mean square of a matrix's step at a learning rate of 1, or of a vector's
            under a steady gradient.
        dense: Whether the rows, and the columns, have a factor. Those that have none are scaled
            one by one.
        bias: Whether the layer's bias joins the matrix, as the weight of one more input.
    """

    stack: int
    rows: int
    speed: float
    dense: tuple[bool, bool] = (False, False)
    bias: bool = False


Routing = dict[str, Route] | Callable[[str, Shape, Route], Route] | None


class _Layer(NamedTuple):
    stack: int
    rows: int
    inputs: int
    outputs: int


def _fits(length: int) -> bool:
    return 1 < length <= _LONGEST_DENSE


def leaf_name(path: tuple[Any, ...]) -> str:
    """A path such as `encoder/kernel`. NNX adds `.value` at `init` and not at `update`."""
    if path and path[-1] == jax.tree_util.GetAttrKey("value"):
        path = path[:-1]
    return jax.tree_util.keystr(path, simple=True, separator="/") or "root"


def _split_by_bias(shape: Shape, bias: Shape | None) -> list[tuple[int, int]]:
    """A bias has its kernel's stack and output axes, and so shows which are the input axes."""
    if bias is None or not 0 < len(bias) < len(shape):
        return []
    rows = len(shape) - len(bias)
    return [(n, rows) for n in range(len(bias)) if shape[:n] + shape[n + rows :] == bias]


def _split_by_name(shape: Shape, module: str) -> tuple[int, int]:
    if len(shape) > 2:
        first, second, third = shape[-3:]
        if module in _HEAD_INPUTS and first >= second:
            return len(shape) - 3, 1
        if module in _HEAD_OUTPUTS and (first * second == third or second < third):
            return len(shape) - 3, 2
        if len(shape) > 3 and shape[-4] == first and shape[:3] != (first,) * 3:  # A square window.
            return len(shape) - 4, 3
        if "conv" in module or shape[:-2] in ((first,) * 2, (first,) * 3):
            return 0, len(shape) - 1
    return len(shape) - 2, 1


def _names(name: str) -> tuple[str, str]:
    """The name of the leaf's module, and its own."""
    module, leaf = f"/{name}".lower().split("/")[-2:]
    return module, leaf


def input_axis(name: str) -> int:
    """Which axis of a kernel's matrix is the input. Equinox's `weight` puts the output first."""
    return int(_names(name)[1] == "weight")


def bias_of(name: str, leaves: Container[str]) -> str | None:
    """The bias beside a kernel."""
    folder = name[: name.rfind("/") + 1]
    return next((folder + leaf for leaf in ("bias", "b") if folder + leaf in leaves), None)


def _is_norm(name: str) -> bool:
    module, leaf = _names(name)
    return "norm" in module or leaf == "scale"


def _is_embedding(name: str, shape: Shape) -> bool:
    module, leaf = _names(name)
    return len(shape) > 1 and (
        "embed" in (module if leaf == "weight" and len(shape) == 2 else leaf)
    )


def _layer(name: str, shapes: dict[str, Shape]) -> _Layer | None:
    """Reads a leaf as a linear map, if it is one."""
    shape, (module, leaf) = shapes[name], _names(name)
    bias = shapes.get(bias_of(name, shapes) or "")
    if leaf in _VECTOR_NAMES or len(shape) < 2 or math.prod(shape) < 2:
        return None
    if input_axis(name):  # (stack, out, in), or (out, in, window).
        if _is_norm(name) or bias == shape:
            return None
        stack = len(shape) - 2 if bias == shape[:-1] else 0
        return _Layer(stack, 1, math.prod(shape[stack + 1 :]), shape[stack])
    named, fitting = _split_by_name(shape, module), _split_by_bias(shape, bias)
    stack, rows = named if named in fitting or not fitting else fitting[0]
    return _Layer(
        stack, rows, math.prod(shape[stack : stack + rows]), math.prod(shape[stack + rows :])
    )


def _default_routes(shapes: dict[str, Shape]) -> dict[str, Route]:
    tables = {name: shape for name, shape in shapes.items() if _is_embedding(name, shape)}
    layers = {name: _layer(name, shapes) for name in shapes if name not in tables}
    vocabulary = max((math.prod(shape[:-1]) for shape in tables.values()), default=0)
    readouts = [name for name, layer in layers.items() if layer and layer.outputs == vocabulary]
    readout = readouts[0] if len(readouts) == 1 else None
    normed = any(map(_is_norm, shapes))

    def route(name: str) -> Route:
        if name in tables:
            # A table must move slowly if it may be the readout too, or if no norm tames its growth.
            *index, width = tables[name]
            dense = 1 < math.prod(index) <= _SHORT_TABLE, _fits(width)
            return Route(0, len(index), (8 if readout and normed else 3) / math.sqrt(width), dense)
        if (layer := layers[name]) is None:
            return Route(0, 0, _VECTOR_SPEED)
        # At a fixed ratio a whitened step of this size has a fixed spectral norm, and so changes a
        # layer's output by the same amount at any width (Yang, Simon and Bernstein, 2023).
        ratio = layer.outputs / layer.inputs
        gain = max(math.sqrt(ratio), min(1, 4 * ratio))  # A mild narrowing is not a classifier.
        speed = min(gain / math.sqrt(layer.inputs), _TOP_SPEED)
        # In a wide layer the signal fills few directions, so the same size is a longer step.
        # Queries and keys need more care still, since their product can saturate the attention.
        speed *= min(1, math.sqrt(128 / min(layer.inputs, layer.outputs)))
        if _names(name)[0] in _QUERIES_AND_KEYS:
            speed = min(speed, 8 / layer.inputs)
        # The outputs of a wide hidden layer pass one by one through an activation, and gain too
        # little from a dense factor to pay for it.
        hidden = layer.outputs >= max(layer.inputs, _WIDE) and _names(name)[0] not in _HEAD_INPUTS
        if name == readout:
            speed, hidden = min(speed, 4 / layer.inputs), False
        dense = layer.inputs <= _LONGEST_DENSE, _fits(layer.outputs) and not hidden
        sides = dense[::-1] if input_axis(name) else dense
        return Route(layer.stack, layer.rows, speed, sides, bias=dense[0])

    return {name: route(name) for name in shapes}


def _join_biases(routes: dict[str, Route], shapes: dict[str, Shape], free: set[str]) -> dict:
    """Gives each `free` bias to the first kernel that asks for it and fits it."""
    joined = dict(routes)
    for name, route in routes.items():
        if route.bias:
            shape, bias, split = shapes[name], bias_of(name, shapes), route.stack + route.rows
            outputs = shape[:split] if input_axis(name) else shape[: route.stack] + shape[split:]
            if route.rows and bias in free and math.prod(shapes[bias]) == math.prod(outputs):
                free = free - {bias}
                del joined[bias]
            else:
                joined[name] = route._replace(bias=False)
    return joined


def routes(params: Tree, routing: Routing = None) -> dict[str, Route]:
    """The route of each leaf that trains, by name. Print it to see what `ksgd` will do.

    A bias that joins its kernel is not listed. One whose route you change keeps a mass of its own.

    Args:
        params: The parameters, or their shapes from `jax.eval_shape`.
        routing: Overrides: routes by name, or a function `(name, shape, route) -> route`.

    Examples:
        >>> import jax.numpy as jnp, symoptax
        >>> params = {"query": {"kernel": jnp.zeros((64, 4, 16)), "bias": jnp.zeros((4, 16))}}
        >>> for name, route in symoptax.kinetic.routes(params).items():
        ...     print(name, route)
        query/kernel Route(stack=0, rows=1, speed=0.125, dense=(True, True), bias=True)
    """
    leaves = [pair for pair in jax.tree.leaves_with_path(params) if trees.can_train(pair[1])]
    shapes = {leaf_name(path): np.shape(leaf) for path, leaf in leaves}
    if len(shapes) < len(leaves):
        raise ValueError("Two parameters have the same path when joined by '/'. Rename one.")
    chosen = defaults = _default_routes(shapes)
    if callable(routing):
        chosen = {name: routing(name, shapes[name], route) for name, route in chosen.items()}
    elif routing is not None:
        if unknown := routing.keys() - chosen.keys():
            raise ValueError(
                f"`routing` names {sorted(unknown)}, but the leaves are {list(chosen)}."
            )
        chosen = chosen | routing
    for name, route in chosen.items():
        fits = isinstance(route, Route) and min(route.stack, route.rows) >= 0
        if not fits or route.stack + route.rows > len(shapes[name]):
            raise ValueError(
                f"{name} has shape {shapes[name]}, so it needs a `Route` whose `stack` and `rows` "
                f"add up to at most {len(shapes[name])}, but has {route!r}."
            )
    untouched = {name for name, route in chosen.items() if route is defaults[name]}
    return _join_biases(chosen, shapes, untouched)

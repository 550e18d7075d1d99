"""How the Kronecker mass treats each leaf: as which matrices, and with which factors."""

import functools
import math
import re
from collections.abc import Callable, Container
from typing import NamedTuple

import jax
import numpy as np

from symoptax._core import trees
from symoptax._core.trees import Tree
from symoptax._kronecker.tiles import Tiles, are_affordable, even_piece, tile_shapes
from symoptax._kronecker.views import Axes, Shape, view, without_trailing_ones

# A side gets factors if it is short, is not far longer than the other, or is known to hold inputs.
# The rest are mostly vocabularies and hidden units, which train as well scaled one by one.
_SHORT_SIDE, _LARGEST_ASPECT = 1024, 2
_THIN_SIDE = 8  # Even square tiles of a shorter side have masses that are far larger than they are.
_BIAS_NAMES = ("bias", "b")


class Route(NamedTuple):
    """How the Kronecker mass treats one leaf. The axes that it does not name are the columns.

    Attributes:
        stack: The axes that index separate layers: a tuple, or how many of the first axes.
        rows: The axes that are the matrix's rows: a tuple, or how many of the first other axes.
            With none the leaf is not a matrix, and each entry has a mass of its own.
        speed: The root mean square of the step at a learning rate of 1, in place of the step size
            that `ksgd` would find.
        dense: Whether the rows, and the columns, have a factor. Those that have none are scaled
            one by one.
        bias: Whether the layer's bias joins the matrix, as the weight of one more input.
        tile: The most rows and columns in one of the pieces that the matrix is cut into, each with
            factors of its own. By default it suits the size of the model.

    Examples:
        Twelve layers that are stacked on the last axis:

        >>> import numpy as np, symoptax
        >>> layers = symoptax.kinetic.Route(stack=(2,), rows=(0,), dense=(True, True))
        >>> print(symoptax.kinetic.routes({"w": np.zeros((8, 4, 12))}, {"w": layers})["w"].tile)
        (8, 4)
    """

    stack: int | Axes
    rows: int | Axes
    speed: float | None = None
    dense: tuple[bool, bool] = (False, False)
    bias: bool = False
    tile: tuple[int, int] | None = None


Routing = dict[str, Route] | Callable[[str, Shape, Route], Route] | None


def axes_of(route: Route, ndim: int) -> tuple[Axes, Axes, Axes]:
    """The stack, row and column axes."""

    def take(wanted: int | Axes, free: Axes) -> tuple[Axes, Axes]:
        if isinstance(wanted, int | np.integer):
            taken, count = free[: max(wanted, 0)], wanted
        else:
            taken = tuple(axis + ndim * (axis < 0) for axis in wanted)
            count = len(taken)
        if len(set(taken) & set(free)) != count:
            raise ValueError(f"`stack` and `rows` must name different axes among {ndim}")
        return taken, tuple(axis for axis in free if axis not in taken)

    stack, others = take(route.stack, tuple(range(ndim)))
    return stack, *take(route.rows, others)


def sides_of(route: Route, shape: Shape) -> tuple[Shape, ...]:
    """The shapes of the stack, the rows and the columns."""
    return tuple(tuple(shape[axis] for axis in axes) for axes in axes_of(route, len(shape)))


def _words(name: str) -> list[str]:
    """The name of the leaf's module, and its own."""
    return re.split("[/.]", name.lower())[-2:]


def bias_of(name: str, leaves: Container[str]) -> str | None:
    """The bias beside a kernel."""
    folder = re.sub("[^/.]*$", "", name)
    beside = (folder + leaf for leaf in _BIAS_NAMES)
    return next((bias for bias in beside if bias in leaves and bias != name), None)


def input_side(name: str, route: Route, shapes: dict[str, Shape]) -> int | None:
    """The side of a matrix that its bias extends: 0 for the rows, 1 for the columns, or None."""
    bias = bias_of(name, shapes)
    if bias is None or not route.rows:
        return None
    stack, *sides = sides_of(route, shapes[name])
    wanted = without_trailing_ones(shapes[bias])
    fitting = [s for s in (0, 1) if without_trailing_ones(stack + sides[1 - s]) == wanted]
    # Where a square matrix leaves it open, a `weight` has its outputs first, as in PyTorch.
    choose = max if _words(name)[-1].startswith("weight") else min
    return choose(fitting, default=None)


def _is_bias(name: str, shapes: dict[str, Shape]) -> bool:
    """A `b` may be a matrix, as in LoRA. A bias has fewer axes than its kernel."""
    if (word := _words(name)[-1]) != "b":
        return word == "bias"
    axes = len(without_trailing_ones(shapes[name]))
    return any(len(shapes[x]) > axes and bias_of(x, shapes) == name for x in shapes)


def _default_route(name: str, shapes: dict[str, Shape]) -> Route:
    shape = shapes[name]
    if len(shape) < 2 or not math.prod(shape) or _is_bias(name, shapes):
        return Route(0, 0)
    route = Route(*view(shape, _words(name), shapes.get(bias_of(name, shapes) or "")))
    sides, inputs = sides_of(route, shape)[1:], input_side(name, route, shapes)

    def has_factor(side: int) -> bool:
        length, other = math.prod(sides[side]), math.prod(sides[1 - side])
        has_window = len(sides[side]) > 2
        is_input = (side == inputs or has_window) and other > 1
        return length > 1 and (is_input or length <= max(_SHORT_SIDE, _LARGEST_ASPECT * other))

    if not any(dense := (has_factor(0), has_factor(1))):
        return Route(0, 0)
    return route._replace(dense=dense, bias=inputs is not None and dense[inputs])


@functools.lru_cache  # An eager step asks for them every time.
def _default_routes(shapes: tuple[tuple[str, Shape], ...]) -> dict[str, Route]:
    by_name = dict(shapes)
    found = {name: _default_route(name, by_name) for name in by_name}
    matrices = {name: matrices_of(name, r, by_name) for name, r in found.items() if r.rows}
    if not are_affordable(tuple(matrices.values())):
        for name, matrix in matrices.items():
            rows, columns = matrix.core
            if min(rows, columns) < _THIN_SIDE:  # Only its shorter side keeps a factor.
                dense = 1 < rows < columns, 1 < columns <= rows
                found[name] = (
                    found[name]._replace(dense=dense, bias=False) if any(dense) else Route(0, 0)
                )
    return found


def matrices_of(name: str, route: Route, shapes: dict[str, Shape]) -> Tiles:
    """A leaf's matrices, before they are cut."""
    layers, rows, columns = map(math.prod, sides_of(route, shapes[name]))
    side = input_side(name, route, shapes) if route.bias else None
    return Tiles(layers, (rows, columns), (side == 0, side == 1), (route.dense[0], route.dense[1]))


def _with_tiles(routes: dict[str, Route], shapes: dict[str, Shape]) -> dict[str, Route]:
    found = {name: matrices_of(name, route, shapes) for name, route in routes.items() if route.rows}
    tiled = dict(routes)
    for name, tile in zip(found, tile_shapes(tuple(found.values())), strict=True):
        rows, columns = map(even_piece, found[name].core, routes[name].tile or tile)
        tiled[name] = routes[name]._replace(dense=found[name].dense, tile=(rows, columns))
    return tiled


def _join_biases(routes: dict[str, Route], shapes: dict[str, Shape], free: set[str]) -> dict:
    """Gives each `free` bias to the first kernel that asks for it and fits it."""
    joined = dict(routes)
    for name, route in routes.items():
        if route.bias:
            bias = bias_of(name, shapes)
            if bias in free and input_side(name, route, shapes) is not None:
                free = free - {bias}
                del joined[bias]
            else:
                joined[name] = route._replace(bias=False)
    return joined


def _check(name: str, shape: Shape, route: Route) -> None:
    complaint = f"{name} has shape {shape}, and cannot take the route {route!r}"
    if not isinstance(route, Route):
        raise ValueError(f"{complaint}: it must be a `symoptax.kinetic.Route`.")
    if route.tile is not None and (np.shape(route.tile) != (2,) or min(route.tile) < 1):
        raise ValueError(f"{complaint}: `tile` must be a pair of positive lengths.")
    try:
        axes_of(route, len(shape))
    except ValueError as error:
        raise ValueError(f"{complaint}: {error}.") from None


def routes(params: Tree, routing: Routing = None) -> dict[str, Route]:
    """The route of each leaf that trains, by name. Print it to see how `ksgd` views a model.

    A bias that joins its kernel is not listed. One whose route you change keeps a mass of its own.

    Args:
        params: The parameters, or their shapes from `jax.eval_shape`.
        routing: Overrides: routes by name, or a function `(name, shape, route) -> route`.

    Examples:
        >>> import jax.numpy as jnp, symoptax
        >>> params = {"query": {"kernel": jnp.zeros((64, 4, 16)), "bias": jnp.zeros((4, 16))}}
        >>> symoptax.kinetic.routes(params)["query/kernel"]
        Route(stack=0, rows=1, speed=None, dense=(True, True), bias=True, tile=(64, 64))
    """
    leaves = [pair for pair in jax.tree.leaves_with_path(params) if trees.can_train(pair[1])]
    shapes = {trees.leaf_name(path): np.shape(leaf) for path, leaf in leaves}
    if len(shapes) < len(leaves):
        raise ValueError("Two parameters have the same path when joined by '/'. Rename one.")
    chosen = defaults = _default_routes(tuple(shapes.items()))
    if callable(routing):
        chosen = {name: routing(name, shapes[name], route) for name, route in chosen.items()}
    elif routing is not None:
        if unknown := routing.keys() - chosen.keys():
            raise ValueError(
                f"`routing` names {sorted(unknown)}, but the leaves are {list(chosen)}."
            )
        chosen = chosen | routing
    for name, route in chosen.items():
        _check(name, shapes[name], route)
    chosen = {name: r if math.prod(shapes[name]) else Route(0, 0) for name, r in chosen.items()}
    untouched = {name for name, route in chosen.items() if route == defaults[name]}
    return _with_tiles(_join_biases(chosen, shapes, untouched), shapes)

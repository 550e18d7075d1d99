"""The L1 penalty and the bounds. Between their kinks, on a face, the objective is smooth."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from symoptax._core import trees
from symoptax._minimize.backend import Array, is_traced, namespace
from symoptax._minimize.inputs import Template

# An epoch may free this many coordinates, and as many more as are interior, so the set can double.
_FEWEST_FREED = 32


class Point(NamedTuple):
    """A point, judged on the whole data.

    Attributes:
        x: The parameters.
        loss: The loss, with the L1 penalty.
        grad: The gradient of the caller's loss.
        subgrad: The shortest subgradient of the whole objective. It is zero at a minimum, and is
            `grad` if there is no penalty and no bound.
    """

    x: Array
    loss: Array
    grad: Array
    subgrad: Array

    @property
    def finite(self) -> Array:
        xp = namespace(self.x)
        return xp.isfinite(self.loss) & xp.isfinite(self.grad + self.x).all()


class Face(NamedTuple):
    """The coordinates that may move, and the limits within which none meets a kink."""

    free: Array
    low: Array
    high: Array


class Region(NamedTuple):
    """Each coordinate's L1 weight and bounds."""

    l1: Array
    low: Array
    high: Array

    def point(self, x: Array, loss: Array, grad: Array) -> Point:
        """Adds the penalty and the bounds to the caller's loss and gradient."""
        xp = namespace(x)
        from_right = grad + xp.where(x >= 0, self.l1, -self.l1)
        from_left = grad + xp.where(x > 0, self.l1, -self.l1)
        # A one-sided derivative counts if the loss falls on that side, and no bound is in the way.
        upwards = (x < self.high) * xp.minimum(from_right, 0)
        downwards = (x > self.low) * xp.maximum(from_left, 0)
        return Point(x, loss + self.l1 @ xp.abs(x), grad, subgrad=upwards + downwards)

    def interior(self, x: Array) -> Array:
        """Which coordinates are at neither a bound nor a penalised zero."""
        return (x > self.low) & (x < self.high) & ((x != 0) | (self.l1 == 0))

    def face(self, point: Point, curvatures: Array) -> Face:
        """The face that lies downhill. Only coordinates with the largest gᵢ²/Hᵢᵢ leave their kinks.

        Most of the others would come back, once correlated ones had moved.
        """
        xp, interior = namespace(point.x), self.interior(point.x)
        scores = xp.where(interior, 0, point.subgrad * (point.subgrad / curvatures))
        quota = xp.minimum(_FEWEST_FREED + interior.sum(), len(scores))
        freed = (scores > 0) & (scores >= xp.sort(scores)[len(scores) - quota])
        side = xp.where(point.x == 0, -point.subgrad, point.x) * (self.l1 > 0)
        return Face(
            interior | freed,
            xp.where(side > 0, xp.maximum(self.low, 0), self.low),
            xp.where(side < 0, xp.minimum(self.high, 0), self.high),
        )


def _per_coordinate(name: str, prefix: Any, default: float, template: Template) -> Array:
    """Spreads a number, or a prefix of the parameters' tree, over their real coordinates."""
    places = template.structure.unflatten(range(len(template.arrays)))
    values: dict[int, Any] = {}

    def assign(value: Any, subtree: Any) -> None:
        values.update(dict.fromkeys(jax.tree.leaves(subtree), default if value is None else value))

    def spread(value: Any, leaf: Any) -> Array:
        xp = jnp if is_traced(value) else np
        flat = xp.broadcast_to(xp.asarray(value, float), np.shape(leaf)).ravel()
        if not np.iscomplexobj(leaf):
            return flat
        if xp is jnp or np.any(flat != default):
            raise ValueError("It does not apply to a complex parameter")
        return np.tile(flat, 2)

    try:
        if template.structure.num_nodes == 1:  # For one array, a list is an array too.
            assign(prefix, places)
        else:
            jax.tree.map(assign, prefix, places, is_leaf=trees.is_none)
        leaves = enumerate(template.arrays)
        parts = [spread(values[place], leaf) for place, leaf in leaves if trees.can_train(leaf)]
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"`{name}` must be a number, or a tree like `params` or a prefix of one, whose arrays "
            f"broadcast to the parameters'. {error}"
        ) from error
    return (jnp if any(namespace(part) is jnp for part in parts) else np).concatenate(parts)


def make_region(l1: Any, bounds: Any, template: Template, dtype: np.dtype) -> Region | None:
    """Checks `l1` and `bounds`. It is None if they ask for nothing."""
    if bounds is None and isinstance(l1, int | float) and l1 == 0:
        return None
    if bounds is not None and not (isinstance(bounds, tuple | list) and len(bounds) == 2):
        raise ValueError(f"`bounds` must be a pair, such as `(0, None)`, but is {bounds!r}.")
    low, high = (None, None) if bounds is None else bounds
    l1 = _per_coordinate("l1", l1, 0.0, template)
    low = _per_coordinate("bounds", low, -np.inf, template)
    high = _per_coordinate("bounds", high, np.inf, template)
    if namespace(l1) is np and not np.all(valid := (l1 >= 0) & (l1 < np.inf)):
        raise ValueError(f"`l1` must be in [0, inf), but holds {l1[~valid][0]}.")
    if namespace(low) is namespace(high) is np and not np.all(valid := low <= high):
        raise ValueError(
            f"`bounds` must be `(low, high)` with low ≤ high, but holds the pair "
            f"({low[~valid][0]}, {high[~valid][0]})."
        )
    return Region(*(part.astype(dtype) for part in (l1, low, high)))

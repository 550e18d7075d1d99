"""Keeps a step within bounds, and on one side of each penalised zero."""

from typing import NamedTuple

from symoptax._minimize import backend
from symoptax._minimize.backend import Array, namespace
from symoptax._minimize.fitting import Mass
from symoptax._minimize.region import Face, Point

_ROUNDS = 32
_LENGTHS = 8
_HARMLESS = 0.2  # The share of its gain that clipping may cost a step.


class _Round(NamedTuple):
    number: Array
    x: Array
    free: Array
    blocked: Array


def confine(
    step: Array, point: Point, face: Face, mass: Mass, stretch: Array, unit: Array, eps: float
) -> Array:
    """A step that keeps within a face's limits, from one that may cross them.

    Clipping can undo the balance between correlated coordinates. Where it would, this minimises
    the mass's quadratic model instead. Each round searches along the projection of a Newton step,
    and pins the coordinates that reach a limit (Moré and Toraldo, 1991).

    Args:
        step: The step that ignores the limits.
        point: Where it starts.
        face: The limits.
        mass: The mass, focused on the face.
        stretch: The factor on the inverse mass.
        unit: The unit of the loss.
        eps: The relative rounding.
    """
    xp, pull = namespace(point.x), stretch * point.slope
    exponents = xp.linspace(0, 1, _LENGTHS, dtype=point.x.dtype)

    def search(old: _Round, newton: Array) -> _Round:
        limit = xp.where(newton > 0, face.high, face.low)
        # A coordinate that is at its limit already is pinned whatever the length.
        reach = xp.where(newton == 0, 1, (limit - old.x) / newton)
        first_limit = xp.min(xp.where(reach > 0, reach, 1), initial=1) * (1 + 4 * eps)
        lengths = xp.append(first_limit**exponents, xp.asarray([0.5, 0], point.x.dtype))
        trials = xp.clip(old.x + lengths[:, None] * newton, face.low, face.high)
        moves = trials - point.x
        best = trials[xp.argmin(moves @ pull + mass.squared_length(moves) / 2)]
        pinned = (best == limit) & (newton != 0)
        return _Round(old.number + 1, best, old.free & ~pinned, pinned.any())

    def solve_again(old: _Round) -> _Round:
        slope = old.free * (pull + mass.times(old.x - point.x))
        return search(old, -mass.focus(slope, old.free, unit, eps).velocity(slope))

    def pin(_: Array) -> Array:
        start = _Round(xp.int32(0), point.x, face.free, xp.asarray(True))
        first = search(start, -mass.velocity(pull))
        last = backend.loop(lambda r: r.blocked & (r.number < _ROUNDS), solve_again, first)
        return last.x - point.x

    target = point.x + step
    clipped = xp.clip(target, face.low, face.high)
    damage = mass.squared_length(clipped - target)
    return backend.when(damage > -_HARMLESS * pull @ (clipped - point.x), pin, step)

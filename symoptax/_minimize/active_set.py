"""Keeps a step within bounds, and on one side of each penalised zero."""

from typing import NamedTuple

from symoptax._minimize import backend
from symoptax._minimize.backend import Array, namespace
from symoptax._minimize.fitting import Mass
from symoptax._minimize.region import Face, Point

_MAX_ROUNDS = 32  # Each costs a factorisation, and the next epoch can finish what is left.
_LENGTHS = 8  # They are tried in one product, so several cost little more than one.
_HARMLESS = 0.2  # The share of its decrement that clipping may cost a step.
_OVERSHOOT = 4  # In eps, so that rounding cannot leave a coordinate just short of its limit.


class _Round(NamedTuple):
    """A feasible x, the coordinates that are still free, and whether this round fixed any."""

    number: Array
    x: Array
    free: Array
    blocked: Array


def feasible_step(
    step: Array, point: Point, face: Face, mass: Mass, gamma: Array, dispersion: Array, eps: float
) -> Array:
    """A step that keeps within a face, from one that may cross its limits.

    Clipping can undo the balance between correlated coordinates. Where it would, this minimises
    the model γ·gᵀs + sᵀMs/2 on the face instead. Each round searches along the projection of a
    Newton step, and fixes the coordinates that reach a limit (Moré and Toraldo, 1991).

    Args:
        step: The step that ignores the limits.
        point: Where it starts.
        face: The limits.
        mass: The mass, restricted to the face.
        gamma: The factor γ on the inverse mass.
        dispersion: The dispersion.
        eps: The relative rounding error.
    """
    xp, grad = namespace(point.x), gamma * point.subgrad

    def projected_search(old: _Round, newton: Array) -> _Round:
        limit = xp.where(newton > 0, face.high, face.low)
        breakpoints = xp.where(newton == 0, 1, (limit - old.x) / newton)
        trials = old.x + _trial_lengths(breakpoints, eps)[:, None] * newton
        trials = xp.clip(trials, face.low, face.high)
        moves = trials - point.x
        best = trials[xp.argmin(moves @ grad + mass.squared_norm(moves) / 2)]
        fixed = (best == limit) & (newton != 0)
        return _Round(old.number + 1, best, free=old.free & ~fixed, blocked=fixed.any())

    def next_round(old: _Round) -> _Round:
        residual = old.free * (grad + mass.times(old.x - point.x))
        restricted = mass.restrict(residual, old.free, dispersion, eps)
        return projected_search(old, -restricted.solve(residual))

    def minimize_model(_: Array) -> Array:
        start = _Round(xp.int32(0), point.x, face.free, blocked=xp.asarray(True))
        first = projected_search(start, -mass.solve(grad))
        last = backend.while_loop(lambda r: r.blocked & (r.number < _MAX_ROUNDS), next_round, first)
        return last.x - point.x

    target = point.x + step
    clipped = xp.clip(target, face.low, face.high)
    harmful = mass.squared_norm(clipped - target) > -_HARMLESS * grad @ (clipped - point.x)
    return backend.apply_if(harmful, minimize_model, step)


def _trial_lengths(breakpoints: Array, eps: float) -> Array:
    """A geometric series from 1 down to the first breakpoint, and then ½ and 0."""
    xp, dtype = namespace(breakpoints), breakpoints.dtype
    # A coordinate that is at its limit already stays there whatever the length.
    first = xp.min(xp.where(breakpoints > 0, breakpoints, 1), initial=1) * (1 + _OVERSHOOT * eps)
    series = first ** xp.linspace(0, 1, _LENGTHS, dtype=dtype)
    return xp.append(series, xp.asarray([0.5, 0], dtype))

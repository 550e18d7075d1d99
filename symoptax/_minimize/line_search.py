"""A line search for the weak Wolfe conditions, by slopes where rounding hides the loss's change."""

from typing import NamedTuple

from symoptax._minimize import backend
from symoptax._minimize.backend import Array, namespace
from symoptax._minimize.problem import Problem
from symoptax._minimize.region import Face, Point

LOSS_ROUNDING = 16  # In eps: the relative error of a loss that is summed over many rows.

_MAX_TRIALS = 30  # The cuts below cross the whole range of float64 in fewer.
_ARMIJO = 1e-4  # Wolfe's c₁, at its usual value: the share of the promised fall that suffices.
_CURVATURE = 0.7  # Wolfe's c₂: a step is too short while this share of the slope is left.
# Safeguards on interpolation, so that a trial differs from the last, but not wildly.
_LEAST_GROWTH, _MOST_GROWTH = 2, 100.0
_DEEPEST_CUT, _MILDEST_CUT = 0.1, 0.5
_FORCED_CUT = 1e3  # From the seventh failure on, this makes even the mildest cut deepen.
_NARROW = 1.5  # A bracket whose ends are within this factor is not worth another gradient.


def loss_change(old: Point, new: Point, loss_error: Array) -> Array:
    """f(new) - f(old) or, if that is within `loss_error`, the trapezoid rule's (g + g′)·Δx/2."""
    move, rise = new.x - old.x, new.loss - old.loss
    by_trapezoid = old.subgrad @ move + (new.grad - old.grad) @ move / 2
    return backend.select(abs(rise) <= loss_error, by_trapezoid, rise)


class Search(NamedTuple):
    """The best point so far, the next length, and those known to be too short and too long."""

    best: Point
    trials: Array
    length: Array
    too_short: Array
    too_long: Array
    done: Array


def _next_length(search: Search, factor: Array) -> Array:
    """Bisects the bracket if there is one, and otherwise scales the length by about `factor`."""
    xp = namespace(factor)
    growth = xp.clip(xp.where(factor > 0, factor, xp.inf), _LEAST_GROWTH, _MOST_GROWTH)
    # Each failure allows a deeper cut, since a step can be too long by many powers of ten.
    deepest = _DEEPEST_CUT ** search.trials.astype(factor.dtype)
    mildest = _MILDEST_CUT * xp.minimum(1, _FORCED_CUT * deepest**0.5)
    cut = xp.fmin(xp.fmax(factor, deepest), mildest)
    middle = xp.sqrt(search.too_short) * xp.sqrt(search.too_long)
    longer = xp.where(search.too_long < xp.inf, middle, search.length * growth)
    return xp.where(search.too_short == 0, search.length * cut, longer)


def line_search(
    problem: Problem, start: Point, step: Array, face: Face | None, loss_error: Array
) -> Search:
    """Searches along a step, projected on its face. If nothing is lower, `best` is the start."""
    xp = namespace(step)

    def position(length: Array) -> Array:
        x = start.x + length * step
        return xp.clip(x, face.low, face.high) if face else x

    def try_length(search: Search) -> Search:
        trial = problem.at(position(search.length))
        move, rise = trial.x - start.x, trial.loss - start.loss
        promised = start.subgrad @ move
        # A parabola has its minimum at 1/c of the move. Here is c by the slopes, and by the values.
        by_slopes = (trial.grad - start.grad) @ move / -promised
        by_values = 2 * (rise - promised) / -promised

        lower = loss_change(start, trial, loss_error) < _ARMIJO * xp.minimum(promised, 0)
        lower &= trial.finite & (trial.loss <= search.best.loss + loss_error)
        short = lower & (by_slopes < 1 - _CURVATURE)
        search = search._replace(
            best=backend.select(lower, trial, search.best),
            trials=search.trials + 1,
            too_short=xp.where(short, search.length, search.too_short),
            too_long=xp.where(short, search.too_long, search.length),
        )
        factor = 1 / xp.where(short | (xp.abs(rise) <= loss_error), by_slopes, by_values)
        length = _next_length(search, factor)
        stuck = (position(length) == trial.x).all() | (position(length) == start.x).all()
        narrow = search.too_long < _NARROW * search.too_short
        return search._replace(length=length, done=(lower & ~short) | stuck | narrow)

    one = xp.ones((), step.dtype)
    first = Search(
        best=start,
        trials=xp.int32(0),
        length=one,
        too_short=0 * one,
        too_long=xp.inf * one,
        done=xp.asarray(False),
    )
    return backend.while_loop(lambda s: ~s.done & (s.trials < _MAX_TRIALS), try_length, first)

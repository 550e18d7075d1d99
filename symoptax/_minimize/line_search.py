"""Finds how far to go along a step, by slopes where rounding hides the change of the loss."""

from typing import NamedTuple

from symoptax._minimize import backend
from symoptax._minimize.backend import Array, namespace
from symoptax._minimize.problem import Problem
from symoptax._minimize.region import Face, Point

_TRIALS = 30
_SUFFICIENT = 1e-4  # Armijo's share of the fall that the slope promises.
_STEEP = 0.7  # A step is too short while this share of the slope is left.
_FARTHEST_GROWTH = 100.0


def loss_change(old: Point, new: Point, blur: Array) -> Array:
    """The change of the loss: by the trapezoid rule, if the values differ by less than `blur`."""
    move, rise = new.x - old.x, new.loss - old.loss
    by_trapezoid = old.slope @ move + (new.grad - old.grad) @ move / 2
    return backend.select(abs(rise) <= blur, by_trapezoid, rise)


class Search(NamedTuple):
    """The best point so far, and the lengths known to be too short and too long."""

    best: Point
    trials: Array
    length: Array
    too_short: Array
    too_long: Array
    done: Array


def line_search(
    problem: Problem, start: Point, step: Array, face: Face | None, blur: Array
) -> Search:
    """Searches along a step, projected on its face. If nothing is lower, `best` is the start."""
    xp = namespace(step)

    def position(length: Array) -> Array:
        x = start.x + length * step
        return xp.clip(x, face.low, face.high) if face else x

    def try_length(search: Search) -> Search:
        length = search.length
        trial = problem.at(position(length))
        move = trial.x - start.x
        promised = start.slope @ move
        flattening = (trial.grad - start.grad) @ move / -promised  # 1 at the line's minimum.
        lower = loss_change(start, trial, blur) < _SUFFICIENT * xp.minimum(promised, 0)
        lower &= trial.finite & (trial.loss <= search.best.loss + blur)
        short = lower & (flattening < 1 - _STEEP)
        too_short = xp.where(short, length, search.too_short)
        too_long = xp.where(short, search.too_long, length)

        # The minimum of a parabola: by the slopes if they tell, and by the values otherwise.
        excess = 2 * (trial.loss - start.loss - promised) / -promised
        hidden = xp.abs(trial.loss - start.loss) <= blur
        share = 1 / xp.where(hidden | short, flattening, excess)
        longer = length * xp.clip(xp.where(share > 0, share, xp.inf), 2, _FARTHEST_GROWTH)
        # Each failure allows a deeper cut, since a step can be too long by many powers of ten.
        deepest = 0.1 ** (1 + search.trials).astype(step.dtype)
        shorter = length * xp.fmin(xp.fmax(share, deepest), 0.5 * xp.minimum(1, 1e3 * deepest**0.5))
        between = xp.sqrt(too_short) * xp.sqrt(too_long)
        following = xp.where(too_short == 0, shorter, xp.where(too_long < xp.inf, between, longer))
        stuck = (position(following) == trial.x).all() | (position(following) == start.x).all()
        done = (lower & ~short) | stuck | (too_long < 1.5 * too_short)
        best = backend.select(lower, trial, search.best)
        return Search(best, search.trials + 1, following, too_short, too_long, done)

    one = xp.ones((), step.dtype)
    first = Search(start, xp.int32(0), one, 0 * one, xp.inf * one, xp.asarray(False))
    return backend.loop(lambda s: ~s.done & (s.trials < _TRIALS), try_length, first)

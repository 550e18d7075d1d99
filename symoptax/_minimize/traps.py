"""Two places where the gradient vanishes with no minimum: a plateau, and infinity."""

from symoptax._minimize import backend
from symoptax._minimize.backend import Array, namespace
from symoptax._minimize.low_rank_mass import random_signs
from symoptax._minimize.problem import Problem
from symoptax._minimize.region import Point

_NUDGE = 0.1
_NUDGE_BITS = 8
_COLLAPSE = 1e-4  # Of the slope at the start.
_LONG_STEP = 0.01  # Of the whole way from the start.
_FAR = 1e3  # Times that way.


def leave_plateau(problem: Problem, start: Point) -> Point:
    """Nudges the parameters that have no gradient only because others are zero too.

    No derivative tells the weights of a network of zeros from unused ones. After a nudge, an
    unused weight still has no gradient, or one that a penalty points back.
    """
    xp = namespace(start.x)
    idle = (start.grad == 0) & (start.x == 0)
    idle = idle & (problem.region.l1 == 0) if problem.region else idle

    def nudge(start: Point) -> Point:
        # Sizes differ as well as signs, or hidden units could come out alike.
        digits = (0.5 ** xp.arange(1, _NUDGE_BITS + 1)).astype(start.x.dtype)
        noise = digits @ random_signs(start.x, _NUDGE_BITS)
        x = problem.within_bounds(start.x + _NUDGE * idle * noise)
        trial = problem.at(x)
        leads_away = (trial.grad * (x - start.x) < 0).any()
        harmless = trial.finite & (trial.loss - start.loss <= xp.abs(start.loss))
        used = xp.where(trial.grad != 0, x, start.x)
        return backend.when(leads_away & harmless, lambda _: problem.at(used), start)

    return backend.when(start.finite & (idle.sum() > 1), nudge, start)


def runs_off(
    problem: Problem, start: Point, old: Point, new: Point, diagonal: Array, straight: Array
) -> Array:
    """Whether the loss never rises along the last step, however far that is followed.

    It looks only if that step met no curvature, or if the steps stay long although the slope has
    collapsed, as they do when a classifier separates its classes.
    """
    xp = namespace(new.x)
    move, way = new.x - old.x, new.x - start.x
    share = xp.sqrt(((move * diagonal) @ move) / ((way * diagonal) @ way))
    collapsed = (share > _LONG_STEP) & (abs(old.slope @ way) < _COLLAPSE * abs(start.slope @ way))

    def look(_: Array) -> Array:
        reach = _FAR / xp.fmin(1, share)
        x = new.x + reach * move
        far = problem.at(problem.within_bounds(x))
        return (far.x == x).all() & (far.loss <= new.loss) & (far.slope @ move <= 0)

    return backend.when(move.any() & (collapsed | straight), look, xp.asarray(False))

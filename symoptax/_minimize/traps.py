"""Two places where the gradient vanishes with no minimum: a plateau, and infinity."""

from symoptax._minimize import backend
from symoptax._minimize.backend import Array, namespace
from symoptax._minimize.problem import Problem
from symoptax._minimize.region import Point

_NUDGE = 0.1  # About the size of a network's usual first weights.
_NUDGE_BITS = 8  # Sizes must differ as well as signs, or hidden units could come out alike.
# Near a minimum the steps shrink as the slope does. So it is suspect if the slope has come down to
# the first share of the start's, while a step is still the second share of the whole displacement.
_COLLAPSED_SLOPE, _LONG_STEP = 1e-4, 0.01
_FAR = 1e3  # In whole displacements: far enough for even a slight penalty to show.


def leave_plateau(problem: Problem, start: Point) -> Point:
    """Nudges the parameters that have no gradient only because others are zero too.

    No derivative tells the weights of a network of zeros from unused ones. After a nudge, an
    unused weight still has no gradient, or one that a penalty points back.
    """
    xp = namespace(start.x)
    idle = (start.grad == 0) & (start.x == 0)
    idle = idle & (problem.region.l1 == 0) if problem.region else idle

    def nudge(start: Point) -> Point:
        digits = (0.5 ** xp.arange(1, _NUDGE_BITS + 1)).astype(start.x.dtype)
        uniform = digits @ backend.random_signs(start.x, _NUDGE_BITS)
        x = problem.within_bounds(start.x + _NUDGE * idle * uniform)
        trial = problem.at(x)
        leads_away = (trial.grad * (x - start.x) < 0).any()
        harmless = trial.finite & (trial.loss - start.loss <= xp.abs(start.loss))
        used = xp.where(trial.grad != 0, x, start.x)
        return backend.apply_if(leads_away & harmless, lambda _: problem.at(used), start)

    return backend.apply_if(start.finite & (idle.sum() > 1), nudge, start)


def is_unbounded(
    problem: Problem, start: Point, old: Point, new: Point, diagonal: Array, straight: Array
) -> Array:
    """Whether the loss is still falling far beyond the step from `old` to `new`.

    It looks only if that step was `straight`, with no curvature, or if the steps stay long although
    the slope has collapsed, as they do when a classifier separates its classes.
    """
    xp = namespace(new.x)
    move, total = new.x - old.x, new.x - start.x
    share = xp.sqrt(((move * diagonal) @ move) / ((total * diagonal) @ total))
    collapsed = abs(old.subgrad @ total) < _COLLAPSED_SLOPE * abs(start.subgrad @ total)
    suspect = move.any() & (straight | (collapsed & (share > _LONG_STEP)))

    def look_ahead(_: Array) -> Array:
        x = new.x + _FAR / xp.fmin(1, share) * move
        far = problem.at(problem.within_bounds(x))
        return (far.x == x).all() & (far.loss <= new.loss) & (far.subgrad @ move <= 0)

    return backend.apply_if(suspect, look_ahead, xp.asarray(False))

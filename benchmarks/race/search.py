"""One search for every method: a pattern search on a logarithmic lattice with no bounds."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from benchmarks.race.methods import Setting

Point = tuple[int, ...]
_HALF_STEPS = Setting(rate=2**0.5, friction=2.5**0.5, decay=2.0)
_CLOSING_TRIALS = 2
_MOST_STRIDES = 6


class Tuned(NamedTuple):
    """`bracketed` says that worse values were tried on both sides, on every axis."""

    setting: Setting
    bracketed: bool


def _moved(point: Point, axis: int, distance: int) -> Point:
    return (*point[:axis], point[axis] + distance, *point[axis + 1 :])


def _outward(best: Point, tried: dict[Point, float], axes: int) -> Iterator[Point]:
    for axis, sign in itertools.product(range(axes), (1, -1)):
        if all(sign * point[axis] <= sign * best[axis] for point in tried):
            yield _moved(best, axis, 2 * sign)


def _neighbours(best: Point, axes: int) -> Iterator[Point]:
    for distance, axis, sign in itertools.product((2, 1), range(axes), (1, -1)):
        yield _moved(best, axis, sign * distance)
    yield from (_moved(_moved(best, 0, a), axes - 1, b) for a in (1, -1, 3, -3) for b in (-1, 1))
    for distance, sign in itertools.product(range(3, 30), (1, -1)):
        yield _moved(best, 0, sign * distance)


def _is_inside(point: Point, tried: dict[Point, float], axes: int) -> bool:
    return next(_outward(point, tried, axes), None) is None


def rough_rate(score: Callable[[Setting], float], start: Setting) -> Setting:
    """Moves the rate by factors of 4 for as long as the score improves, or is not finite."""
    for factor in (1 / 4, 4):
        for _ in range(_MOST_STRIDES):
            moved = start._replace(rate=float(f"{start.rate * factor:.3g}"))
            if score(moved) >= score(start) and not (factor < 1 and score(start) == math.inf):
                break
            start = moved
    return start


def tune(score: Callable[[Setting], float], start: Setting, trials: int, axes: int = 3) -> Tuned:
    """Spends exactly `trials` runs on the first `axes` fields of the setting."""

    def setting(point: Point) -> Setting:
        scaled = (x * step**n for x, step, n in zip(start, _HALF_STEPS, point, strict=True))
        return Setting(*(float(f"{x:.3g}") for x in scaled))

    best: Point = (0, 0, 0)
    tried = {best: score(setting(best))}
    while len(tried) < trials:
        nearby = [point for point in _neighbours(best, axes) if point not in tried]
        if trials - len(tried) <= _CLOSING_TRIALS:  # Too late to open a new edge.
            nearby.sort(key=lambda point: not _is_inside(point, tried, axes))
        point = next(_outward(best, tried, axes), nearby[0])
        tried[point] = score(setting(point))
        best = min(tried, key=tried.__getitem__)
    return Tuned(setting(best), _is_inside(best, tried, axes))

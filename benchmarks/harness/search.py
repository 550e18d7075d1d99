"""Tuning: searches on a logarithmic scale, with no bounds. A lower score is better."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple


class Setting(NamedTuple):
    """`friction` is (1 - β)/β for momentum β, so that every axis is a positive scale."""

    rate: Any
    friction: Any
    decay: Any

    @property
    def beta(self) -> Any:
        """The momentum."""
        return 1 / (1 + self.friction)


Point = tuple[int, ...]
_HALF_STEPS = Setting(rate=2**0.5, friction=2.5**0.5, decay=2.0)
_CLOSING_TRIALS = 2
_MOST_STRIDES = 6


class Tuned(NamedTuple):
    """`bracketed` says that worse values were tried on both sides, on every axis."""

    setting: Setting
    bracketed: bool


def finite_or_worst(score: Any) -> float:
    """A run that diverged scores infinity, which unlike NaN can be compared."""
    return float(score) if math.isfinite(score) else math.inf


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
            here, there = finite_or_worst(score(start)), finite_or_worst(score(moved))
            if there >= here and not (factor < 1 and here == math.inf):
                break
            start = moved
    return start


def bracket_rate(
    score: Callable[[Setting], float], start: Setting, factor: float, most_trials: int
) -> dict[float, float]:
    """The score by the rate, for as few rates as it takes to pass the best on both sides."""
    scores, wanted = {}, [0]
    while wanted and len(scores) < most_trials:
        setting = start._replace(rate=start.rate * factor ** wanted[0])
        scores[wanted[0]] = finite_or_worst(score(setting))
        best = min(scores, key=scores.__getitem__)
        wanted = [power for power in (best + 1, best - 1) if power not in scores]
    return {start.rate * factor**power: scores[power] for power in sorted(scores)}


def tune(score: Callable[[Setting], float], start: Setting, trials: int, axes: int = 3) -> Tuned:
    """A pattern search that spends exactly `trials` runs on the first `axes` fields."""

    def setting(point: Point) -> Setting:
        scaled = (x * step**n for x, step, n in zip(start, _HALF_STEPS, point, strict=True))
        return Setting(*(float(f"{x:.3g}") for x in scaled))

    best: Point = (0, 0, 0)
    tried = {best: finite_or_worst(score(setting(best)))}
    while len(tried) < trials:
        nearby = [point for point in _neighbours(best, axes) if point not in tried]
        if trials - len(tried) <= _CLOSING_TRIALS:  # Too late to open a new edge.
            nearby.sort(key=lambda point: not _is_inside(point, tried, axes))
        point = next(_outward(best, tried, axes), nearby[0])
        tried[point] = finite_or_worst(score(setting(point)))
        best = min(tried, key=tried.__getitem__)
    return Tuned(setting(best), _is_inside(best, tried, axes))

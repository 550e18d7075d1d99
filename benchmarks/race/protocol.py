"""The rules of the race: how a method is tuned, and how its steps to the target are counted."""

import functools
import math
from collections.abc import Callable
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks.race import runs, search
from benchmarks.race.methods import CONTESTANTS, METHODS, Setting

WORKLOADS = ("transformer", "mlp", "burgers", "cnn")
TRIALS = 20
# Burgers' error is so noisy that the first search can be at a budget far from the one needed.
SECOND_SEARCH = {"burgers": 14}
RETRIALS = 5
TUNING_SEED = 0
FRESH_SEEDS = (1, 2, 3)
_LOWEST_RUNG = 12


class Entry(NamedTuple):
    """A method's result. `steps` is infinite if the full budget did not reach the target."""

    tuned: search.Tuned
    steps: float
    curve: dict[int, float]


def entrants(workload: str) -> list[str]:
    """The methods that apply to a workload."""
    return [name for name in CONTESTANTS if name != "lbfgs" or runs.task(workload).full_batch]


def _budget(workload: str, rung: int) -> int:
    return round(runs.task(workload).steps * 2 ** (-rung / 2))


def _last_rung_reached(reaches: Callable[[int], bool], rung: int) -> int:
    """Walks from `rung` to the smallest budget that reaches the target; -1 if none does."""
    while rung >= 0 and not reaches(rung):
        rung -= 1
    while 0 <= rung < _LOWEST_RUNG and reaches(rung + 1):
        rung += 1
    return rung


def fresh_score(workload: str, method: str, setting: Setting, steps: int) -> float:
    """The geometric mean over seeds that tuning never saw."""
    return geometric_mean(runs.score(workload, method, setting, steps, s) for s in FRESH_SEEDS)


def start(workload: str, method: str) -> Setting:
    """Where the search begins. Full-batch tasks want next to no weight decay."""
    decay = METHODS[method].decay * (1e-3 if runs.task(workload).full_batch else 0.1)
    return Setting(METHODS[method].rate or 0.0, 0.1, decay)


def _search(
    workload: str, method: str, near: Setting, steps: int, trials: int, axes: int = 3
) -> search.Tuned:
    score = functools.partial(runs.score, workload, method, steps=steps, seed=TUNING_SEED)
    return search.tune(score, near, trials, axes)


def tune(workload: str, method: str, steps: int, trials: int, axes: int = 3) -> search.Tuned:
    """Searches at one budget."""
    if METHODS[method].rate is None:
        return search.Tuned(Setting(0.0, 0.0, 0.0), True)
    return _search(workload, method, start(workload, method), steps, trials, axes)


@functools.cache
def _adamw(workload: str) -> Entry:
    steps = _budget(workload, 0)
    searches = [tune(workload, "adamw", steps, TRIALS)]
    if workload in SECOND_SEARCH:
        searches.append(
            _search(workload, "adamw", searches[0].setting, steps, SECOND_SEARCH[workload])
        )
    scores = {tuned: fresh_score(workload, "adamw", tuned.setting, steps) for tuned in searches}
    best = min(scores, key=scores.__getitem__)
    return Entry(best, steps, {steps: scores[best]})


def target(workload: str) -> float:
    """What tuned AdamW reaches with the full budget."""
    return min(_adamw(workload).curve.values())


def _steps_to_target(
    workload: str, method: str, tuned: search.Tuned, rung: int
) -> tuple[Entry, int]:
    """Also returns the rung of the largest budget that fell short."""
    goal, curve = target(workload), {}

    def reaches(rung: int) -> bool:
        steps = _budget(workload, rung)
        curve[steps] = fresh_score(workload, method, tuned.setting, steps)
        return curve[steps] <= goal

    rung = _last_rung_reached(reaches, rung)
    if rung < 0:
        return Entry(tuned, math.inf, curve), 0
    enough, short = _budget(workload, rung), _budget(workload, rung + 1)
    share = math.log(goal / curve[enough]) / math.log(curve.get(short, math.inf) / curve[enough])
    return Entry(tuned, enough * (short / enough) ** share, curve), rung + 1


@functools.cache
def entry(workload: str, method: str) -> Entry:
    """Tunes a method near the budget it needs, then finds that budget on fresh seeds."""

    def untuned_reaches(rung: int) -> bool:
        setting, steps = start(workload, method), _budget(workload, rung)
        return runs.score(workload, method, setting, steps, TUNING_SEED) <= target(workload)

    if method == "adamw":
        return _adamw(workload)
    tunable = METHODS[method].rate is not None
    rung = _last_rung_reached(untuned_reaches, 3) + 1 if tunable else 3
    tuned = tune(workload, method, _budget(workload, rung), TRIALS)
    first, rung = _steps_to_target(workload, method, tuned, rung)
    if not tunable or workload not in SECOND_SEARCH:
        return first
    tuned = _search(
        workload, method, tuned.setting, _budget(workload, rung), SECOND_SEARCH[workload]
    )
    return min(first, _steps_to_target(workload, method, tuned, rung)[0], key=lambda e: e.steps)


def retuned_score(workload: str, method: str, near: Setting, steps: int) -> float:
    """The score on fresh seeds after a short search of the rate alone."""
    tuned = _search(workload, method, near, steps, RETRIALS, axes=1)
    return fresh_score(workload, method, tuned.setting, steps)


def ablation(workload: str, method: str) -> float:
    """The score of a variant of KSGD, at the smallest budget on which KSGD reaches the target."""
    ksgd = entry(workload, "ksgd")
    steps = min((n for n in ksgd.curve if n >= ksgd.steps), default=_budget(workload, 0))
    return retuned_score(workload, method, ksgd.tuned.setting, steps)


def defaults_and_adamw(workload: str, scale: float) -> tuple[float, float]:
    """The scores of untuned KSGD and of tuned AdamW, at a multiple of the width.

    Four times the width gets half the steps, to keep each run within half a minute.
    """
    scaled = workload if scale == 1 else f"{workload}*{scale:g}"
    steps, adamw = _budget(workload, 2 if scale > 1 else 0), entry(workload, "adamw").tuned.setting
    near = adamw._replace(rate=adamw.rate / scale**0.5)
    theirs = target(workload) if scale == 1 else retuned_score(scaled, "adamw", near, steps)
    return fresh_score(scaled, "ksgd-default", Setting(0.0, 0.0, 0.0), steps), theirs


PAPER_TASKS = [f"{p}-{n}" for p in ("moons", "circles", "classification") for n in (2, 4, 6)]
PAPER_SEEDS = (1, 2, 3, 4, 5)
PAPER_TRIALS = 6


def paper_scores(workload: str, method: str, setting: Setting | None = None) -> list[float]:
    """Training losses before the last update, by default at the method's best rate."""
    steps = runs.task(workload).steps - 1
    setting = setting or tune(workload, method, steps, PAPER_TRIALS, axes=1).setting
    return [runs.score(workload, method, setting, steps, seed) for seed in PAPER_SEEDS]

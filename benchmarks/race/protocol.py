"""The rules of the race: how a method is tuned, and how its steps to the target are counted."""

import functools
import math
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

from benchmarks.harness import search
from benchmarks.race import runs
from benchmarks.race.methods import METHODS, UNTUNED, Setting

TRIALS = 12
TUNING_SEED = 0
FRESH_SEEDS = (1, 2, 3)
# A rung r is a budget of 2^(-r/2) times the workload's.
_TOP_RUNG, _TUNING_RUNG, _LOWEST_RUNG = -2, 2, 14


class Entry(NamedTuple):
    """A method's result on a workload.

    Attributes:
        variant: The form of the method that did best.
        tuned: Its setting.
        steps: The steps to the target, or infinity if the largest budget did not reach it.
        failures: The runs on fresh seeds that ended with no finite score.
    """

    variant: str
    tuned: search.Tuned
    steps: float
    failures: int


def _budget(workload: str, rung: int) -> int:
    return round(runs.task(workload).steps * 2 ** (-rung / 2))


def largest_budget(workload: str) -> int:
    """The most steps that a method is given to reach the target."""
    return _budget(workload, _TOP_RUNG)


def _last_rung_reached(reaches: Callable[[int], bool], rung: int) -> int | None:
    """Walks from `rung` to the smallest budget that reaches the target."""
    while not reaches(rung):
        if (rung := rung - 1) < _TOP_RUNG:
            return None
    while rung < _LOWEST_RUNG and reaches(rung + 1):
        rung += 1
    return rung


def fresh_scores(workload: str, method: str, setting: Setting, steps: int) -> list[float]:
    """The scores on seeds that tuning never saw."""
    return [runs.score(workload, method, setting, steps, seed) for seed in FRESH_SEEDS]


def _objective(workload: str, method: str, steps: int) -> Callable[[Setting], float]:
    return functools.partial(runs.score, workload, method, steps=steps, seed=TUNING_SEED)


def _start(workload: str, method: str) -> Setting:
    """Where the search begins. Full-batch tasks want next to no weight decay."""
    decay = METHODS[method].decay * (1e-3 if runs.task(workload).full_batch else 0.01)
    return Setting(METHODS[method].rate or 0.0, 0.1, decay)


@functools.cache
def tune(workload: str, method: str) -> tuple[str, search.Tuned]:
    """The best variant and setting: at the full budget for AdamW, and at half for the others."""
    if METHODS[method].rate is None:
        return method, search.Tuned(UNTUNED, True)
    steps = _budget(workload, 0 if method == "adamw" else _TUNING_RUNG)
    score = _objective(workload, method, steps)
    tuned = search.tune(score, search.rough_rate(score, _start(workload, method)), TRIALS)
    forms = method, *METHODS[method].variants
    return min(forms, key=lambda form: _objective(workload, form, steps)(tuned.setting)), tuned


def final_score(workload: str, method: str) -> float:
    """The median over fresh seeds, with the full budget."""
    variant, tuned = tune(workload, method)
    return median(fresh_scores(workload, variant, tuned.setting, _budget(workload, 0)))


@functools.cache
def entry(workload: str, method: str) -> Entry:
    """Tunes a method, and finds the budget with which it reaches AdamW's final score."""
    (variant, tuned), goal, seen = tune(workload, method), final_score(workload, "adamw"), {}

    def reaches(rung: int) -> bool:
        seen[rung] = fresh_scores(workload, variant, tuned.setting, _budget(workload, rung))
        return median(seen[rung]) <= goal

    likely_ahead = method.startswith(("ksgd", "muon", "soap"))
    rung, steps = _last_rung_reached(reaches, _TUNING_RUNG * likely_ahead), math.inf
    if rung is not None:
        enough, short = median(seen[rung]), median(seen.get(rung + 1, [math.inf]))
        share = math.log(goal / enough) / math.log(short / enough)
        steps = _budget(workload, rung) * 2 ** (-share / 2)
    return Entry(variant, tuned, steps, sum(s.count(math.inf) for s in seen.values()))


PAPER_TASKS = [f"{p}-{n}" for p in ("moons", "circles", "classification") for n in (2, 4, 6)]
PAPER_SEEDS = (1, 2, 3, 4, 5)
PAPER_TRIALS = 6


def paper_scores(workload: str, method: str, setting: Setting | None = None) -> list[float]:
    """Training losses before the last update, by default at the method's best rate."""
    steps = runs.task(workload).steps - 1
    if setting is None:
        score, start = _objective(workload, method, steps), _start(workload, method)
        setting = search.tune(score, start, PAPER_TRIALS, axes=1).setting
    return [runs.score(workload, method, setting, steps, seed) for seed in PAPER_SEEDS]

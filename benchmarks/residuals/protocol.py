"""The rules of the study: how seconds become steps, and how the peers are tuned."""

import functools
import math
from statistics import median
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from benchmarks.harness import search, timing
from benchmarks.harness.search import Setting
from benchmarks.harness.store import Store
from benchmarks.residuals.methods import METHODS, Run
from benchmarks.residuals.problems import PROBLEMS

SECONDS = 5.0
BUDGETS = tuple(SECONDS / 3**rung for rung in range(5))
PEERS = ("soap", "lbfgs", "ssbroyden", "levenberg-marquardt")
TUNING_SEED, FRESH_SEEDS = 0, (1, 2, 3)
_TRIALS = 7
_ADAM_SHARE = 1 / 4  # Of the time of a method that starts from Adam's result.
_SHORTEST_TIMING = 0.4  # Seconds.
_LARGEST_DENSE = 10_000  # Parameters. SSBroyden's matrix would take 10 GB at 50,000.

COSTS = Store("residual_step_times", ("problem", "dtype", "method", "rows"), timed=True)
ERRORS = Store("residuals", (*COSTS.keys, "steps", "seed", "rate", "friction"))


class Entry(NamedTuple):
    """A method on a problem, as one compiled program."""

    problem: str
    dtype: str
    method: str
    rows: int


@functools.cache
def _problem(name: str) -> Any:
    return PROBLEMS[name]()


@functools.partial(jax.jit, static_argnums=0)
def _train(entry: Entry, params: optax.Params, setting: Setting, steps: int, seed: int) -> Any:
    key = jax.random.fold_in(jax.random.key(seed), 1)
    run = Run(_problem(entry.problem), entry.rows, params, setting, steps, key)
    return METHODS[entry.method].train(run)


@functools.partial(jax.jit, static_argnums=0)
def _init(problem: str, seed: int) -> optax.Params:
    return _problem(problem).init(jax.random.key(seed))


@functools.partial(jax.jit, static_argnums=0)
def _error(problem: str, params: optax.Params) -> jax.Array:
    return _problem(problem).error(params)


def _start(entry: Entry, seconds: float, seed: int) -> optax.Params:
    params = _init(entry.problem, seed)
    if not METHODS[entry.method].after_adam:
        return params
    adam, setting = tuned(entry.problem, entry.dtype, "adam")
    return _train(adam, params, setting, _steps(adam, _ADAM_SHARE * seconds), seed)


def _first_setting(method: str) -> Setting:
    return Setting(METHODS[method].rate or 0.0, 0.1, 0.0)


def _steps(entry: Entry, seconds: float) -> int:
    def measure() -> list[dict[str, float]]:
        params = _start(entry, SECONDS, TUNING_SEED)

        def time(steps: int) -> float:
            setting = _first_setting(entry.method)
            return timing.seconds(lambda: _train(entry, params, setting, steps, TUNING_SEED))

        time(steps := 2)  # The first steps compile, and allocate.
        while (seconds := time(steps)) < _SHORTEST_TIMING:
            steps *= 2
        return [{"seconds": (seconds - time(0)) / steps}]

    share = 1 - _ADAM_SHARE * METHODS[entry.method].after_adam
    return max(1, round(share * seconds / COSTS.rows(entry, measure)[0]["seconds"]))


def error(entry: Entry, seconds: float, seed: int, setting: Setting) -> float:
    """The relative error after a run that takes about that long. A failure scores infinity."""
    with jax.enable_x64(entry.dtype == "float64"):
        steps = _steps(entry, seconds)

        def measure() -> float:
            params = _train(entry, _start(entry, seconds, seed), setting, steps, seed)
            return search.finite_or_worst(_error(entry.problem, params))

        return ERRORS.score((*entry, steps, seed, setting.rate, setting.friction), measure)


@functools.cache
def tuned(problem: str, dtype: str, method: str) -> tuple[Entry, Setting]:
    """The rate and momentum are tuned in a third of the time, then the batch. All in float32."""
    if dtype != "float32":
        entry, setting = tuned(problem, "float32", method)
        return entry._replace(dtype=dtype), setting
    entries = [Entry(problem, dtype, method, rows) for rows in METHODS[method].rows]
    setting = _first_setting(method)
    if setting.rate:
        score = functools.partial(error, entries[0], BUDGETS[1], TUNING_SEED)
        setting = search.tune(score, search.rough_rate(score, setting), _TRIALS, axes=2).setting
    if len(entries) > 1:
        entries.sort(key=lambda entry: error(entry, SECONDS, TUNING_SEED, setting))
    return entries[0], setting


def size(problem: str) -> int:
    """The number of parameters."""
    return optax.tree.size(jax.eval_shape(_problem(problem).init, jax.random.key(0)))


def errors(problem: str, dtype: str, method: str, seconds: float = SECONDS) -> list[float]:
    """The errors on seeds that tuning never saw, or none if the method cannot run."""
    if method == "ssbroyden" and size(problem) > _LARGEST_DENSE:
        return []
    entry, setting = tuned(problem, dtype, method)
    return [error(entry, seconds, seed, setting) for seed in FRESH_SEEDS]


def median_error(problem: str, dtype: str, method: str, seconds: float = SECONDS) -> float:
    """Their median."""
    return median(errors(problem, dtype, method, seconds) or [math.inf])


def seconds_to(goal: float, problem: str, method: str) -> float:
    """Walks down the budgets while they reach the goal, and interpolates on log scales."""
    reached = math.inf, math.inf
    for budget in BUDGETS:
        if (found := median_error(problem, "float32", method, budget)) > goal:
            if reached[0] == math.inf or found == math.inf:
                break
            logs = np.log([[reached[1], found], [reached[0], budget]])
            return float(np.exp(np.interp(np.log(goal), *logs)))
        reached = budget, found
    return reached[0]

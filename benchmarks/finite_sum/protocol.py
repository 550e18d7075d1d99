"""Finds each solver's best variant and the least effort that meets the target, then times them."""

import functools
import math
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import numpy as np

import symoptax
from benchmarks.finite_sum.problems import POINTWISE, PROBLEMS, Problem
from benchmarks.finite_sum.solvers import OURS, PEERS, Fits
from benchmarks.harness import timing
from benchmarks.harness.store import Row

GAP = 1e-5
SOLVERS = OURS | PEERS
_MOST_EFFORT = 45
_STRIDE = 4
_PATIENCE = 2  # A variant is given up once one run takes this many times the best peer's time.
_FIRST_LIMIT = 20.0  # Seconds.


def _objective(problem: Problem, x: Any, fit: dict[str, Any], l2: float) -> float:
    w = np.asarray(fit["w"], float)
    z = x @ w + np.asarray(fit.get("b", 0.0), float)
    with jax.enable_x64():
        y = problem.y.astype(float) if problem.y.dtype.kind == "f" else problem.y
        mean = float(POINTWISE[problem.kind](z, y).mean())
    return mean + l2 / 2 * np.sum(w**2) + problem.l1 * np.abs(w).sum()


def judge(problem: Problem) -> Callable[[Fits], float]:
    """The largest relative gap along a path, in float64, to `minimize` run in float64."""
    x, least = problem.x.astype(float), []
    with jax.enable_x64():
        fit = jax.tree.map(lambda leaf: leaf.astype(float), problem.start)
        for l2 in problem.l2:
            result = symoptax.minimize(problem.loss, fit, (x, problem.y), args=(l2,), l1=problem.l1)
            if not result.converged:
                raise RuntimeError(f"No reference solution. {result.message}")
            least.append(_objective(problem, x, fit := result.params, l2))

    def gap(fits: Fits) -> float:
        values = [_objective(problem, x, *pair) for pair in zip(fits, problem.l2, strict=True)]
        gaps = (np.array(values) - least) / np.abs(least)
        if gaps.min() < -GAP / 100:
            raise RuntimeError(f"A solver went below the reference, by {gaps.min():.1e}.")
        return gaps.max()

    return gap


def least_effort(
    solve: Callable[[int], Fits], gap: Callable[[Fits], float], limit: float
) -> tuple[int, float] | None:
    """The least effort that meets the target, and its seconds, or None if that takes too long."""

    def attempt(effort: int) -> tuple[bool, float]:
        start = time.perf_counter()
        fits = jax.block_until_ready(solve(effort))
        seconds = time.perf_counter() - start
        return gap(fits) <= GAP, seconds

    short, enough, outcome = 0, 1, attempt(1)
    if outcome[1] > limit or outcome[0]:  # It may have been compiling.
        outcome = attempt(1)
    while not outcome[0]:
        if outcome[1] > limit or enough > _MOST_EFFORT:
            return None
        short, enough = enough, enough + _STRIDE
        outcome = attempt(enough)
    while enough - short > 1:
        if (trial := attempt(middle := (short + enough) // 2))[0]:
            enough, outcome = middle, trial
        else:
            short = middle
    return enough, outcome[1]


def search(problem: Problem, solvers: dict[str, Callable]) -> list[Row]:
    """For each solver that applies, its best variant and effort, or how long it was given."""
    gap, found, best = judge(problem), {}, math.inf
    for name, variants in solvers.items():
        own = math.inf
        for variant, solve in variants(problem):
            limit = _FIRST_LIMIT if name in OURS else min(_FIRST_LIMIT, _PATIENCE * best, own)
            found.setdefault(name, {"variant": None, "effort": None, "given_up_after": limit})
            if (outcome := least_effort(solve, gap, limit)) and outcome[1] < own:
                effort, own = outcome
                found[name] = {"variant": variant, "effort": effort, "given_up_after": None}
                best = min(best, own)
    return [{"solver": name} | choice for name, choice in found.items()]


def _call(problem: Problem, solver: str, choice: Row) -> Callable[[], Fits]:
    solve = next(f for variant, f in SOLVERS[solver](problem) if variant == choice["variant"])
    return functools.partial(solve, choice["effort"])


def _first_call(name: str, solver: str, choice: Row) -> float:
    return timing.seconds(_call(PROBLEMS[name](), solver, choice))


def time_all(name: str, problem: Problem, found: list[Row]) -> list[Row]:
    """Seconds once compiled, in turns, and for the JAX solvers' first calls in new processes."""
    choices = {choice["solver"]: choice for choice in found if choice["effort"]}
    calls = {solver: _call(problem, solver, choice) for solver, choice in choices.items()}
    warm = timing.interleaved(calls, rounds=5, pause=0.15)
    first = dict(warm)
    context = multiprocessing.get_context("spawn")
    for solver in calls.keys() & {"minimize", "optax.lbfgs"}:
        # A peer's first call matters only if it could be the best.
        if solver in OURS or warm[solver] == min(warm[peer] for peer in warm if peer in PEERS):
            with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
                runs = [pool.submit(_first_call, name, solver, choices[solver]) for _ in range(3)]
                first[solver] = statistics.median(run.result() for run in runs)
    size = dict(zip(("rows", "columns"), problem.x.shape, strict=True), numbers=problem.x.size)
    return [size | {"solver": s, "seconds": warm[s], "first_call": first[s]} for s in warm]

"""`python -m benchmarks.finite_sum` measures the problems missing from the results, and reports."""

import dataclasses
import functools
import json
import math
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import jax
import numpy as np
import scipy.optimize

from benchmarks import measuring
from benchmarks.finite_sum import solvers
from benchmarks.finite_sum.problems import PROBLEMS, Problem

FILE = Path(__file__).parents[1] / "results" / "finite_sum.json"
GAP, GRADIENT_NORM = 1e-5, 1e-4
SOLVERS = solvers.OURS | solvers.PEERS | solvers.SECOND_ORDER


def judge(problem: Problem) -> Callable[[Any], bool]:
    """Says, in float64, whether weights meet the target."""
    with jax.enable_x64():
        data = jax.device_put((problem.x.astype(np.float64), problem.y))
    compiled = jax.jit(jax.value_and_grad(problem.loss))

    def evaluate(w: Any) -> tuple[float, np.ndarray]:
        with jax.enable_x64():
            value, grad = compiled(np.asarray(w, np.float64).reshape(problem.start.shape), data)
        return float(value), np.asarray(grad).ravel()

    if problem.kind == "robust":
        return lambda w: np.linalg.norm(evaluate(w)[1]) <= GRADIENT_NORM
    start = problem.start.ravel().astype(np.float64)
    if problem.kind == "squares":
        x = np.asarray(data[0])
        start = np.linalg.solve(x.T @ x + len(x) * problem.l2 * np.eye(len(start)), x.T @ problem.y)
    options = {"ftol": 1e-14, "gtol": 1e-9}
    best = scipy.optimize.minimize(
        evaluate, start, jac=True, method="L-BFGS-B", options=options
    ).fun
    return lambda w: evaluate(w)[0] <= best * (1 + GAP)


def least_budget(
    solve: Callable[[int], Any], reaches: Callable[[Any], bool], limit: float
) -> tuple[int, float] | None:
    """The smallest budget that meets the target, to 6%, and its seconds; None past the limit."""

    def attempt(budget: int) -> tuple[bool, float]:
        start = time.perf_counter()
        weights = np.asarray(solve(budget))
        elapsed = time.perf_counter() - start
        return reaches(weights), elapsed if np.isfinite(weights).all() else math.inf

    jax.block_until_ready(solve(1))
    short, enough = 0, 1
    while not (outcome := attempt(enough))[0]:
        if outcome[1] > limit or enough > 10**5:
            return None
        short, enough = enough, enough * (2 if outcome[1] > limit / 20 else 4)
    while enough - short > max(1, enough // 16):
        if (trial := attempt(middle := (short + enough) // 2))[0]:
            enough, outcome = middle, trial
        else:
            short = middle
    return enough, outcome[1]


def measure(problem: Problem) -> dict[str, Any]:
    """Finds each solver's best variant and least budget, then times them all in turn."""
    order = np.random.default_rng(0).permutation(len(problem.y))
    problem = dataclasses.replace(problem, x=problem.x[order], y=problem.y[order])
    reaches, data = judge(problem), jax.device_put((problem.x, problem.y))
    results: dict[str, Any] = {}
    calls, patience = {}, 60.0
    for name, variants in SOLVERS.items():
        limit = patience
        for variant, solve in variants(problem, data):
            entry = results.setdefault(name, {"patience": patience})
            if (found := least_budget(solve, reaches, limit)) and (
                name not in calls or found[1] < limit
            ):
                budget, limit = found
                entry.update(variant=variant, budget=budget)
                calls[name] = functools.partial(solve, budget)
        if name == "minimize":
            patience = max(0.5, 3 * limit)
        print(name, results.get(name), flush=True)
    jax.clear_caches()
    first = {name: measuring.seconds(call) for name, call in calls.items()}
    for name, seconds in measuring.interleaved(calls, rounds=5, pause=0.2).items():
        results[name].update(seconds=seconds, compile=max(0, first[name] - seconds))
    return results


def report(results: dict[str, Any]) -> str:
    """Milliseconds for each solver and problem, with the ratio to the best peer."""

    def cell(entry: dict[str, Any] | None) -> str | None:
        if entry and "seconds" in entry:
            return f"{1e3 * entry['seconds']:,.{int(entry['seconds'] < 0.01)}f}"
        return entry and f"> {1e3 * entry['patience']:,.0f}"

    def lead(entries: dict[str, Any]) -> float:
        peers = [entries[name] for name in solvers.PEERS if name in entries]
        return min(e.get("seconds", e["patience"]) for e in peers) / entries["minimize"]["seconds"]

    def compiling(name: str) -> str | None:
        times = [r[name]["compile"] for r in problems.values() if "compile" in r.get(name, {})]
        return f"{np.median(times):.1f}" if times else None

    problems = {name: results[name] for name in PROBLEMS}
    rows = [
        {
            "ms": name,
            **{p: cell(r.get(name)) for p, r in problems.items()},
            "compile, s": compiling(name),
        }
        for name in SOLVERS
    ]
    leads = {name: lead(entries) for name, entries in problems.items()}
    rows.append({"ms": "**lead over the best peer**"} | {p: f"{x:.1f}×" for p, x in leads.items()})
    summary = f"The geometric mean of the leads is {geometric_mean(leads.values()):.1f}×."
    return f"{measuring.table(rows)}\n\n{summary} {results['machine']}"


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # Peers warn whenever a budget stops them.
    results = json.loads(FILE.read_text()) if FILE.exists() else {}
    for name in PROBLEMS:
        if name not in results:
            results |= {name: measure(PROBLEMS[name]()), "machine": measuring.machine()}
            FILE.write_text(json.dumps(results, indent=1) + "\n")
    measuring.publish("finite-sums.md", "solvers", report(results))

"""Wall time to the target: whole runs at each method's best setting and budget, taken in turn."""

import functools
import json
import math
import time
from typing import Any

import jax

from benchmarks import measuring, training
from benchmarks.race import protocol, runs
from benchmarks.race.methods import METHODS, Setting

FILE = runs.FILE.with_name("race_times.json")


def _run(method: str, setting: Setting, steps: int, task: training.Task, key: jax.Array) -> Any:
    chosen = METHODS[method]
    params, state = training.train(task, chosen.build(setting, steps), key, steps)
    return chosen.final_params(state, params)


def measure(workload: str) -> dict[str, dict[str, float]]:
    """Seconds to train, seconds to compile, and the score of the run that was timed."""
    task, key = runs.task(workload), jax.random.key(protocol.FRESH_SEEDS[0])
    calls, results = {}, {}
    for method in protocol.entrants(workload):
        entry = protocol.entry(workload, method)
        if math.isfinite(entry.steps):
            jax.clear_caches()  # Or the first to trace the model would pay for all.
            start = time.perf_counter()
            run = functools.partial(_run, method, entry.tuned.setting, math.ceil(entry.steps))
            calls[method] = functools.partial(jax.jit(run).lower(task, key).compile(), task, key)
            results[method] = {"compile": time.perf_counter() - start}
    last = {}
    remembering = {
        m: lambda m=m: last.__setitem__(m, jax.block_until_ready(calls[m]())) for m in calls
    }
    for method, seconds in measuring.interleaved(remembering, rounds=7).items():
        results[method] |= {
            "seconds": seconds,
            "score": float(task.score(last[method], task.held_out)),
        }
        print(workload, method, results[method], flush=True)
    return results


def times(again: bool) -> dict[str, Any]:
    """The saved times, after measuring those that are missing, or all of them."""
    saved = json.loads(FILE.read_text()) if FILE.exists() else {}
    for workload in protocol.WORKLOADS:
        if again or workload not in saved:
            saved |= {workload: measure(workload), "machine": measuring.machine()}
            FILE.write_text(json.dumps(saved, indent=1) + "\n")
    return saved

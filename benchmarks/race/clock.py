"""Wall time to the target: runs at each method's best setting and budget, taken in turn."""

import functools
import json
import math
from statistics import median
from typing import Any

import jax

from benchmarks import measuring, zoo
from benchmarks.race import protocol, runs

FILE = runs.FILE.with_name("race_times.json")
_LONG_RUN = 10  # Seconds. Such a run is timed once.
TIMED = ("adamw", "muon", "soap", "ksgd", "ksgd-default")


def measure(workload: str) -> dict[str, float]:
    """The median seconds over the fresh seeds, without compiling, initialising or scoring."""
    calls, samples = {}, {}
    for method in TIMED:
        entry = protocol.entry(workload, method)
        if math.isfinite(entry.steps):
            run = functools.partial(
                runs.train_and_score, runs.task(workload), entry.variant, entry.tuned.setting
            )
            run(0, 0)
            calls[method] = (
                run,
                math.ceil(entry.steps),
                measuring.seconds(functools.partial(run, 0, 0)),
            )
    for seed in protocol.FRESH_SEEDS:
        for method, (run, steps, overhead) in calls.items():
            if max(samples.setdefault(method, []), default=0) < _LONG_RUN:
                seconds = measuring.seconds(functools.partial(run, steps, seed))
                samples[method].append(seconds - overhead)
    jax.clear_caches()
    return {method: round(median(seconds), 5) for method, seconds in samples.items()}


def times(again: bool) -> dict[str, Any]:
    """The saved times, after measuring those that are missing, or all of them."""
    saved = json.loads(FILE.read_text()) if FILE.exists() else {}
    for workload in zoo.WORKLOADS:
        if again or workload not in saved:
            saved |= {workload: measure(workload), "machine": measuring.machine()}
            FILE.write_text(json.dumps(saved, indent=1) + "\n")
    return saved

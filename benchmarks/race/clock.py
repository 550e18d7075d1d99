"""Wall time to the target: runs at each method's best setting and budget, taken in turn."""

import dataclasses
import functools
import math
from statistics import median

import jax
import optax

from benchmarks.harness import timing
from benchmarks.harness.store import Row, Store
from benchmarks.race import protocol, runs

STORE = Store("race_times", ("workload",), timed=True)
_LONG_RUN = 10  # Seconds. Such a run is timed once.
TIMED = ("adamw", "muon", "soap", "ksgd", "ksgd-default")


def measure(workload: str) -> list[Row]:
    """The median seconds over the fresh seeds, without compiling, initialising or scoring."""
    # A real score may take longer than the run, and its jitter would swamp it.
    task = dataclasses.replace(runs.task(workload), score=lambda params, _: optax.tree.norm(params))
    calls, samples = {}, {}
    for method in TIMED:
        entry = protocol.entry(workload, method)
        if math.isfinite(entry.steps):
            run = functools.partial(runs.train_and_score, task, entry.variant, entry.tuned.setting)
            run(0, 0)
            calls[method] = (
                run,
                math.ceil(entry.steps),
                timing.seconds(functools.partial(run, 0, 0)),
            )
    for seed in protocol.FRESH_SEEDS:
        for method, (run, steps, overhead) in calls.items():
            if max(samples.setdefault(method, []), default=0) < _LONG_RUN:
                seconds = timing.seconds(functools.partial(run, steps, seed))
                samples[method].append(seconds - overhead)
    jax.clear_caches()
    return [{"method": method, "seconds": median(found)} for method, found in samples.items()]


def times(workload: str) -> dict[str, float]:
    """The seconds of each method that reached the target."""
    rows = STORE.rows([workload], functools.partial(measure, workload))
    return {row["method"]: row["seconds"] for row in rows}

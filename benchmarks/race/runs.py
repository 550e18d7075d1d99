"""Training runs, each made once and remembered in a CSV file, so that a study resumes."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from benchmarks import tasks, training
from benchmarks.harness import search
from benchmarks.harness.store import Store
from benchmarks.race.methods import METHODS, Setting

STORE = Store("race", ("workload", "method", "steps", "seed", *Setting._fields))


@functools.cache
def task(workload: str) -> training.Task:
    """A workload of the zoo, or one of the PSGD paper's, which are named like `moons-6`."""
    points, _, layers = workload.partition("-")
    if layers.isdigit():
        return tasks.paper(points, int(layers))
    from benchmarks import zoo  # It needs more packages than the paper's tasks do.

    return zoo.WORKLOADS[workload]()


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(
    build: Callable,
    final_params: Callable,
    task: training.Task,
    setting: Setting,
    options: dict[str, Any],
    steps: int,
    seed: int,
) -> jax.Array:
    optimizer = build(setting, steps, **options)
    params, state = training.train(task, optimizer, jax.random.key(seed), steps)
    return task.score(final_params(state, params), task.held_out)


def train_and_score(
    task: training.Task, method: str, setting: Setting, steps: int, seed: int
) -> float:
    """Makes one run. One program serves every setting, budget and seed."""
    m = METHODS[method]
    result = _run(m.build, m.final_params, task, setting, m.options or {}, steps, seed)
    return search.finite_or_worst(result)


def score(workload: str, method: str, setting: Setting, steps: int, seed: int) -> float:
    """The score of a run, from the file if it is there. A run that diverged scores infinity."""
    key = workload, method, steps, seed, *(f"{x:.3g}" for x in setting)
    return STORE.score(key, lambda: train_and_score(task(workload), method, setting, steps, seed))

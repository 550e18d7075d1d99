"""Training runs, each made once and remembered in a CSV file, so that a study resumes."""

import csv
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import training
from benchmarks.race.methods import METHODS, Setting

FILE = Path(__file__).parents[1] / "results" / "race.csv"
_COLUMNS = ("workload", "method", "steps", "seed", *Setting._fields, "score")


@functools.cache
def task(workload: str) -> training.Task:
    """A workload of the zoo, or one of the PSGD paper's, which are named like `moons-6`."""
    from benchmarks import tasks  # A run on a task that is given needs no data packages.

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
    score = task.score(final_params(state, params), task.held_out)
    return jnp.where(jnp.isfinite(score), score, jnp.inf)


def train_and_score(
    task: training.Task, method: str, setting: Setting, steps: int, seed: int
) -> float:
    """Makes one run. One program serves every setting, budget and seed."""
    m = METHODS[method]
    return float(_run(m.build, m.final_params, task, setting, m.options or {}, steps, seed))


@functools.cache
def _saved() -> dict[tuple[str, ...], float]:
    if not FILE.exists():
        FILE.write_text(",".join(_COLUMNS) + "\n")
    rows = list(csv.reader(FILE.read_text().splitlines()))[1:]
    return {tuple(row[:-1]): float(row[-1]) for row in rows}


def score(workload: str, method: str, setting: Setting, steps: int, seed: int) -> float:
    """The score of a run, from the file if it is there. A run that diverged scores infinity."""
    row: Any = (workload, method, str(steps), str(seed), *(f"{x:.3g}" for x in setting))
    if row not in _saved():
        result = f"{train_and_score(task(workload), method, setting, steps, seed):.5g}"
        _saved()[row] = float(result)
        with FILE.open("a") as file:
            print(*row, result, sep=",", file=file)
        print(*row, result, flush=True)
    return _saved()[row]

"""Training runs, each made once and remembered in a CSV file, so that a study resumes."""

import csv
import functools
import math
from pathlib import Path
from typing import Any

import jax

from benchmarks import tasks, training
from benchmarks.race.methods import METHODS, Setting

FILE = Path(__file__).parents[1] / "results" / "race.csv"
_COLUMNS = ("workload", "method", "steps", "seed", *Setting._fields, "score")


@functools.cache
def task(workload: str) -> training.Task:
    """The task named like `mlp`, `mlp*4` (four times the width) or `moons-6` (the paper's)."""
    points, _, layers = workload.partition("-")
    if layers:
        return tasks.paper(points, int(layers))
    name, _, scale = workload.partition("*")
    return getattr(tasks, name)(float(scale or 1))


@functools.partial(jax.jit, static_argnames=("method", "friction"))
def _train_and_score(
    task: training.Task,
    method: str,
    setting: Setting,
    friction: float | None,
    steps: int,
    seed: int,
) -> jax.Array:
    chosen = METHODS[method]
    optimizer = chosen.build(setting._replace(friction=friction or setting.friction), steps)
    params, state = training.train(task, optimizer, jax.random.key(seed), steps)
    return task.score(chosen.final_params(state, params), task.held_out)


def train_and_score(workload: str, method: str, setting: Setting, steps: int, seed: int) -> float:
    """Makes one run. A run that diverged scores infinity."""
    friction = None if METHODS[method].traces_friction else setting.friction
    result = float(_train_and_score(task(workload), method, setting, friction, steps, seed))
    return result if math.isfinite(result) else math.inf


@functools.cache
def _saved() -> dict[tuple[str, ...], float]:
    if not FILE.exists():
        FILE.write_text(",".join(_COLUMNS) + "\n")
    rows = list(csv.reader(FILE.read_text().splitlines()))[1:]
    return {tuple(row[:-1]): float(row[-1]) for row in rows}


def score(workload: str, method: str, setting: Setting, steps: int, seed: int) -> float:
    """The score of a run, from the file if it is there."""
    row: Any = (workload, method, str(steps), str(seed), *(f"{x:.3g}" for x in setting))
    if row not in _saved():
        result = f"{train_and_score(workload, method, setting, steps, seed):.5g}"
        _saved()[row] = float(result)
        with FILE.open("a") as file:
            print(*row, result, sep=",", file=file)
        print(*row, result, flush=True)
    return _saved()[row]

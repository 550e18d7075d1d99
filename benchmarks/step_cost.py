"""The cost of PSGD's update, beside clipped Adam's and clipped SGD's."""

import functools
import math

import jax
import optax

from benchmarks import updates
from benchmarks.harness import tables
from benchmarks.harness.store import Row, Store

STORE = Store("step_cost", ("parameters", "leaves"), timed=True)
TREES = [(10**4, 20), (10**6, 100), (10**6, 1000), (25 * 10**6, 100), (10**8, 200)]
COLUMNS = {
    "psgd_ms": "psgd, ms",
    "adam_over_psgd": "speed-up on Adam",
    "sgd_over_psgd": "speed-up on SGD",
    "psgd_over_floor": "time / floor",
}


def measure(size: int, leaves: int) -> list[Row]:
    """On dense layers of several shapes."""
    side = math.sqrt(size / (leaves / 2))
    aspects = [(1, 2, 0.5, 1.5)[index % 4] for index in range(leaves // 2)]
    grads = updates.random_tree([updates.dense(round(side * a), round(side / a)) for a in aspects])
    steppers = {n: updates.stepper(n, grads) for n in ("psgd", "clipped adam", "clipped sgd")}
    # An addition in place moves three numbers per parameter. PSGD must move six: it reads the
    # gradient twice, and reads and writes the momentum and the parameter.
    copy = optax.tree.zeros_like(grads)
    steppers["add"] = updates.Stepper(lambda x, y: (optax.tree.add(x, y),), (copy,), (grads,))
    psgd, adam, sgd, add = updates.costs(steppers, rounds=9)
    temporary = steppers["psgd"].step.memory_analysis().temp_size_in_bytes
    row = {
        "psgd_ms": 1e3 * psgd["step_s"],
        "adam_over_psgd": adam["step_s"] / psgd["step_s"],
        "sgd_over_psgd": sgd["step_s"] / psgd["step_s"],
        "psgd_over_floor": psgd["step_s"] / (2 * add["step_s"]),
        "temporary_over_largest_leaf": temporary / max(g.nbytes for g in jax.tree.leaves(grads)),
    }
    return [row | {"psgd_compile_s": psgd["compile_s"], "adam_compile_s": adam["compile_s"]}]


def _cells(size: int, leaves: int) -> dict[str, str]:
    (row,) = STORE.rows((size, leaves), functools.partial(measure, size, leaves))
    cells = {title: f"{row[column]:.3g}" for column, title in COLUMNS.items()}
    return {"parameters": f"{size:,}", "leaves": f"{leaves:,}"} | cells


if __name__ == "__main__":
    STORE.forget_if_asked(__doc__)
    table = tables.table([_cells(*tree) for tree in TREES])
    tables.publish("speed.md", "step cost", table, STORE.machines())

"""How the time of an update grows with the model."""

import functools
import math

from benchmarks import updates
from benchmarks.harness import tables
from benchmarks.harness.store import Row, Store

STORE = Store("scaling", ("optimizer",), timed=True)
OPTIMIZERS = ("sgd", "esgd", "svrg_cm", "clipped sgd", "psgd", "ksgd")
LAYERS, WIDTH = 10, 256
SIZES = {
    "base": (LAYERS, WIDTH),
    "10× the layers": (10 * LAYERS, WIDTH),
    "10× the parameters": (LAYERS, round(WIDTH * math.sqrt(10))),
}


def growth(name: str) -> list[Row]:
    """The time of a step and of compilation, relative to the base model's."""
    steppers = {
        size: updates.stepper(name, updates.random_tree([updates.dense(width, width)] * layers))
        for size, (layers, width) in SIZES.items()
    }
    base, *larger = updates.costs(steppers, rounds=1 if name == "ksgd" else 5)
    return [
        {"size": row["name"]} | {k: row[f"{k}_s"] / base[f"{k}_s"] for k in ("step", "compile")}
        for row in larger
    ]


def _cells(name: str) -> dict[str, str]:
    return {"optimizer": name} | {
        f"{cost}, at {row['size']}": f"{row[cost]:.1f}×"
        for row in STORE.rows([name], functools.partial(growth, name))
        for cost in ("step", "compile")
    }


if __name__ == "__main__":
    STORE.forget_if_asked(__doc__)
    table = tables.table([_cells(name) for name in OPTIMIZERS])
    tables.publish("speed.md", "scaling", table, STORE.machines())

"""KSGD's state, compile time and step on large models, beside Adam's and Muon's."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from benchmarks import updates
from benchmarks.harness import tables
from benchmarks.harness.store import Row, Store
from benchmarks.updates import dense, shaped

STORE = Store("large_models", ("model",), timed=True)


def _densenet() -> list[Any]:
    """The shapes of Huang et al.'s DenseNet-121."""

    def normed_convolution(window: int, inputs: int, outputs: int) -> dict[str, Any]:
        norm = {"scale": shaped(inputs), "bias": shaped(inputs)}
        return {"norm": norm, "conv": {"kernel": shaped(window, window, inputs, outputs)}}

    layers, width = [normed_convolution(7, 3, 64)], 64
    for block, depth in enumerate((6, 12, 24, 16)):
        if block:
            layers.append(normed_convolution(1, width, width := width // 2))
        for _ in range(depth):
            layers += [normed_convolution(1, width, 128), normed_convolution(3, 128, 32)]
            width += 32
    return [*layers, dense(width, 1000)]


MODELS: dict[str, Callable[[], Any]] = {
    "an MLP of three layers": lambda: [dense(40, 64), dense(64, 64), dense(64, 10)],
    "a small transformer": functools.partial(updates.transformer, "small"),
    "128 pairs of 4096×8 adapters": lambda: [[shaped(4096, 8), shaped(8, 4096)]] * 128,
    "50 layers of different shapes": lambda: [dense(64 + 8 * n, 72 + 8 * n) for n in range(50)],
    "DenseNet-121": _densenet,
    "GPT-2": functools.partial(updates.transformer, "GPT-2"),
}


def measure(model: str) -> list[Row]:
    """KSGD and Adam, and on GPT-2 Muon. Only one is in memory at a time."""
    grads = updates.random_tree(MODELS[model]())

    def alone(name: str) -> Row:
        stepper = updates.stepper(name, grads)
        state = sum(leaf.nbytes for leaf in jax.tree.leaves(stepper.carry[1]))
        (row,) = updates.costs({name: stepper}, rounds=1)
        figures = {"state_mb": state / 1e6, "compile_s": row["compile_s"]}
        return {"optimizer": name} | figures | {"step_ms": 1e3 * row["step_s"]}

    return [alone(name) for name in ("ksgd", "adam", "muon")[: 3 if model == "GPT-2" else 2]]


def _cells(model: str) -> list[dict[str, str]]:
    """A row for each peer: KSGD's figure, and what multiple of the peer's that is."""
    ours, *peers = STORE.rows([model], functools.partial(measure, model))
    columns = {"state_mb": "state, MB", "compile_s": "compile, s", "step_ms": "step, ms"}
    return [
        {"model": model, "beside": peer["optimizer"].title()}
        | {
            title: f"{float(f'{ours[x]:.3g}'):,g} ({ours[x] / peer[x]:.2g}×)"
            for x, title in columns.items()
        }
        for peer in peers
    ]


if __name__ == "__main__":
    STORE.forget_if_asked(__doc__)
    table = tables.table([row for model in MODELS for row in _cells(model)])
    tables.publish("scale.md", "large models", table, STORE.machines())

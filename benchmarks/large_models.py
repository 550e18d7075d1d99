"""`python -m benchmarks.large_models`: KSGD's state, compile time and step, beside its peers'."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks import interfaces, measuring

_STEPS = 32  # Enough to take in one of KSGD's fits.


def _shaped(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.float32)


def _dense(inputs: int, outputs: int) -> dict[str, jax.ShapeDtypeStruct]:
    return {"kernel": _shaped(inputs, outputs), "bias": _shaped(outputs)}


def _densenet() -> list[Any]:
    """The shapes of Huang et al.'s DenseNet-121."""

    def normed_convolution(window: int, inputs: int, outputs: int) -> dict[str, Any]:
        norm = {"scale": _shaped(inputs), "bias": _shaped(inputs)}
        return {"norm": norm, "conv": {"kernel": _shaped(window, window, inputs, outputs)}}

    layers, width = [normed_convolution(7, 3, 64)], 64
    for block, depth in enumerate((6, 12, 24, 16)):
        if block:
            layers.append(normed_convolution(1, width, width := width // 2))
        for _ in range(depth):
            layers += [normed_convolution(1, width, 128), normed_convolution(3, 128, 32)]
            width += 32
    return [*layers, _dense(width, 1000)]


MODELS: dict[str, Callable[[], Any]] = {
    "an MLP of three layers": lambda: [_dense(40, 64), _dense(64, 64), _dense(64, 10)],
    "a small transformer": functools.partial(interfaces.shapes, "small"),
    "128 pairs of 4096×8 adapters": lambda: [[_shaped(4096, 8), _shaped(8, 4096)]] * 128,
    "50 layers of different shapes": lambda: [_dense(64 + 8 * n, 72 + 8 * n) for n in range(50)],
    "DenseNet-121": _densenet,
    "GPT-2": functools.partial(interfaces.shapes, "GPT-2"),
}


def row(model: str) -> dict[str, str]:
    """Each cell is KSGD's figure, and then Adam's. On GPT-2 Muon's step follows."""
    grads = optax.tree.random_like(jax.random.key(0, impl="unsafe_rbg"), MODELS[model]())
    state, compiling, stepping = [], [], []
    for name in ("ksgd", "adam", "muon")[: 3 if model == "GPT-2" else 2]:
        stepper = interfaces.plain(interfaces.factory(name), jax.tree.map(jnp.copy, grads), grads)
        jax.clear_caches()
        state.append(sum(leaf.nbytes for leaf in jax.tree.leaves(stepper.carry[1])) / 1e6)
        compiling.append(stepper.compile())
        jax.block_until_ready(stepper())
        steps = 1 if name == "muon" else _STEPS
        stepping.append(1e3 * measuring.seconds(functools.partial(stepper.repeat, steps)) / steps)
    figures = {"state, MB": state, "compile, s": compiling, "step, ms": stepping}
    return {"model": model} | {
        title: " / ".join(f"{float(f'{x:.3g}'):,g}" for x in found)
        for title, found in figures.items()
    }


if __name__ == "__main__":
    table = measuring.table([row(model) for model in MODELS])
    measuring.publish("scale.md", "large models", f"{table}\n\n{measuring.machine()}")

"""The cost of PSGD's update beside its Optax peers: `python -m benchmarks.step_cost`."""

import functools
import math

import jax
import jax.numpy as jnp
import optax

import symoptax
from benchmarks import measuring

TREES = [(10**4, 2), (10**4, 20), (10**6, 2), (10**6, 100), (10**6, 1000)]
TREES += [(25 * 10**6, 2), (25 * 10**6, 100), (25 * 10**6, 1000), (10**8, 200)]
OPTIMIZERS = {
    "psgd": symoptax.psgd(1e-3),
    "adam": optax.chain(optax.clip_by_global_norm(5.0), optax.adam(1e-3)),
    "sgd": optax.chain(optax.clip_by_global_norm(5.0), optax.sgd(1e-3, 0.9)),
}


def dense_layers(size: int, leaves: int) -> list[jax.Array]:
    """Kernels of several shapes, each with a bias."""
    side = math.sqrt(size / (leaves / 2))
    ratios = [(1, 2, 0.5, 1.5)[index % 4] for index in range(leaves // 2)]
    shapes = [(round(side * ratio), round(side / ratio)) for ratio in ratios]
    return [jnp.full(s, 0.1, jnp.float32) for shape in shapes for s in (shape, shape[1:])]


def apply(
    optimizer: optax.GradientTransformation, params: list, state: optax.OptState, grads: list
) -> tuple:
    """The work that is timed."""
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def measure(size: int, leaves: int) -> dict[str, str]:
    """One row of the table."""
    fresh = functools.partial(dense_layers, size, leaves)
    grads = fresh()
    steppers = {
        name: measuring.Stepper(functools.partial(apply, tx), (fresh(), tx.init(grads)), grads)
        for name, tx in OPTIMIZERS.items()
    }
    # An addition in place moves three numbers per parameter. PSGD must move six: it reads the
    # gradient twice, and reads and writes the momentum and the parameter.
    steppers["add"] = measuring.Stepper(lambda x, y: (optax.tree.add(x, y),), (fresh(),), grads)
    compiling = {name: stepper.compile() for name, stepper in steppers.items()}
    time = measuring.interleaved(steppers)
    temporary = steppers["psgd"].step.memory_analysis().temp_size_in_bytes
    return {
        "parameters": f"{size:,}",
        "leaves": f"{leaves:,}",
        "psgd, ms": f"{1e3 * time['psgd']:.3g}",
        "speed-up on Adam": f"{time['adam'] / time['psgd']:.2f}",
        "speed-up on SGD": f"{time['sgd'] / time['psgd']:.2f}",
        "time / floor": f"{time['psgd'] / (2 * time['add']):.2f}",
        "temporary / largest leaf": f"{temporary / max(g.nbytes for g in grads):.2f}",
        "compile, s": f"{compiling['psgd']:.2f}",
        "Adam's compile, s": f"{compiling['adam']:.2f}",
    }


if __name__ == "__main__":
    rows = [measure(*tree) for tree in TREES]
    measuring.publish("speed.md", "step cost", f"{measuring.table(rows)}\n\n{measuring.machine()}")

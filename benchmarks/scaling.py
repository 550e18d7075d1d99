"""`python -m benchmarks.scaling`: what a larger model costs, in time and in state."""

import functools
import math

import jax
import jax.numpy as jnp
import optax

import symoptax
from benchmarks import interfaces, measuring

LAYERS, WIDTH = 10, 256
SIZES = {
    "base": (LAYERS, WIDTH),
    "10× the layers": (10 * LAYERS, WIDTH),
    "10× the parameters": (LAYERS, round(WIDTH * math.sqrt(10))),
}
OPTIMIZERS = ("sgd", "esgd", "sg_symp", "svrg_cm", "clipped sgd", "psgd", "sg_symp_adv", "rgd")
OPTIMIZERS += ("muon", "ksgd")
STEPS = 32  # KSGD is timed over enough steps to take in its fits.


def _steps(stepper: measuring.Stepper) -> None:
    for _ in range(STEPS):
        jax.block_until_ready(stepper())


def growth(name: str) -> dict[str, str]:
    """The time of a step and of compilation, relative to the base model's."""
    calls, compiling = {}, {}
    for size, (layers, width) in SIZES.items():
        shapes = [{"kernel": jnp.zeros((width, width)), "bias": jnp.zeros(width)}] * layers
        grads = optax.tree.random_like(jax.random.key(0, impl="unsafe_rbg"), shapes)
        jax.clear_caches()
        stepper = interfaces.plain(interfaces.factory(name), jax.tree.map(jnp.copy, grads), grads)
        compiling[size] = stepper.compile()
        calls[size] = functools.partial(_steps, stepper) if name == "ksgd" else stepper
    times = measuring.interleaved(calls, rounds=3)
    base, *larger = SIZES
    return {"optimizer": name} | {
        size: f"{times[size] / times[base]:.1f} / {compiling[size] / compiling[base]:.1f}"
        for size in larger
    }


def state_per_device() -> str:
    """GPT-2's optimizer state, where arrays of a parameter's shape are split and others are not."""
    params = interfaces.shapes("GPT-2")
    split = {leaf.shape for leaf in jax.tree.leaves(params)}

    def row(name: str, optimizer: optax.GradientTransformation) -> dict[str, str]:
        leaves = jax.tree.leaves(jax.eval_shape(optimizer.init, params))
        sizes = [(x.size * x.dtype.itemsize / 1e9, x.shape in split) for x in leaves]
        return {"GB per device": name} | {
            f"on {devices}": f"{sum(size / devices**shared for size, shared in sizes):.2f}"
            for devices in (1, 8, 64)
        }

    return measuring.table([row("ksgd", symoptax.ksgd()), row("adam", optax.adam(1e-3))])


if __name__ == "__main__":
    measuring.publish("ksgd.md", "state", state_per_device())
    table = measuring.table([growth(name) for name in OPTIMIZERS])
    measuring.publish("speed.md", "scaling", f"{table}\n\n{measuring.machine()}")

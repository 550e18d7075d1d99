"""`python -m benchmarks.scaling`: what a larger model costs in time."""

import functools
import math

import jax
import jax.numpy as jnp
import optax

from benchmarks import interfaces, measuring

LAYERS, WIDTH = 10, 256
SIZES = {
    "base": (LAYERS, WIDTH),
    "10× the layers": (10 * LAYERS, WIDTH),
    "10× the parameters": (LAYERS, round(WIDTH * math.sqrt(10))),
}
OPTIMIZERS = ("sgd", "esgd", "sg_symp", "svrg_cm", "clipped sgd", "psgd", "sg_symp_adv", "rgd")
OPTIMIZERS += ("adam", "muon", "ksgd")
STEPS = 32  # KSGD is timed over enough steps to take in its fits.


def growth(name: str) -> dict[str, str]:
    """The time of a step and of compilation, relative to the base model's."""
    calls, compiling = {}, {}
    for size, (layers, width) in SIZES.items():
        shapes = [{"kernel": jnp.zeros((width, width)), "bias": jnp.zeros(width)}] * layers
        grads = optax.tree.random_like(jax.random.key(0, impl="unsafe_rbg"), shapes)
        jax.clear_caches()
        stepper = interfaces.plain(interfaces.factory(name), jax.tree.map(jnp.copy, grads), grads)
        compiling[size] = stepper.compile()
        calls[size] = functools.partial(stepper.repeat, STEPS) if name == "ksgd" else stepper
    times = measuring.interleaved(calls, rounds=3)
    base, *larger = SIZES
    return {"optimizer": name} | {
        size: f"{times[size] / times[base]:.1f} / {compiling[size] / compiling[base]:.1f}"
        for size in larger
    }


if __name__ == "__main__":
    table = measuring.table([growth(name) for name in OPTIMIZERS])
    measuring.publish("speed.md", "scaling", f"{table}\n\n{measuring.machine()}")

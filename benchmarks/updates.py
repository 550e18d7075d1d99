"""What an optimizer's own update costs. No forward pass is there to hide a slow one."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

import symoptax
from benchmarks import models
from benchmarks.harness import timing
from benchmarks.harness.store import Row
from benchmarks.race.methods import METHODS, Setting

FIT_PERIOD = 32  # Enough steps to take in one of KSGD's fits.
_LATE_STEP = 100_000  # By then KSGD has settled to its usual frequency of fits.
TRANSFORMERS = {
    "small": (models.Transformer(64, 32, 1, 4), 32),
    "GPT-2": (models.Transformer(50257, 768, 12, 12, tie_head=True), 1024),
}
Factory = Callable[[Any], optax.GradientTransformation]
PEERS: dict[str, Factory] = {
    "adam": optax.adam,
    "sgd": lambda rate: optax.sgd(rate, 0.9),
    "clipped adam": lambda rate: optax.chain(optax.clip_by_global_norm(5), optax.adam(rate)),
    "clipped sgd": lambda rate: optax.chain(optax.clip_by_global_norm(5), optax.sgd(rate, 0.9)),
    "muon": lambda rate: optax.with_extra_args_support(
        METHODS["muon"].build(Setting(rate, 0.05, 0.0), 10**6)
    ),
}
# The variants that differ from SG-Symp only in their scalars are left out.
NEAREST = dict.fromkeys(("esgd", "sg_symp", "svrg_cm"), "sgd")
NEAREST |= dict.fromkeys(("psgd", "sg_symp_adv", "rgd"), "clipped sgd") | {"ksgd": "muon"}


def factory(name: str) -> Factory:
    """Ours or a peer, as a function of the rate."""
    return PEERS.get(name) or getattr(symoptax, name)


def shaped(*shape: int) -> jax.ShapeDtypeStruct:
    """The shape of a parameter."""
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def dense(inputs: int, outputs: int) -> dict[str, jax.ShapeDtypeStruct]:
    """The shapes of a dense layer."""
    return {"kernel": shaped(inputs, outputs), "bias": shaped(outputs)}


def transformer(name: str) -> Any:
    """The shapes of a transformer."""
    module, context = TRANSFORMERS[name]
    return jax.eval_shape(module.init, jax.random.key(0), jnp.zeros((1, context), int))["params"]


def random_tree(shapes: Any) -> Any:
    """Normal numbers, from the generator that is quickest on a CPU."""
    return optax.tree.random_like(jax.random.key(0, impl="unsafe_rbg"), shapes)


def value_fn(params: Any) -> jax.Array:
    """A cheap loss, for SVRG's second gradient."""
    return sum(jnp.sum(leaf * leaf) for leaf in jax.tree.leaves(params))


def apply(tx: optax.GradientTransformation, params: Any, state: Any, grads: Any) -> tuple:
    """The work that is timed: `update` and `apply_updates`."""
    updates, state = tx.update(grads, state, params, value_fn=value_fn)
    return optax.apply_updates(params, updates), state


def late(state: Any) -> Any:
    """A state with its counts moved on."""
    return jax.tree.map(lambda x: x + _LATE_STEP if x.dtype == "int32" and not x.ndim else x, state)


@dataclasses.dataclass
class Stepper:
    """Calls `step(*carry, *fixed)` again and again, feeding back what it returns."""

    step: Callable[..., tuple]
    carry: tuple
    fixed: tuple
    eager: bool = False
    period: int = 1

    def run(self, steps: int, queued: bool = False) -> tuple:
        """Takes some steps, and waits for each unless they are `queued`."""
        for _ in range(steps):
            self.carry = self.step(*self.carry, *self.fixed)
            if not queued:
                jax.block_until_ready(self.carry)
        return self.carry

    def compile(self) -> None:
        """Compiles the step, with the carry donated."""
        donating = jax.jit(self.step, donate_argnums=range(len(self.carry)))
        self.step = donating.lower(*self.carry, *self.fixed).compile()


def plain(make: Factory, params: Any, grads: Any) -> Stepper:
    """Optax's own interface."""
    tx = make(1e-3)
    return Stepper(functools.partial(apply, tx), (params, late(tx.init(params))), (grads,))


def stepper(name: str, grads: Any, interface: Callable[..., Stepper] = plain) -> Stepper:
    """An optimizer, on parameters of its own."""
    made = interface(factory(name), jax.tree.map(jnp.copy, grads), grads)
    return dataclasses.replace(made, period=FIT_PERIOD if name == "ksgd" else 1)


def costs(steppers: Mapping[str, Stepper], rounds: int, queued: bool = False) -> list[Row]:
    """For each in turn, the mean step over its period, the time to compile and the peak memory."""
    rows, calls = {}, {}
    for name, each in steppers.items():
        rows[name] = {"compile_s": None, "peak_bytes": None}
        if not each.eager:
            jax.clear_caches()
            compiling, memory = timing.seconds(each.compile), each.step.memory_analysis()
            peak = memory.argument_size_in_bytes + memory.temp_size_in_bytes
            rows[name] = {"compile_s": compiling, "peak_bytes": peak}
        each.run(1)
        calls[name] = functools.partial(each.run, each.period, queued)
    times = timing.interleaved(calls, rounds, warm_up=False)
    return [{"name": n, "step_s": times[n] / steppers[n].period} | rows[n] for n in steppers]

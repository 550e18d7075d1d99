"""Each optimizer through each interface, beside its nearest Optax peer.

`python -m benchmarks.interfaces` measures what `benchmarks/results` lacks, and reports. Only the
update is timed, so no forward pass hides a slow optimizer.
"""

import functools
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import PartitionSpec as P

import symoptax
import symoptax.flax
from benchmarks import measuring, models
from benchmarks.race.methods import METHODS, Setting

FILE = Path(__file__).parent / "results" / "interfaces.json"
MODELS = {
    "small": (models.Transformer(64, 32, 1, 4), 32),
    "GPT-2": (models.Transformer(50257, 768, 12, 12, tie_head=True), 1024),
}
Factory = Callable[[Any], optax.GradientTransformation]
PEERS: dict[str, Factory] = {
    "adam": optax.adam,
    "sgd": lambda rate: optax.sgd(rate, 0.9),
    "clipped sgd": lambda rate: optax.chain(optax.clip_by_global_norm(5), optax.sgd(rate, 0.9)),
    "muon": lambda rate: optax.with_extra_args_support(
        METHODS["muon"].build(Setting(rate, 0.05, 0.0), 10**6)
    ),
}
NEAREST = dict.fromkeys(("esgd", "sg_symp", "sg_symp_adapt", "sg_symp_warm", "svrg_cm"), "sgd")
NEAREST |= dict.fromkeys(("psgd", "sg_symp_adv", "rgd"), "clipped sgd") | {"ksgd": "muon"}
# The large model leaves out the variants that differ from SG-Symp only in their scalars.
ONLY_SMALL = ("sg_symp_adapt", "sg_symp_warm")


def _value_fn(params: Any) -> jax.Array:
    return sum(jnp.sum(leaf * leaf) for leaf in jax.tree.leaves(params))


def _update(tx: optax.GradientTransformation, params: Any, state: Any, grads: Any) -> tuple:
    updates, state = tx.update(grads, state, params, value_fn=_value_fn)
    return optax.apply_updates(params, updates), state


def _late(state: Any) -> Any:
    """The state at step 10,000, when KSGD has settled to its usual frequency of fits."""
    return jax.tree.map(lambda x: x + 10_000 if x.dtype == jnp.int32 and not x.ndim else x, state)


def factory(name: str) -> Factory:
    """Ours or a peer, as a function of the rate."""
    return PEERS.get(name) or getattr(symoptax, name)


def shapes(model: str) -> Any:
    """The shapes of a model's parameters."""
    module, context = MODELS[model]
    return jax.eval_shape(module.init, jax.random.key(0), jnp.zeros((1, context), int))["params"]


def plain(make: Factory, params: Any, grads: Any, late: bool = True) -> measuring.Stepper:
    """`update` and `apply_updates`."""
    state = (tx := make(1e-3)).init(params)
    carry = params, _late(state) if late else state
    return measuring.Stepper(functools.partial(_update, tx), carry, grads)


def _linen(make: Factory, params: Any, grads: Any) -> measuring.Stepper:
    def step(state: Any, grads: Any) -> tuple:
        return (state.apply_gradients(grads=grads, value_fn=_value_fn),)

    state = symoptax.flax.TrainState.create(apply_fn=None, params=params, tx=make(1e-3))
    state = state.replace(step=jnp.int32(0), opt_state=_late(state.opt_state))
    return measuring.Stepper(step, (state,), grads)


def _nnx(make: Factory, params: Any, grads: Any) -> measuring.Stepper:
    model = nnx.Dict(weights=nnx.data(jax.tree.map(nnx.Param, params)))
    graph, state = nnx.split((model, nnx.Optimizer(model, make(1e-3), wrt=nnx.Param)))

    def step(state: Any, grads: Any) -> tuple:
        model, optimizer = nnx.merge(graph, state)
        wrapped = nnx.State({"weights": jax.tree.map(nnx.Param, grads)})
        optimizer.update(model, wrapped, value_fn=_value_fn)
        return (nnx.state((model, optimizer)),)

    return measuring.Stepper(step, (_late(state),), grads)


def _sweep(make: Factory, params: Any, grads: Any) -> measuring.Stepper:
    def step(params: Any, state: Any, rates: jax.Array, grads: Any) -> tuple:
        return jax.vmap(lambda rate, *rest: _update(make(rate), *rest))(rates, params, state, grads)

    trees = params, _late(make(1e-3).init(params)), grads
    *carry, grads = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (64, *leaf.shape)), trees)
    return measuring.Stepper(step, tuple(carry), jnp.geomspace(1e-4, 1e-2, 64), grads)


def _mesh(make: Factory, params: Any, grads: Any) -> measuring.Stepper:
    mesh = jax.sharding.Mesh(jax.devices()[:2], "model")  # Auto, since Muon fails on Explicit.
    known = {leaf.shape for leaf in jax.tree.leaves(params)}

    def place(leaf: jax.Array) -> jax.Array:
        split = leaf.ndim > 1 and leaf.shape in known
        spec = P(*[None] * (leaf.ndim - 1), "model") if split else P()
        return jax.device_put(leaf, jax.sharding.NamedSharding(mesh, spec))

    unplaced = plain(make, params, grads)
    carry, grads = jax.tree.map(place, (unplaced.carry, grads))

    def step(*args: Any) -> tuple:
        return jax.lax.with_sharding_constraint(unplaced.step(*args), shardings)

    shardings = jax.tree.map(lambda leaf: leaf.sharding, carry)
    return measuring.Stepper(step, carry, grads)


INTERFACES = {
    "jit": plain,
    "linen": _linen,
    "NNX": _nnx,
    "eager": plain,
    "vmap": _sweep,
    "mesh": _mesh,
}


def measure(model: str, interface: str, names: list[str]) -> dict[str, list[float | None]]:
    """Seconds a step, seconds to compile and peak bytes, for optimizers that take turns."""
    grads = optax.tree.random_like(jax.random.key(0, impl="unsafe_rbg"), shapes(model))
    steppers, results = {}, {}
    for name in names:
        jax.clear_caches()
        make = factory(name)
        stepper = steppers[name] = INTERFACES[interface](make, jax.tree.map(jnp.copy, grads), grads)
        if interface == "eager":
            results[name] = [None, None]
        else:
            compiling, memory = stepper.compile(), stepper.step.memory_analysis()
            results[name] = [compiling, memory.argument_size_in_bytes + memory.temp_size_in_bytes]
    rounds = 7 if model == "small" else 1 if "muon" in names else 3
    return {n: [t, *results[n]] for n, t in measuring.interleaved(steppers, rounds).items()}


def report(results: dict[str, Any], model: str) -> str:
    """Each cell is ours over the peer's: time / compile time / peak memory."""
    rows: dict[str, dict[str, str]] = {}
    for interface in INTERFACES:
        for name, peer in NEAREST.items():
            if name in (group := results.get(f"{model}, {interface}, {peer}", {})):
                ratios = [
                    f"{a / b:.2f}" for a, b in zip(group[name], group[peer], strict=True) if b
                ]
                first = {"optimizer": name, "peer": peer, "ms": f"{1e3 * group[name][0]:.4g}"}
                rows.setdefault(name, first)[interface] = " / ".join(ratios)
    return f"{measuring.table(list(rows.values()))}\n\n{results['machine']}"


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    results = json.loads(FILE.read_text()) if FILE.exists() else {}
    for model in MODELS:
        for interface, peer in (
            (i, p) for i in INTERFACES for p in dict.fromkeys(NEAREST.values())
        ):
            key, start = f"{model}, {interface}, {peer}", time.perf_counter()
            if key in results or (model, interface) == ("GPT-2", "vmap"):  # That needs 95 GB.
                continue
            ours = [
                n
                for n, p in NEAREST.items()
                if p == peer and (model == "small" or n not in ONLY_SMALL)
            ]
            results |= {
                key: measure(model, interface, [peer, *ours]),
                "machine": measuring.machine(),
            }
            FILE.write_text(json.dumps(results) + "\n")
            print(key, f"{time.perf_counter() - start:.0f} s", flush=True)
        measuring.publish("speed.md", model, report(results, model))

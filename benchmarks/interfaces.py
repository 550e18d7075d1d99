"""Each update through each interface, beside its nearest Optax peer."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec as P

import symoptax.flax
from benchmarks import updates
from benchmarks.harness import plots, tables
from benchmarks.harness.store import Row, Store
from benchmarks.updates import NEAREST, Factory, Stepper

STORE = Store("interfaces", ("model", "interface", "peer"), timed=True)
_LANES = 64


def _linen(make: Factory, params: Any, grads: Any) -> Stepper:
    def step(state: Any, grads: Any) -> tuple:
        return (state.apply_gradients(grads=grads, value_fn=updates.value_fn),)

    state = symoptax.flax.TrainState.create(apply_fn=None, params=params, tx=make(1e-3))
    state = state.replace(step=jnp.int32(0), opt_state=updates.late(state.opt_state))
    return Stepper(step, (state,), (grads,))


def _nnx(make: Factory, params: Any, grads: Any) -> Stepper:
    model = nnx.Dict(weights=nnx.data(jax.tree.map(nnx.Param, params)))
    graph, state = nnx.split((model, nnx.Optimizer(model, make(1e-3), wrt=nnx.Param)))

    def step(state: Any, grads: Any) -> tuple:
        model, optimizer = nnx.merge(graph, state)
        wrapped = nnx.State({"weights": jax.tree.map(nnx.Param, grads)})
        optimizer.update(model, wrapped, value_fn=updates.value_fn)
        return (nnx.state((model, optimizer)),)

    return Stepper(step, (updates.late(state),), (grads,))


def _eager(make: Factory, params: Any, grads: Any) -> Stepper:
    return dataclasses.replace(updates.plain(make, params, grads), eager=True)


def _sweep(make: Factory, params: Any, grads: Any) -> Stepper:
    @jax.vmap
    def step(params: Any, state: Any, rate: jax.Array, grads: Any) -> tuple:
        return updates.apply(make(rate), params, state, grads)

    trees = updates.plain(make, params, grads).carry, grads
    carry, grads = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (_LANES, *leaf.shape)), trees)
    return Stepper(step, carry, (jnp.geomspace(1e-4, 1e-2, _LANES), grads))


def _mesh(make: Factory, params: Any, grads: Any) -> Stepper:
    mesh = jax.sharding.Mesh(jax.devices()[:2], "model")  # Auto, since Muon fails on Explicit.
    known = {leaf.shape for leaf in jax.tree.leaves(params)}

    def place(leaf: jax.Array) -> jax.Array:
        split = leaf.ndim > 1 and leaf.shape in known
        spec = P(*[None] * (leaf.ndim - 1), "model") if split else P()
        return jax.device_put(leaf, jax.sharding.NamedSharding(mesh, spec))

    unplaced = updates.plain(make, params, grads)
    carry, grads = jax.tree.map(place, (unplaced.carry, grads))
    step, shardings = unplaced.step, jax.tree.map(lambda leaf: leaf.sharding, carry)
    return Stepper(
        lambda *xs: jax.lax.with_sharding_constraint(step(*xs), shardings), carry, (grads,)
    )


INTERFACES = {
    "jit": updates.plain,
    "linen": _linen,
    "NNX": _nnx,
    "vmap": _sweep,
    "mesh": _mesh,
    "eager": _eager,
}
# The interfaces to time, by model and peer. A framework's overhead shows only beside a cheap update
# on a small model. KSGD on GPT-2 is in `large_models`.
PLAN = {
    "small": {"sgd": INTERFACES, "clipped sgd": INTERFACES, "muon": ["jit", "vmap", "mesh"]},
    "GPT-2": {"sgd": ["jit", "mesh"], "clipped sgd": ["jit", "mesh"]},
}


def measure(model: str, interface: str, peer: str) -> list[Row]:
    """The costs of a peer, and of the optimizers that are nearest to it."""
    grads = updates.random_tree(updates.transformer(model))
    names = [peer, *(name for name in NEAREST if NEAREST[name] == peer)]
    steppers = {name: updates.stepper(name, grads, INTERFACES[interface]) for name in names}
    return updates.costs(steppers, rounds=3 if peer == "muon" else 5)


def ratios(model: str, cost: str) -> dict[str, dict[str, float]]:
    """Our cost over the peer's, by optimizer and by interface."""
    found: dict[str, dict[str, float]] = {}
    for peer, interface in ((p, i) for p, interfaces in PLAN[model].items() for i in interfaces):
        key = model, interface, peer
        theirs, *ours = STORE.rows(key, functools.partial(measure, *key))
        for row in ours if theirs[cost] else ():
            found.setdefault(f"{row['name']} / {peer}", {})[interface] = row[cost] / theirs[cost]
    return found


if __name__ == "__main__":
    STORE.forget_if_asked(__doc__)
    jax.config.update("jax_num_cpu_devices", 2)
    titles = {"small": "18 thousand parameters", "GPT-2": "124 million parameters"}
    panels = {title: ratios(model, "step_s") for model, title in titles.items()}
    plots.dots("interfaces.png", "our time over the peer's (left is better)", panels)
    columns = {"time": "step_s", "compile time": "compile_s", "peak memory": "peak_bytes"}
    rows = [
        {"ours / the peer": pair}
        | {title: f"{ratios('GPT-2', cost)[pair]['jit']:.2f}×" for title, cost in columns.items()}
        for pair in ratios("GPT-2", "step_s")
    ]
    tables.publish("speed.md", "GPT-2", tables.table(rows), STORE.machines())

"""What KSGD's update holds and sends on a mesh.

The figures come from compiling for simulated devices. Nothing is allocated or run.
"""

import collections
import functools
import math
import re
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import symoptax
from benchmarks.harness import tables
from benchmarks.harness.store import Row, Store

STORE = Store("sharded", ("model", "devices"))
_COLLECTIVE = re.compile(r"= (.*?) (all-[a-z-]+|collective-permute|reduce-scatter)\(")
_ARRAY = re.compile(r"[a-z]+(\d+)\[([\d,]*)\]")


def transformer(
    mesh: Mesh, layers: int, width: int, hidden: int, vocabulary: int, experts: int = 0
) -> dict[str, Any]:
    """The shapes of a Llama. A weight is split along the width, and any experts by expert."""

    def weight(*shape: int) -> jax.ShapeDtypeStruct:
        split = 0 if len(shape) == 3 else shape.index(width)
        spec = P(*[None] * split, mesh.axis_names) if len(shape) > 1 else P()
        return jax.ShapeDtypeStruct(shape, np.float32, sharding=NamedSharding(mesh, spec))

    stack = [experts] * bool(experts)
    layer = {name: weight(width, width) for name in ("query", "key", "value", "out")}
    layer |= {name: weight(*stack, width, hidden) for name in ("gate", "up")}
    layer |= {"down": weight(*stack, hidden, width), "norm": weight(width)}
    ends = {"embedding": weight(vocabulary, width), "head": weight(width, vocabulary)}
    return ends | {"layers": [layer] * layers}


class Cost(NamedTuple):
    """For one device.

    Attributes:
        memory: The bytes of the parameters, gradients, state and temporaries.
        collectives: Each kind's bytes, once for each time that it occurs in the program.
        keeps_shardings: Whether the results are sharded as the arguments were.
    """

    memory: int
    collectives: dict[str, list[int]]
    keeps_shardings: bool


def _placed(leaf: Any, sharding: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)


def _state(optimizer: optax.GradientTransformation, params: Any) -> Any:
    """The shapes and shardings that `init` gives outside `jit`."""
    init = jax.jit(optimizer.init, keep_unused=True).lower(params)
    state = jax.tree.map(_placed, init.out_info, init.compile().output_shardings)

    def is_buffer(node: Any) -> bool:
        return jax.tree.structure(node) == jax.tree.structure(params)

    def like_the_parameters(node: Any) -> Any:  # Under `jit`, `zeros_like` forgets the sharding.
        if not is_buffer(node):
            return node
        return jax.tree.map(lambda leaf, param: _placed(leaf, param.sharding), node, params)

    return jax.tree.map(like_the_parameters, state, is_leaf=is_buffer)


def _bytes(result: str) -> int:
    arrays = _ARRAY.findall(result)
    return sum(int(bits) // 8 * math.prod(map(int, re.findall(r"\d+", s))) for bits, s in arrays)


def cost(optimizer: optax.GradientTransformation, params: Any) -> Cost:
    """Compiles an update, and asks for no sharding of its results."""

    def step(params: Any, state: Any, grads: Any) -> tuple:
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    carry = params, _state(optimizer, params)
    program = jax.jit(step, donate_argnums=(0, 1)).lower(*carry, params).compile()
    collectives = collections.defaultdict(list)
    for result, kind in _COLLECTIVE.findall(program.as_text()):
        collectives[kind].append(_bytes(result))
    kept = jax.tree.map(
        lambda leaf, sharding: leaf.sharding.is_equivalent_to(sharding, leaf.ndim),
        carry,
        program.output_shardings,
    )
    memory = program.memory_analysis()
    held = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    return Cost(held, dict(collectives), all(jax.tree.leaves(kept)))


def mesh_of(devices: int, kind: AxisType = AxisType.Auto) -> Mesh:
    """The first devices, on one axis."""
    return jax.make_mesh((devices,), ("fsdp",), (kind,), devices=jax.devices("cpu")[:devices])


MODELS = {
    "1B": {"layers": 16, "width": 2048, "hidden": 5632, "vocabulary": 32_000},
    "7B": {"layers": 32, "width": 4096, "hidden": 11_008, "vocabulary": 32_000},
    "64 experts": {"layers": 8, "width": 1024, "hidden": 2048, "vocabulary": 32_000, "experts": 64},
}


def measure(model: str, devices: int) -> list[Row]:
    """A row for each kind of collective in KSGD's program, with its memory beside Adam's."""
    params = transformer(mesh_of(devices), **MODELS[model])
    ours, adams = cost(symoptax.ksgd(), params), cost(optax.adam(1e-3), params)
    memory = {"ksgd_gb": ours.memory / 1e9, "ratio_to_adam": ours.memory / adams.memory}
    return [
        memory | {"collective": kind, "count": len(sizes), "received_mb": sum(sizes) / 1e6}
        for kind, sizes in sorted(ours.collectives.items())
    ]


def _cells(model: str, devices: int) -> dict[str, str]:
    rows = STORE.rows((model, devices), functools.partial(measure, model, devices))
    return {
        "model": model,
        "devices": str(devices),
        "memory, GB": f"{rows[0]['ksgd_gb']:.2f}",
        "over Adam's": f"{rows[0]['ratio_to_adam']:.2f}×",
        "received, GB": f"{sum(row['received_mb'] for row in rows) / 1e3:.1f}",
    }


if __name__ == "__main__":
    STORE.forget_if_asked(__doc__)
    jax.config.update("jax_num_cpu_devices", 64)
    rows = [_cells(model, devices) for model in MODELS for devices in (8, 64)]
    tables.publish("scale.md", "sharded", tables.table(rows))

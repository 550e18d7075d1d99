"""The other process in the tests of checkpoints and of distributed training."""

import functools
import os
import signal
import sys
from pathlib import Path

import jax
import numpy as np
from flax import serialization
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from tests.helpers import OPTIMIZERS, build, example_params, loss, run, start, step

DISTRIBUTED = ("psgd", "ksgd", "svrg_cm")
X = np.random.default_rng(0).normal(size=(16, 8)).astype(np.float32)


@functools.cache
def stepper(name):
    return jax.jit(functools.partial(step, build(name)))


def after(name, steps):
    """Parameters and state. For SVRG this is the middle of an epoch."""
    carry = example_params(), start(build(name), example_params())
    for _ in range(steps):
        carry = stepper(name)(*carry)
    return carry


def save_and_die(folder):
    import orbax.checkpoint as ocp  # Slow to import, and the other task has no need of it.

    carries = {name: after(name, 3) for name in OPTIMIZERS}
    (folder / "flax").write_bytes(serialization.to_bytes(carries))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "orbax", carries)
    os.kill(os.getpid(), signal.SIGKILL)


def train(name, params, x):
    return run(build(name), params, 5, lambda p: loss(x @ p["kernel"] + p["bias"]) / len(x))[0]


def train_jointly(folder, port, rank):
    jax.distributed.initialize(
        f"127.0.0.1:{port}",
        2,
        int(rank),
        cluster_detection_method="deactivate",
        coordinator_bind_address=f"127.0.0.1:{port}",
    )
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "all")

    def split(array):
        sharding = NamedSharding(mesh, P("all"))
        return jax.make_array_from_callback(array.shape, sharding, np.asarray(array).__getitem__)

    joint = jax.jit(train, static_argnums=0, out_shardings=NamedSharding(mesh, P()))
    inputs = jax.tree.map(split, (example_params(), X))
    results = {name: jax.device_get(joint(name, *inputs)) for name in DISTRIBUTED}
    (folder / rank).write_bytes(serialization.to_bytes(results))


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])

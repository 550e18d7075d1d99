"""Checkpoints that outlive their process, and training across two processes."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import chex
import jax
import orbax.checkpoint as ocp
from flax import serialization
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from tests import worker
from tests.helpers import OPTIMIZERS, assert_close, example_params

ROOT = Path(__file__).parents[2]


def launch(*args, **env):
    command = [sys.executable, "-m", "tests.worker", *map(str, args)]
    return subprocess.Popen(command, cwd=ROOT, env=os.environ | env)


def test_a_killed_run_resumes_bit_for_bit_and_on_another_mesh(tmp_path):
    with launch("save_and_die", tmp_path, JAX_DEFAULT_MATMUL_PRECISION="highest") as process:
        assert process.wait(300) == -signal.SIGKILL
    blank = {name: worker.after(name, 0) for name in OPTIMIZERS}
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:4], "all")

    def on_mesh(leaf):
        sharding = NamedSharding(mesh, P("all") if leaf.shape == (8, 4) else P())
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    with ocp.StandardCheckpointer() as checkpointer:
        from_orbax = checkpointer.restore(tmp_path / "orbax", blank)
        resharded = checkpointer.restore(tmp_path / "orbax", jax.tree.map(on_mesh, blank))
    from_flax = serialization.from_bytes(blank, (tmp_path / "flax").read_bytes())
    for name in OPTIMIZERS:
        advance, expected = worker.stepper(name), jax.device_get(worker.after(name, 4))
        chex.assert_trees_all_equal(advance(*from_orbax[name]), advance(*from_flax[name]), expected)
        assert_close(jax.device_get(advance(*resharded[name])), expected)


def test_two_processes_match_one(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    ranks = [launch("train_jointly", tmp_path, port, rank, JAX_PLATFORMS="cpu") for rank in (0, 1)]
    try:
        assert [process.wait(300) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
    alone = {name: worker.train(name, example_params(), worker.X) for name in worker.DISTRIBUTED}
    for rank in "01":
        assert_close(serialization.from_bytes(alone, (tmp_path / rank).read_bytes()), alone)


def test_importing_touches_no_device_and_no_setting():
    program = (
        "import jax, sys\n"
        "before = dict(jax.config.values)\n"
        "import symoptax\n"
        "symoptax.ksgd(), symoptax.ksgd(total_steps=9), symoptax.psgd()\n"
        "assert 'flax' not in sys.modules\n"
        "assert dict(jax.config.values) == before\n"
    )
    # Starting a backend would fail, since this platform does not exist.
    env = os.environ | {"JAX_PLATFORMS": "none"}
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=env).returncode == 0

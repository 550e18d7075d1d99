"""Each of eight simulated devices holds, and fits, its own share of the factors."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import symoptax
from benchmarks import sharded
from tests.helpers import assert_close, first_update


@pytest.mark.parametrize(
    ("kind", "experts"), [(AxisType.Auto, 0), (AxisType.Explicit, 8)], ids=["dense", "experts"]
)
def test_a_device_holds_about_twice_what_it_does_under_adam(kind, experts):
    params = sharded.transformer(sharded.mesh_of(8, kind), 2, 1024, 4096, 8192, experts)
    ours, adams = (sharded.cost(tx, params) for tx in (symoptax.ksgd(), optax.adam(1)))
    assert ours.keeps_shardings
    assert ours.memory <= (2.1 if experts else 2) * adams.memory
    share = 4 * optax.tree.size(params) / 8
    # Two moves take the momentum to the stacks, two bring the step back, and two serve a fit.
    assert (
        2 * share <= sum(ours.collectives.pop("all-to-all")) <= 6 * 1.15 * share
    )  # With spare tiles.
    assert sum(map(sum, ours.collectives.values())) < 0.05 * share


def layers(number, specs):
    mesh = jax.make_mesh(
        (2, 4), ("data", "model"), (AxisType.Auto,) * 2, devices=jax.devices("cpu")
    )
    layer = {
        name: jax.ShapeDtypeStruct(shape, np.float32, sharding=NamedSharding(mesh, spec))
        for name, shape, spec in (("kernel", (256, 256), specs), ("bias", (256,), P()))
    }
    return [layer] * number


def test_biases_and_depth_add_no_all_to_all():
    few, many = (sharded.cost(symoptax.ksgd(), layers(n, P("data", "model"))) for n in (8, 24))
    assert few.keeps_shardings
    assert len(few.collectives["all-to-all"]) == len(many.collectives["all-to-all"]) <= 9
    largest = max(size for sizes in few.collectives.values() for size in sizes)
    assert largest < 2 * 256 * 256 * 4  # One layer is a device's share.


def test_the_factors_are_split_over_every_axis_of_a_mesh():
    shapes = layers(8, P("data", "model"))
    params = jax.tree.map(lambda x: jax.device_put(np.ones(x.shape), x.sharding), shapes)
    [mass] = symoptax.kinetic.kronecker().init(params).values()
    assert mass.right.addressable_shards[0].data.shape == (1, 256**2)


def test_replicated_parameters_stay_replicated():
    assert sharded.cost(symoptax.ksgd(), layers(8, P())).keeps_shardings


def test_the_updates_are_those_of_one_device():
    """Twelve slots do not split evenly, so the factors are stored along their other axis."""
    rng = np.random.default_rng(0)
    shapes = {"stacked": (8, 6, 5), "kernel": (32, 13), "bias": (13,)}
    specs = {"stacked": P("fsdp"), "kernel": P("fsdp"), "bias": P()}
    params = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    route = symoptax.kinetic.Route(0, 1, dense=(True, True), bias=True, tile=(11, 7))
    optimizer = symoptax.ksgd(routing={"kernel": route})

    @jax.jit
    def step(params, state):
        updates, state = optimizer.update(jax.tree.map(jnp.sin, params), state, params)
        return optax.apply_updates(params, updates), state

    mesh = sharded.mesh_of(8, AxisType.Explicit)
    placed = jax.device_put(params, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))
    alone, (trained, state) = (step(*step(p, optimizer.init(p))) for p in (params, placed))
    assert_close(jax.device_get(trained), alone[0])
    for found in (optimizer.init(placed), state):
        [mass] = optax.tree.get(found, "mass").values()
        assert mass.left.addressable_shards[0].data.shape == (12, 12**2 // 8)


@pytest.mark.parametrize(("kind", "name"), [(AxisType.Auto, "fsdp"), (AxisType.Explicit, None)])
def test_a_sweep_may_have_the_devices_to_itself(kind, name):
    lanes = np.random.default_rng(0).normal(size=(8, 4, 3)).astype(np.float32)
    optimizer = symoptax.symplectic_momentum(1, 0, kinetic=symoptax.kinetic.kronecker())
    first = functools.partial(first_update, optimizer)
    with jax.set_mesh(sharded.mesh_of(8, kind)):
        found = jax.jit(jax.vmap(first, spmd_axis_name=name))(jax.device_put(lanes, P("fsdp")))
    assert found.sharding.spec[0] == "fsdp"
    assert_close(np.asarray(found)[5], first(lanes[5]))

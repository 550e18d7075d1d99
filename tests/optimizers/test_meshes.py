"""Training on eight simulated devices gives the values of one."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import symoptax
from tests.helpers import (
    assert_close,
    build,
    every_optimizer,
    example_params,
    first_update,
    reference,
    run,
    start,
    step,
)

X = np.random.default_rng(0).normal(size=(16, 8)).astype(np.float32)
SPLIT = {"kernel": P("model"), "bias": P()}


def make_mesh(kind=AxisType.Explicit):
    return jax.make_mesh((2, 4), ("data", "model"), (kind, kind), devices=jax.devices("cpu"))


def place(tree, specs, mesh):
    return jax.device_put(tree, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


def regression(params, x):
    # Written without a product, so that the same code runs on every kind of mesh.
    return jnp.mean((jnp.sum(x[..., None] * params["kernel"], 1) + params["bias"] - 1) ** 2) / 4


def train(optimizer, params, x, reduce=lambda value: value):
    return run(optimizer, params, 3, lambda params: reduce(regression(params, x)))


@functools.cache
def on_one_device(name):
    return train(build(name), example_params(), X)[0]


@every_optimizer
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_data_and_parameters(name, kind):
    mesh, optimizer = make_mesh(kind), build(name)
    with jax.set_mesh(mesh):
        params = place(example_params(), SPLIT, mesh)
        before = optimizer.init(params)
        trained, after = jax.jit(train, static_argnums=0)(
            optimizer, params, place(X, P("data"), mesh)
        )
    assert_close(jax.device_get(trained), on_one_device(name))
    for state in (before, after):
        momentum = optax.tree.get(state, "momentum")["kernel"]
        assert momentum.sharding.is_equivalent_to(params["kernel"].sharding, 2)


@every_optimizer
def test_explicit_shardings_without_a_mesh_in_context(name):
    mesh, optimizer = make_mesh(), build(name)
    params = place(example_params(), {"kernel": P("data", "model"), "bias": P("model")}, mesh)
    if "svrg" in name:  # JAX itself needs the context for the eager gradient of the snapshot.
        with jax.set_mesh(mesh):
            state = start(optimizer, params)
    else:
        state = optimizer.init(params)
    carry, advance = (params, state), jax.jit(functools.partial(step, optimizer))
    for _ in range(4):
        carry = advance(*carry)
    assert_close(jax.device_get(carry[0]), reference(name))


@every_optimizer
def test_shard_map_over_data(name):
    mesh = make_mesh()

    @jax.jit
    @functools.partial(jax.shard_map, mesh=mesh, in_specs=(P(), P("model")), out_specs=P("model"))
    def replicas(params, x):
        params, _ = train(build(name), params, x, lambda value: jax.lax.pmean(value, "model"))
        return jax.tree.map(lambda leaf: leaf[None], params)

    results = jax.device_get(replicas(*place((example_params(), X), (P(), P("model")), mesh)))
    for replica in range(4):
        assert_close({key: value[replica] for key, value in results.items()}, on_one_device(name))


def over_shards(function, tree, specs, **options):
    mesh = make_mesh()
    mapped = jax.shard_map(function, mesh=mesh, in_specs=(specs,), out_specs=specs, **options)
    return jax.device_get(jax.jit(mapped)(place(tree, specs, mesh)))


@pytest.mark.parametrize(
    "name", ["psgd", "esgd", "sg_symp", "sg_symp_adapt", "sg_symp_adv", "sg_symp_warm", "rgd"]
)
def test_shard_map_over_parameters(name):
    options = {"axis_name": ("data", "model")} if name in ("psgd", "sg_symp_adv", "rgd") else {}

    def steps(optimizer, params):
        state = optimizer.init(params)
        for _ in range(3):
            updates, state = optimizer.update(optax.tree.scale(3.0, params), state)
            params = optax.apply_updates(params, updates)
        return params

    sharded = over_shards(functools.partial(steps, build(name, **options)), example_params(), SPLIT)
    assert_close(sharded, steps(build(name), example_params()))


@pytest.mark.parametrize("unit", [1, 1e30])
@pytest.mark.parametrize("check_vma", [True, False])
def test_the_clip_across_shards(check_vma, unit):
    grads = np.array([6, 8, 0, 0, 0, 0, 0, 24], np.float32)
    for axis_name, expected in (("model", -grads * 5 / 26), (None, [-3, -4, 0, 0, 0, 0, 0, -5])):
        update = functools.partial(first_update, symoptax.psgd(axis_name=axis_name))
        result = over_shards(update, unit * grads, P("model"), check_vma=check_vma)
        np.testing.assert_allclose(result, expected, rtol=1e-6)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_the_psgd_step_only_ever_sends_scalars(kind):
    mesh, optimizer = make_mesh(kind), symoptax.psgd()
    with jax.set_mesh(mesh):
        params = place(example_params(), SPLIT, mesh)
        text = jax.jit(optimizer.update).lower(params, optimizer.init(params)).compile().as_text()
    collectives = re.findall(r"= (.*) (all-\w+|collective-\w+|reduce-scatter)\S*\(", text)
    assert set(collectives) == {("f32[]", "all-reduce")}

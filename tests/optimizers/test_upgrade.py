"""States that earlier releases saved. Never rewrite a fixture: add a migration and a new folder."""

import functools
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

import symoptax
from symoptax import upgrade_state
from tests import real_models, worker
from tests.helpers import OPTIMIZERS, assert_close, build, every_optimizer, example_params, run

FIXTURES = Path(__file__).parents[1] / "fixtures"
every_model = pytest.mark.parametrize("model", real_models.MODELS)
as_dict = serialization.to_state_dict


def read(name, version=1):
    return serialization.msgpack_restore((FIXTURES / f"states-v{version}" / name).read_bytes())


@functools.cache
def upgraded(model):
    saved = read(f"ksgd-{model}.msgpack")
    return saved, upgrade_state(saved["state"], real_models.optimizer(model), saved["params"])


def find(tree, key):
    """Every value under a key, in nested dictionaries."""
    if not isinstance(tree, dict):
        return []
    return [
        x for name, child in tree.items() for x in ([child] if name == key else find(child, key))
    ]


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name != "ksgd"])
def test_an_unchanged_format_loads_whole_and_takes_its_next_step(name):
    saved = read(f"{name}.msgpack")
    blank = {"carry": worker.after(name, 0), "next_params": example_params()}
    loaded = serialization.from_state_dict(blank, saved)
    chex.assert_trees_all_equal(as_dict(loaded), saved)
    chex.assert_trees_all_equal_shapes_and_dtypes(loaded, blank)
    assert_close(worker.stepper(name)(*loaded["carry"])[0], loaded["next_params"])


@every_optimizer
def test_every_format_1_state_upgrades_and_a_current_one_passes_through(name):
    params, saved = read(f"{name}.msgpack")["carry"].values()
    state = upgrade_state(saved, build(name), params)
    chex.assert_trees_all_equal(find(as_dict(state), "momentum"), find(saved, "momentum"))
    assert {int(count) for count in find(as_dict(state), "count")} - {0} == {3}
    for form in (state, as_dict(state)):
        chex.assert_trees_all_equal(upgrade_state(form, build(name), params), state)


@every_model
def test_it_keeps_the_momentum_the_counts_and_every_factor(model):
    saved, state = upgraded(model)
    old, new = saved["state"], as_dict(state)
    chex.assert_trees_all_equal(find(new, "momentum"), find(old, "momentum"))
    assert set(map(int, find(new, "count"))) - {0} == set(map(int, find(old, "count")))
    assert optax.tree.get(state, "RateState").count == find(old, "count")[0]
    [old_masses], [new_masses] = find(old, "mass"), find(new, "mass")
    chex.assert_trees_all_equal(find(new_masses, "variance"), find(old_masses, "variance"))
    old_factors = [x for side in ("left", "right") for x in find(old_masses, side) if x is not None]
    new_factors = [x for side in ("left", "right") for x in find(new_masses, side) if x is not None]
    held = {frozenset(np.ravel(factor).tolist()) - {0} for stack in new_factors for factor in stack}
    assert len(old_factors) > 3
    for factor in (factor for stack in old_factors for factor in stack):
        assert frozenset(factor.ravel().tolist()) - {0} in held


def test_a_tile_takes_its_block_of_an_old_factor():
    """The kernel has its outputs first, so it is turned. Its bias is the old factor's last row."""
    outputs, inputs = (np.arange(n * n).reshape(1, n, n) + 1.0 for n in (2, 6))
    route = symoptax.kinetic.Route(0, 1, dense=(True, True), bias=True, tile=(2, 3))
    energy = symoptax.kinetic.kronecker(routing={"weight": route})
    optimizer = symoptax.symplectic_momentum(1, 0.5, kinetic=energy)
    params = {"weight": jnp.ones((2, 5)), "bias": jnp.ones(2)}
    old = {"left": outputs, "right": inputs} | dict.fromkeys(
        ("spread", "rest", "speed"), np.ones(1)
    )
    saved = as_dict(optimizer.init(params)) | {"mass": {"weight": old}}
    new = upgrade_state(saved, optimizer, params).mass["weight"]
    first, second = new.left.reshape(2, 4, 4)
    np.testing.assert_array_equal(first, inputs[0][np.ix_([0, 2, 4, 5], [0, 2, 4, 5])])
    np.testing.assert_array_equal(second, np.pad(inputs[0][np.ix_([1, 3], [1, 3])], (0, 2)))
    np.testing.assert_array_equal(new.right, [outputs.ravel()] * 2)


def test_layers_keep_their_own_factors_when_two_old_stacks_become_one():
    names = [f"{block}/{layer}" for block in (1, 2, 10) for layer in ("key", "out", "value")]
    params, names = dict.fromkeys(names, jnp.ones((2, 2))), sorted(names)

    def stack(layers, right):
        left = np.stack([(2.0 + names.index(name)) * np.eye(2) for name in layers])
        scalars = dict.fromkeys(("spread", "rest", "speed"), np.ones(len(layers)))
        return {"left": left, "right": left if right else None} | scalars

    mass = {
        "1:key": stack([name for name in names if "out" not in name], right=True),
        "1:out": stack([name for name in names if "out" in name], right=False),
    }
    optimizer = symoptax.symplectic_momentum(1, 0.5, kinetic=symoptax.kinetic.kronecker())
    saved = as_dict(optimizer.init(params)) | {"mass": mass}
    [new] = upgrade_state(saved, optimizer, params).mass.values()
    kept = np.array(["out" not in name for name in names])
    np.testing.assert_array_equal(new.left[:9, 0], 2 + np.arange(9))
    np.testing.assert_array_equal(new.right[:9, 0], np.where(kept, 2 + np.arange(9), 1))
    np.testing.assert_array_equal(new.rest[:9], kept)


@every_model
def test_the_run_goes_on_with_no_jump_in_the_loss(model):
    saved, state = upgraded(model)
    _, losses = real_models.train(model, saved["params"], state, 40)
    assert losses.max() < 1.2 * losses[0]
    assert losses[-1] < 0.9 * losses[0]


@every_model
def test_orbax_gives_the_same_state(model):
    with ocp.Checkpointer(ocp.StandardCheckpointHandler()) as checkpointer:
        saved = checkpointer.restore(FIXTURES / "states-v1" / f"ksgd-{model}.orbax")
    state = upgrade_state(saved["state"], real_models.optimizer(model), saved["params"])
    chex.assert_trees_all_equal(state, upgraded(model)[1])


@every_model
def test_format_1_does_not_load_without_it(model):
    saved, state = upgraded(model)
    with pytest.raises(ValueError, match="do not match"):
        serialization.from_state_dict(state, saved["state"])
    blank, path = saved | {"state": state}, FIXTURES / "states-v1" / f"ksgd-{model}.orbax"
    with ocp.StandardCheckpointer() as checkpointer, pytest.raises(ValueError, match="match"):
        checkpointer.restore(path, blank)


@every_model
def test_format_2_loads_whole_and_takes_its_next_steps(model):
    saved = read(f"ksgd-{model}.msgpack", version=2)
    blank = jax.eval_shape(real_models.optimizer(model).init, saved["params"])
    state = serialization.from_state_dict(blank, saved["state"])
    chex.assert_trees_all_equal(as_dict(state), saved["state"])
    chex.assert_trees_all_equal_shapes_and_dtypes(state, blank)
    (params, _), _ = real_models.train(model, saved["params"], state, 2)
    assert_close(params, saved["next_params"], atol=1e-3)


def test_the_pure_dictionary_of_an_nnx_optimizer():
    model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, symoptax.ksgd(), wrt=nnx.Param)
    optimizer.update(model, nnx.state(model))
    saved = nnx.to_pure_dict(nnx.state(optimizer))["opt_state"]
    state = upgrade_state(saved, symoptax.ksgd(), nnx.state(model, nnx.Param))
    chex.assert_trees_all_equal(jax.tree.leaves(state), jax.tree.leaves(optimizer.opt_state))


def test_a_state_that_belongs_elsewhere_is_refused():
    params, state = run(build("psgd"), example_params(), 1)
    with pytest.raises(ValueError, match=r"momentum.bias`: an array of shape \(5,\)"):
        upgrade_state(state, build("psgd"), params | {"bias": jnp.zeros(5)})
    with pytest.raises(ValueError, match=r"it has \['bias'\]"):
        upgrade_state(state, build("psgd"), {"kernel": params["kernel"]})
    with pytest.raises(ValueError, match="same optimizer"):
        upgrade_state(state, build("ksgd"), params)

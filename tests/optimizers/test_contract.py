"""What every optimizer promises."""

import inspect

import chex
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis.extra.numpy import arrays

import symoptax
from tests.helpers import (
    OPTIMIZERS,
    WRAPPERS,
    assert_close,
    build,
    every_optimizer,
    example_params,
    gradient,
    loss,
    reference,
    run,
    settling,
    start,
    step,
)


def mixed_params():
    return {
        "bfloat16": jnp.full((2, 3), 2, jnp.bfloat16),
        "float16": jnp.full(2, 2, jnp.float16),
        "complex": jnp.array([[2 + 1j, 0], [1j, 3]], jnp.complex64),
        "weak": jnp.asarray(2.0),
    }


def test_no_exported_optimizer_is_missing():
    exported = {name: getattr(symoptax, name) for name in symoptax.__all__}
    transformations = {
        name
        for name, value in exported.items()
        if inspect.isfunction(value)
        and inspect.signature(value).return_annotation is optax.GradientTransformationExtraArgs
    }
    pieces = {"clip_by_norm", "normalize_by_running_norm", "symplectic_momentum"}
    pieces |= {"with_step_sizes"}
    assert transformations - pieces == {*OPTIMIZERS, "spring"}  # It takes a Jacobian.


@every_optimizer
def test_minimises(name):
    optimizer, params = settling(name, 300), example_params()
    assert isinstance(optimizer, optax.GradientTransformationExtraArgs)
    assert loss(run(optimizer, params, 300)[0]) < 0.01 * loss(params)


@every_optimizer
def test_eager_steps_match_and_ignore_unknown_keywords(name):
    optimizer, params = build(name), example_params()
    state = start(optimizer, params)
    for _ in range(4):
        grads = gradient(loss, params)
        updates, state = optimizer.update(grads, state, params=params, value_fn=loss, colour="red")
        params = optax.apply_updates(params, updates)
    assert_close(params, reference(name))


@every_optimizer
def test_vmap_over_rates_and_starts(name):
    factory, rate = OPTIMIZERS[name]
    other = optax.tree.scale(-1.0, example_params())
    starts = jax.tree.map(lambda *x: jnp.stack(x), example_params(), other)
    lanes = jax.jit(jax.vmap(lambda rate, params: run(factory(rate), params, 4)[0]))(
        jnp.array([rate, rate / 2]), starts
    )
    own = reference(name), run(factory(rate / 2), other, 4)[0]
    assert_close(lanes, jax.tree.map(lambda *x: jnp.stack(x), *own))


@every_optimizer
def test_grad_through_steps_matches_finite_differences(name):
    factory, rate = OPTIMIZERS[name]
    final = jax.jit(jax.value_and_grad(lambda r: loss(run(factory(r), example_params(), 3)[0])))
    slope = (final(1.01 * rate)[0] - final(0.99 * rate)[0]) / (0.02 * rate)
    np.testing.assert_allclose(final(rate)[1], slope, rtol=0.02)


@every_optimizer
def test_everything_can_be_donated(name):
    optimizer, params = build(name), example_params()

    def update(grads, state, params):
        updates, state = optimizer.update(grads, state, params, value_fn=loss)
        return updates, state, optax.apply_updates(params, updates)

    donating = jax.jit(update, donate_argnums=(0, 1, 2))
    state = start(optimizer, params)
    for _ in range(4):
        _, state, params = donating(gradient(loss, params), state, params)
    assert_close(params, reference(name))


@every_optimizer
def test_inside_optax_wrappers(name):
    optimizer = build(name)
    for wrap in WRAPPERS.values():
        optimizer = wrap(optimizer)
    assert_close(run(optimizer, example_params(), 8)[0], reference(name))


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if "svrg" not in name])
def test_partition_trains_a_part_as_if_it_were_alone(name):
    params = example_params()
    parts = {"on": build(name), "off": optax.set_to_zero()}
    moved, _ = run(optax.partition(parts, {"kernel": "on", "bias": "off"}), params, 4)
    alone, _ = run(build(name), {"kernel": params["kernel"]}, 4)
    assert_close(moved, {**params, **alone})


@every_optimizer
def test_injected_schedule_on_a_mixed_tree(name):
    factory, rate = OPTIMIZERS[name]
    schedule = optax.linear_schedule(rate, rate / 4, 4)
    params = {key: mixed_params()[key] for key in ("complex", "weak")}
    params["weak"] = jnp.float32(2)
    injected = optax.inject_hyperparams(factory)(schedule, momentum_dtype="float32")
    state = start(injected, params)
    advance = jax.jit(lambda *carry: step(injected, *carry))
    moved = params
    for _ in range(4):
        moved, state = advance(moved, state)
    assert_close(moved, run(factory(schedule), params, 4)[0])


@every_optimizer
def test_types_are_fixed_at_init(name):
    optimizer, params = build(name), mixed_params()
    grads = gradient(loss, params)
    with jax.numpy_dtype_promotion("strict"):
        state = start(optimizer, params)
        updates, after = jax.eval_shape(
            lambda: optax.apply_if_finite(optimizer, 1).update(
                grads, optax.ApplyIfFiniteState(0, True, 0, state), params, value_fn=loss
            )
        )
    chex.assert_trees_all_equal_shapes_and_dtypes(updates, grads)
    assert jax.tree.map(jax.typeof, after.inner_state) == jax.tree.map(jax.typeof, state)
    assert not any(leaf.weak_type for leaf in jax.tree.leaves(state))


@every_optimizer
def test_numpy_rate_does_not_widen_the_state_under_x64(name):
    factory, rate = OPTIMIZERS[name]
    with jax.enable_x64():
        params, state = run(factory(np.float64(rate)), example_params(), 4)
    assert all(leaf.dtype.itemsize <= 4 for leaf in jax.tree.leaves((params, state)))
    assert_close(params, reference(name))


@every_optimizer
@pytest.mark.parametrize(("asked", "stored"), [(None, jnp.float32), ("bfloat16", jnp.bfloat16)])
def test_momentum_dtype(name, asked, stored):
    optimizer = build(name, momentum_dtype=asked)
    _, state = jax.eval_shape(lambda: run(optimizer, example_params(jnp.bfloat16), 1))
    chex.assert_type(jax.tree.leaves(optax.tree.get(state, "momentum")), stored)


@every_optimizer
def test_untidy_input_gives_the_tidy_result(name):
    optimizer = build(name)

    def update(grads, params):
        return optimizer.update(grads, optimizer.init(params), params, value_fn=loss)[0]

    params = [np.arange(4.0), 2.0, (np.float32(3), {}), np.zeros(0)]
    grads = [np.array([1, 2, 3, 4]), 1, (0.5, {}), np.zeros(0)]
    tidy = jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), (grads, params))
    assert_close(update(grads, params), jax.jit(update)(*tidy))
    assert update({}, {}) == {}


@every_optimizer
def test_leaves_that_cannot_train_stand_still(name):
    optimizer, live = build(name), example_params()
    params = {**live, "count": jnp.arange(3), "frozen": jnp.zeros((2, 2)), "absent": None}

    @jax.jit
    def advance(params, state):
        grads = jax.grad(loss, allow_int=True)(params) | {"frozen": None}
        updates, state = optimizer.update(grads, state, params, value_fn=loss)
        return optax.apply_updates(params, updates), state

    moved, state = params, optimizer.init(params)
    for _ in range(4):
        moved, state = advance(moved, state)
    assert_close(moved, params | run(optimizer, live, 4, state=optimizer.init(live))[0])


@every_optimizer
def test_a_gradient_of_the_wrong_shape_names_the_leaf(name):
    optimizer, params = build(name), {"layer": {"w": jnp.ones((3, 1))}}
    with pytest.raises(ValueError, match=r"\['layer'\]\['w'\].*\(3,\).*\(3, 1\)"):
        optimizer.update(
            {"layer": {"w": jnp.ones(3)}}, optimizer.init(params), params, value_fn=loss
        )


@every_optimizer
def test_the_count_saturates(name):
    optimizer, largest = build(name), np.iinfo(np.int32).max
    state = start(optimizer, example_params())
    state = jax.tree.map(lambda x: x + largest if x.dtype == jnp.int32 else x, state)
    params, state = run(optimizer, example_params(), 2, state=state)
    chex.assert_tree_all_finite(params)
    assert {int(n) for _, n in optax.tree.get_all_with_path(state, "count")} == {largest}


@every_optimizer
def test_map_params_finds_the_momentum(name):
    optimizer = build(name)
    state = optax.tree.map_params(optimizer, lambda x: x + 1, optimizer.init(example_params()))
    assert_close(optax.tree.get(state, "momentum"), optax.tree.ones_like(example_params()))


@every_optimizer
def test_updates_are_finite_and_odd_in_the_gradients(name):
    optimizer, params = build(name), jnp.zeros((2, 3))

    @jax.jit
    def updates(history):
        def body(state, grads):
            return optimizer.update(grads, state, params, value_fn=loss)[::-1]

        return jax.lax.scan(body, optimizer.init(params), history)[1]

    @hypothesis.given(arrays(np.float32, (5, 2, 3), elements=st.floats(-(2**40), 2**40, width=32)))
    def check(history):
        forward = updates(history)
        chex.assert_tree_all_finite(forward)
        np.testing.assert_array_equal(forward, -updates(-history))
        assert forward[0].ravel() @ history[0].ravel() <= 0

    check()


@every_optimizer
@pytest.mark.parametrize("rate", [-1, float("nan"), float("inf"), "0.1", np.ones(2)])
def test_a_bad_rate_is_rejected(name, rate):
    with pytest.raises(ValueError, match=r"`learning_rate` must be .*\[0, inf\)"):
        OPTIMIZERS[name][0](rate)

"""Inputs that break a plain implementation, each with its right value."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import symoptax
from symoptax import psgd
from tests.helpers import assert_close, example_params, first_update, path, run

assert_allclose = functools.partial(np.testing.assert_allclose, rtol=1e-5)


def two_leaves():
    return {"a": jnp.array([3.0, 4.0]), "b": jnp.array([12.0])}


def test_the_kick_is_scaled_before_it_is_stored():
    assert_allclose(path(psgd(), jnp.zeros(()), 3, lambda x: x), [-1, -2.35355, -3.89372])


@pytest.mark.parametrize(
    ("scope", "expected"), [("global", [-15 / 13, -20 / 13, -60 / 13]), ("leaf", [-3, -4, -5])]
)
def test_clip_scopes(scope, expected):
    update = first_update(psgd(clip_scope=scope), two_leaves())
    assert_allclose(np.concatenate([update["a"], update["b"]]), expected)


def test_beta_is_clamped():
    optimizer = psgd(eta0=20)
    x, state = run(optimizer, jnp.zeros(()), 1, lambda x: x)
    assert run(optimizer, x, 24, lambda x: 0 * x, state)[0] == -20


def test_a_rate_of_zero_stops_the_motion():
    positions = path(psgd(optax.cosine_decay_schedule(1.0, 10)), jnp.zeros(()), 15, lambda x: x)
    assert positions[9] < 0
    np.testing.assert_array_equal(positions[10:], positions[9])


@pytest.mark.parametrize("scope", ["global", "leaf"])
@pytest.mark.parametrize(
    ("dtype", "unit"), [("float16", 100), ("float32", 1e19), ("float32", 8e37), ("float64", 1e300)]
)
def test_the_norm_does_not_overflow(dtype, unit, scope):
    with jax.enable_x64(dtype == "float64"):
        grads = jnp.array([3 * unit, 4 * unit], dtype)
        assert_allclose(
            jax.jit(first_update, static_argnums=0)(psgd(clip_scope=scope), grads), [-3, -4]
        )


def test_one_overflowing_leaf_leaves_the_others_alone():
    update = first_update(psgd(clip_scope="leaf"), [jnp.array([3e30, 4e30]), jnp.array([1e-20])])
    assert_allclose(np.concatenate(update), [-3, -4, -1e-20])


def test_relativistic_velocity_does_not_overflow():
    assert_allclose(first_update(symoptax.rgd(1.0), jnp.array([3e30, 4e30])), [-1.2, -1.6])


def test_float16_momentum_may_exceed_the_float16_range():
    x = path(psgd(2**-14, clip=None, alpha=0), jnp.zeros((), jnp.float16), 2, lambda x: 6e4 * x)
    assert_allclose(x[1] - x[0], -(1 + 2**-0.5) * 6e4 / 2**14, rtol=2e-3)


def test_the_norm_of_many_bfloat16_leaves():
    grads = [np.ones(1, jnp.bfloat16)] * 1000
    clip = symoptax.clip_by_norm(1.0)
    first = jax.jit(lambda grads: clip.update(grads, clip.init(grads))[0][0])(grads)
    assert_allclose(1 / np.float32(first), 31.62, rtol=4e-3)


def test_slow_friction_survives_bfloat16_parameters():
    optimizer, x = psgd(eta0=0.01), jnp.zeros((), jnp.bfloat16)
    state = optax.tree.set(optimizer.init(x), momentum=jnp.float32(1))
    _, state = run(optimizer, x, 10_000, lambda x: 0 * x, state)
    assert_allclose(optax.tree.get(state, "momentum"), 0.371, rtol=2e-3)


def test_schedules_run_in_float64():
    with jax.enable_x64():
        assert_allclose(symoptax.sqrt_decay(1.0)(jnp.int32(2)), 3**-0.5, rtol=1e-15)


def test_a_clip_of_zero():
    assert first_update(psgd(clip=0), jnp.zeros(())) == 0
    assert first_update(psgd(clip=0), jnp.ones(())) == 0


def test_complex_gradients():
    assert_allclose(first_update(psgd(), jnp.array([6 + 8j])), [-3 - 4j])


def test_an_infinite_gradient_shows_and_can_be_skipped():
    params = two_leaves()
    grads = {"a": jnp.array([jnp.inf, 1]), "b": jnp.ones(1)}
    assert jnp.isnan(first_update(psgd(), grads)["a"]).any()
    optimizer = optax.apply_if_finite(psgd(), 5)
    _, state = run(optimizer, params, 2)
    update, after = optimizer.update(grads, state, params)
    chex.assert_trees_all_equal(update, optax.tree.zeros_like(params))
    chex.assert_trees_all_equal(after.inner_state, state.inner_state)


@pytest.mark.parametrize(("clip", "at"), [(5.0, 0.0), (jnp.inf, 0.0), (jnp.inf, 7.0)])
def test_the_derivative_of_the_update(clip, at):
    slopes = jax.grad(lambda g, clip: first_update(psgd(clip=clip), g), (0, 1))(at, clip)
    assert slopes == (-1, 0)


def test_weight_decay_is_decoupled_and_not_clipped():
    assert_allclose(first_update(psgd(weight_decay=0.1), 0.0, 100.0), -10)


def test_a_leaf_without_a_gradient_does_not_decay():
    optimizer = psgd(weight_decay=0.1, mask=lambda p: jax.tree.map(lambda _: True, p))
    assert first_update(optimizer, [None, 0.0], [100.0, 100.0]) == [0, -10]


def test_a_wrong_shape_is_caught_without_params():
    with pytest.raises(ValueError, match=r"\['w'\] has shape \(3,\)"):
        psgd().update({"w": jnp.ones(3)}, psgd().init({"w": jnp.ones((3, 1))}))


def test_a_gradient_for_an_integer_parameter_is_an_error():
    with pytest.raises(TypeError, match=r"\['w'\].*Convert it to a float"):
        first_update(psgd(), {"w": 0.5}, {"w": 1})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: psgd(clip=-5), r"`clip` must be in \[0, inf\], but is -5"),
        (lambda: psgd(alpha=-0.1), r"`alpha` must be in \[0, inf\), but is -0.1"),
        (lambda: psgd(eta0=lambda t: 1), "`eta0` must be one number.*inject_hyperparams"),
        (lambda: psgd(weight_decay=np.float32(-1)), "`weight_decay`"),
        (lambda: psgd(clip_scope="lief"), "`clip_scope` must be one of .*'leaf'.* 'lief'"),
        (lambda: psgd(momentum_dtype="int32"), "`momentum_dtype` must be a floating dtype"),
        (lambda: psgd(momentum_dtype="flot"), "`momentum_dtype` must be a floating dtype"),
        (lambda: symoptax.rgd(0.1, momentum=1.5), r"`momentum` must be in \[0, 1\], but is 1.5"),
        (lambda: symoptax.rgd(0.1, delta=-1), "`delta`"),
        (lambda: symoptax.svrg_cm(0.1, momentum=1.5), r"`momentum` must be in \[0, 1\]"),
        (lambda: symoptax.esgd(gamma=jnp.array(-1.0)), "`gamma`"),
        (lambda: symoptax.sg_symp(beta=2), "`beta`"),
        (lambda: symoptax.clip_by_norm(1, scope="all"), "`scope`"),
        (lambda: symoptax.symplectic_momentum(1, 1.1), "`decay`"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_factory_passed_in_place_of_its_result():
    with pytest.raises(TypeError, match="Call the function"):
        symoptax.symplectic_momentum(1, 0.9, kinetic=symoptax.kinetic.relativistic)
    with pytest.raises(TypeError, match="must be an optimizer"):
        symoptax.svrg(optax.sgd)


def test_vmap_over_every_hyperparameter():
    def final(rate, eta0, alpha, clip):
        return run(psgd(rate, eta0=eta0, alpha=alpha, clip=clip), example_params(), 5)[0]["bias"]

    settings = [(1.0, 1.0, 0.5, 5.0), (0.3, 2.0, 0.9, 0.1), (0.5, 0.1, 0.0, np.inf)]
    lanes = jax.vmap(final)(*jnp.array(settings).T)
    assert_close(lanes, jnp.stack([final(*setting) for setting in settings]))


def test_injection_with_bfloat16_and_a_callable_mask():
    params = example_params(jnp.bfloat16)
    options = {"weight_decay": 0.1, "mask": lambda p: jax.tree.map(lambda x: x.ndim > 1, p)}
    inject = optax.inject_hyperparams(psgd, static_args="mask", hyperparam_dtype=jnp.float32)
    direct, injected = (run(make(0.3, **options), params, 5)[0] for make in (psgd, inject))
    assert_close(*optax.tree.cast((direct, injected), jnp.float32), rtol=0.01)


def test_a_frozen_leaf_stays_out_of_the_norm():
    optimizer = optax.selective_transform(psgd(), freeze_mask={"a": False, "b": True})
    assert_close(
        first_update(optimizer, two_leaves()), {"a": -two_leaves()["a"], "b": jnp.zeros(1)}
    )


def test_accumulation_recovers_from_a_nan_micro_batch():
    optimizer = optax.MultiSteps(psgd(), 2, should_skip_update_fn=optax.skip_not_finite)
    state, total = optimizer.init(jnp.zeros(())), 0
    for grad in (1.0, jnp.nan, 3.0):
        update, state = optimizer.update(jnp.float32(grad), state)
        total += update
    assert total == -2


def test_a_weakly_typed_parameter_compiles_once():
    optimizer = psgd()
    update = jax.jit(chex.assert_max_traces(lambda g, state: optimizer.update(g, state), 1))
    state = optimizer.init(jnp.asarray(2.0))
    for _ in range(3):
        _, state = update(jnp.float32(1), state)
    assert optax.tree.get(state, "count") == 3


@pytest.mark.parametrize("name", ["psgd", "esgd", "sg_symp", "sg_symp_adv", "rgd"])
def test_one_buffer_and_no_temporary_above_one_leaf(name):
    params = [jnp.ones((256, 256))] * 8
    optimizer, leaf_bytes = getattr(symoptax, name)(0.1), params[0].nbytes
    state = optimizer.init(params)
    scalars = 3 if name in ("esgd", "rgd") else 1
    assert optax.tree.size(state) == optax.tree.size(params) + scalars

    def advance(params, state, grads):
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    compiled = jax.jit(advance, donate_argnums=(0, 1)).lower(params, state, params).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= 1.1 * leaf_bytes


def test_only_the_lane_of_a_vmap_that_overflows_is_rescaled():
    grads = jnp.array([[3e30, 4e30], [3e-10, 4e-10], [30, 40]])
    clipped = jax.vmap(lambda g: first_update(symoptax.clip_by_norm(5.0), g))(grads)
    assert_allclose(clipped, [[3, 4], [3e-10, 4e-10], [3, 4]], rtol=1e-6)


@pytest.mark.parametrize("optimizer", [symoptax.psgd(), symoptax.ksgd()], ids=["psgd", "ksgd"])
def test_vmap_keeps_the_branches_that_are_seldom_taken(optimizer):
    grads = jnp.ones((5, 3, 2))
    plain = jax.jit(optimizer.update).lower(grads[0], optimizer.init(grads[0]))
    swept = jax.jit(jax.vmap(optimizer.update)).lower(grads, jax.vmap(optimizer.init)(grads))
    assert swept.as_text().count("stablehlo.case") == plain.as_text().count("stablehlo.case") > 0


def test_the_relativistic_energy_does_not_overflow():
    energy = symoptax.kinetic.relativistic(4.0)
    assert_allclose(energy.value(jnp.array([3e30, 4e30]), None), 5e30 / 2)


def test_an_integer_leaf_gets_no_update_without_params_either():
    params = {"weight": jnp.ones(2), "count": jnp.arange(3)}
    grads = jax.grad(lambda p: p["weight"].sum(), allow_int=True)(params)
    updates, _ = psgd().update(grads, psgd().init(params))
    assert_close(optax.apply_updates(params, updates), params | {"weight": jnp.zeros(2)})


@pytest.mark.parametrize(
    ("factory", "defaults"),
    [
        (symoptax.esgd, {"learning_rate": 0.1, "gamma": 1}),
        (functools.partial(symoptax.rgd, 0.1), {"momentum": 0.9, "delta": 1}),
        (symoptax.sg_symp_adv, {"learning_rate": 1, "alpha": 0.5, "clip": 5}),
    ],
)
def test_the_documented_defaults(factory, defaults):
    paths = (path(tx, jnp.float32(4), 4, jnp.square) for tx in (factory(), factory(**defaults)))
    assert_allclose(*paths)

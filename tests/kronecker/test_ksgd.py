"""KSGD: its mass, its geometry, and the gradients that it must survive."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import symoptax
from symoptax import geometry, kinetic, ksgd
from symoptax.kinetic import Route
from tests.helpers import assert_close, feed, first_update, long_loop, run

ROWS, COLUMNS = 12, 6
MASS = symoptax.symplectic_momentum(0.5, 0.5, kinetic=kinetic.kronecker())


def rms(x):
    return np.sqrt(np.mean(np.abs(x) ** 2, axis=(-2, -1)))


def bowl(params):
    inputs = jnp.linspace(-1, 2, 15).reshape(5, 3) ** 2
    return jnp.sum(jnp.log(jnp.cosh(inputs @ params["kernel"] + params["bias"] - 1)))


@pytest.mark.parametrize("nesterov", [False, 0.4, True])
def test_the_symplectic_form_with_the_mass_held_fixed(nesterov):
    kick, beta, rate, n = 0.3, 0.7, 0.05, 8
    with jax.enable_x64():
        energy = kinetic.kronecker()
        piece = symoptax.symplectic_momentum(kick, beta, kinetic=energy, nesterov=nesterov)
        optimizer = optax.chain(piece, optax.scale(-rate))
        start = {
            "bias": jnp.ones(2),
            "kernel": jnp.array(np.random.default_rng(0).normal(size=(3, 2))),
        }
        params, state = run(optimizer, start, 5, bowl)
        p = optax.tree.scale(-1.0, state[0].momentum)
        matrix = geometry.jacobian(geometry.phase_map(optimizer, bowl, state), params, p)

        theta, unravel = jax.flatten_util.ravel_pytree(params)
        grad, hessian = (d(lambda x: bowl(unravel(x)))(theta) for d in (jax.grad, jax.hessian))
        kicked = beta * jax.flatten_util.ravel_pytree(p)[0] - kick * grad
        ahead = kicked + nesterov * ((beta - 1) * kicked - kick * grad)
        inverse_mass = jax.hessian(lambda p: energy.value(unravel(p), state[0].mass))(ahead)
        matrix, extra = np.asarray(matrix), np.asarray(rate * kick * hessian @ inverse_mass)

    omega = np.block([[np.zeros((n, n)), np.eye(n)], [-np.eye(n), np.zeros((n, n))]])
    block = beta * (np.eye(n) - nesterov * extra)  # The defect is of first order in the rate.
    assert np.abs(extra).max() > 1e-3
    assert_allclose(
        matrix.T @ omega @ matrix, np.block([[0 * block, block], [-block.T, 0 * block]]), atol=1e-12
    )


def test_the_defect_of_ksgd_is_first_order_in_the_rate():
    with jax.enable_x64():
        params, state = run(ksgd(0.01), {"bias": jnp.ones(2), "kernel": jnp.eye(3, 2)}, 15, bowl)

        def defect(rate):
            step = geometry.phase_map(ksgd(rate), bowl, state)
            return geometry.defect(geometry.jacobian(step, params, params), 1 - 2 / 16**0.5)

        defects = np.asarray(jax.jit(jax.vmap(defect))(jnp.array([1e-4, 1e-2])))
    assert_allclose(defects[1] / defects[0], 100)


def hard_history(kind, steps=3000):
    noise = np.random.default_rng(1).normal(size=(steps, ROWS, COLUMNS))
    sparse = np.random.default_rng(2).random((steps, ROWS, 1)) < 0.05
    return {
        "constant": np.ones_like(noise),
        "rank one": noise[:, :, :1] * noise[0, 0],
        "fixed rank one": noise[:, :1, :1] * np.outer(noise[0, :, 0], noise[0, 0]),
        "sparse": noise * sparse,
        "dead row": noise * (np.arange(ROWS) > 0)[:, None],
        "late start": noise * (np.arange(steps) > 1000)[:, None, None],
        "every other step": noise * (np.arange(steps) % 2)[:, None, None],
        "graded": noise * np.geomspace(1, 1e-12, ROWS)[:, None],
    }[kind].astype(np.float32)


DENSE = ksgd(1.0, routing={"root": Route(0, 1, 1.0, (True, True))})
ONE_SIDED, BARE = (ksgd(1.0, routing={"root": Route(0, 1, 1.0, (False, x))}) for x in (True, False))
factors = pytest.mark.parametrize("optimizer", [DENSE, ONE_SIDED, BARE], ids=["two", "one", "none"])


@factors
@pytest.mark.parametrize(
    "kind",
    [
        *("constant", "rank one", "fixed rank one", "sparse", "dead row"),
        *("late start", "every other step", "graded"),
    ],
)
def test_hard_gradients_give_steps_of_about_the_asked_size(optimizer, kind):
    updates, state = feed(optimizer, hard_history(kind))
    chex.assert_tree_all_finite(state)
    assert rms(updates).max() < 5
    assert rms(updates[-500:]).mean() > 0.1


@factors
def test_it_comes_to_rest_when_the_gradients_stop(optimizer):
    history = hard_history("dead row") * (np.arange(3000) < 400)[:, None, None]
    sizes = rms(feed(optimizer, history)[0])
    assert sizes[399] > 0.5
    assert sizes[550:].max() < 1e-3


def test_100_000_steps_with_a_dead_layer_and_dead_rows():
    def body(index, state):
        noise = jax.random.normal(jax.random.key(index), (ROWS, COLUMNS)).at[0].set(0)
        centred = noise - noise.mean(1, keepdims=True)  # A null direction, as under a softmax.
        return optimizer.update({"dead": 0 * noise, "live": centred}, state)[1]

    optimizer, grads = (
        ksgd(1.0, fit_every=1),
        dict.fromkeys(("dead", "live"), jnp.eye(ROWS, COLUMNS)),
    )
    state = long_loop(100_000, body, optimizer.init(grads))
    chex.assert_tree_all_finite(state)
    (both,) = optax.tree.get(state, "mass").values()
    for factor, side in zip(both[:2], (ROWS, COLUMNS), strict=True):
        assert np.linalg.eigvalsh(factor.reshape(2, side, side)).min() > 0
    updates, _ = optimizer.update(grads, state)
    assert updates["dead"].ravel() @ grads["dead"].ravel() < 0


def test_an_indefinite_factor_is_replaced():
    grads = hard_history("dead row", steps=1)[0]
    _, state = DENSE.update(grads, DENSE.init(grads))
    mass = optax.tree.get(state, "mass")["root"]
    state = jax.tree.map(lambda leaf: -leaf if leaf is mass.left else leaf, state)
    for _ in range(2):
        updates, state = DENSE.update(grads, state)
    assert np.sum(updates * grads) < -10


X = np.random.default_rng(0).normal(size=(64, 5)).astype(np.float32)


def network(params):
    hidden = jnp.tanh(X @ params["first"]["kernel"] + params["first"]["bias"])
    return jnp.mean((hidden @ params["last"]["kernel"] - jnp.sin(X[:, :2])) ** 2)


@functools.partial(jax.jit, static_argnums=2)
def trained_loss(scale, spike_at, dtype=jnp.float32):
    optimizer = ksgd(total_steps=400)
    first = {"kernel": jax.random.normal(jax.random.key(0), (5, 16)) / 3, "bias": jnp.zeros(16)}
    params = optax.tree.cast({"first": first, "last": {"kernel": jnp.zeros((16, 2))}}, dtype)

    def body(index, carry):
        params, state = carry
        factor = scale * jnp.where(index == spike_at, -1e12, 1)
        updates, state = optimizer.update(jax.grad(lambda p: factor * network(p))(params), state)
        return optax.apply_updates(params, updates), state

    return network(jax.lax.fori_loop(0, 400, body, (params, optimizer.init(params)))[0])


@pytest.mark.parametrize(
    ("scale", "spike_at"), [(1.0, -1), (1e8, -1), (1e-8, -1), (1.0, 0), (1.0, 200)]
)
def test_it_trains_a_zero_initialised_layer_at_any_scale_and_through_a_spike(scale, spike_at):
    assert trained_loss(scale, spike_at) < 1e-3


def test_it_trains_bfloat16_parameters():
    assert trained_loss(1.0, -1, jnp.bfloat16) < 2e-3


def test_a_failure_shows():
    for bad in (jnp.nan, jnp.inf):
        assert jnp.isnan(first_update(ksgd(), jnp.array([[bad, 1], [1, 1]]))).any()


def test_a_layer_moves_at_its_first_gradient_however_late_and_rare():
    history = np.random.default_rng(0).normal(size=(5400, ROWS, COLUMNS)).astype(np.float32)
    step = np.arange(5400)[:, None, None]
    head = history * (step >= 5000) * (step % 100 == 0)
    sizes = rms(feed(ksgd(1.0), {"body": history.mT, "head": head})[0]["head"])
    assert not sizes[:5000].any()
    assert sizes[5000::100].min() > 0.1
    assert sizes.max() < 5


def test_stacked_layers_get_the_updates_of_separate_ones():
    history = np.random.default_rng(0).normal(size=(20, 3, ROWS, COLUMNS)).astype(np.float32)
    separate = np.stack(feed(MASS, list(history.swapaxes(0, 1)))[0], 1)
    assert_close(feed(MASS, history)[0], separate)
    assert_close(feed(MASS, history.swapaxes(1, 2))[0], separate.swapaxes(1, 2))


@pytest.mark.parametrize("dense", [(True, True), (True, False), (False, True), (False, False)])
def test_the_velocity_is_the_gradient_of_the_energy(dense):
    energy = kinetic.kronecker(routing={"kernel": Route(0, 1, 0.3, dense, bias=True)})
    like = {"kernel": jnp.zeros((5, 3)), "bias": jnp.zeros(3), "scale": jnp.zeros(3)}
    grads, momentum = (optax.tree.random_like(jax.random.key(seed), like) for seed in (0, 1))
    mass = energy.adapt(energy.init(like), grads, momentum, jnp.int32(0))
    value_and_grad = jax.jit(jax.value_and_grad(energy.value))
    assert_close(energy.velocity(momentum, mass), value_and_grad(momentum, mass)[1])
    assert_close(value_and_grad(optax.tree.zeros_like(like), mass)[0], 0.0)


def layer_history(steps=20):
    history = np.random.default_rng(0).normal(size=(steps, ROWS, COLUMNS)).astype(np.float32)
    return {"kernel": history[:, 1:], "bias": history[:, 0]}


def test_equinox_layers_get_the_updates_of_flax_ones():
    history = layer_history()
    flax, _ = feed(MASS, history)
    equinox, _ = feed(MASS, {"weight": history["kernel"].mT, "bias": history["bias"]})
    assert_close({"kernel": equinox["weight"].mT, "bias": equinox["bias"]}, flax)


def test_a_bias_is_one_more_row_of_a_wide_kernel():
    """The kernel is turned, so the bias becomes a column."""
    history = np.random.default_rng(0).normal(size=(5, 4, 7)).astype(np.float32)
    layer, _ = feed(MASS, {"kernel": history[:, :3], "bias": history[:, 3]})
    assert_close(np.hstack([layer["kernel"], layer["bias"][:, None]]), feed(MASS, history)[0])


def test_each_leaf_moves_at_the_speed_of_its_route():
    shapes = dict.fromkeys("xyz", (2, 5, 3)) | {"d": (4, 3), "vector": (3,), "other": (3,)}
    rng, speeds = np.random.default_rng(0), {"x": 0.5, "z": 3.0, "d": 0.25, "vector": 4.0}
    history = {name: rng.normal(size=(1, *shape)) for name, shape in shapes.items()}
    energy = kinetic.kronecker(routing=lambda name, _, r: r._replace(speed=speeds.get(name)))
    updates, _ = feed(symoptax.symplectic_momentum(1, 0, kinetic=energy), history)
    for name, update in updates.items():
        assert_allclose(np.sqrt(np.mean(np.square(update))), speeds.get(name, 1), rtol=1e-3)


def test_a_vector_is_scaled_by_a_running_mean_square_that_counts_zeros():
    rng = np.random.default_rng(0)
    history = np.float32(rng.normal(size=(30, 4)) * (rng.random((30, 4)) < 0.5))
    momentum = variance = 0
    for t, (grads, update) in enumerate(
        zip(history, np.array(feed(MASS, history)[0]), strict=True), 1
    ):
        momentum += (grads - momentum) / 2
        variance += max(1 / t, 0.5 / np.sqrt(t)) * (grads**2 - variance)
        assert_allclose(update, momentum / np.sqrt(variance + 1e-30), rtol=1e-4)


@pytest.mark.parametrize(("missing", "other"), [("bias", "kernel"), ("kernel", "bias")])
def test_half_a_layer_trains_when_the_other_half_has_no_gradient(missing, other):
    grads = jax.tree.map(lambda leaf: leaf[0], layer_history())
    state = ksgd().init(grads)
    absent, _ = ksgd().update(grads | {missing: None}, state, grads)
    zero, _ = ksgd().update(grads | {missing: 0 * grads[missing]}, state, grads)
    assert_close(absent[other], zero[other])
    assert np.sum(absent[other] * grads[other]) < 0
    assert not absent[missing].any()


def test_a_stack_too_large_for_one_batch_gets_the_updates_of_its_layers():
    history = np.random.default_rng(0).normal(size=(3, 4, 12_000, 8)).astype(np.float32)
    together, _ = feed(MASS, {"kernel": history})
    alone, _ = feed(MASS, {"kernel": history[:, 3]})
    assert_allclose(together["kernel"][:, 3], alone["kernel"], atol=1e-3 * rms(alone["kernel"][0]))


def test_lanes_of_a_vmap_keep_their_own_times_to_fit():
    history, gaps = layer_history(), jnp.array([2.0, 7.0])
    together = jax.vmap(lambda gap: feed(ksgd(fit_every=gap), history)[0]["kernel"])(gaps)
    for lane, gap in zip(together, gaps, strict=True):
        assert_close(lane, feed(ksgd(fit_every=gap), history)[0]["kernel"])

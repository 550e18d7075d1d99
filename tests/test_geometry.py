"""JᵀΩJ for every method, on a loss that is not quadratic."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import symoptax
from symoptax import geometry
from tests import helpers

pytestmark = pytest.mark.usefixtures("x64")

N = 4
COUPLING, (THETA, P) = np.split(np.random.default_rng(1).normal(size=(8, N)), [6])
EYE, ZERO = np.eye(N), np.zeros((N, N))
OMEGA = np.block([[ZERO, EYE], [-EYE, ZERO]])
GRAD = COUPLING.T @ np.tanh(COUPLING @ THETA)
HESSIAN = COUPLING.T @ np.diag(np.cosh(COUPLING @ THETA) ** -2) @ COUPLING


def loss(x):
    return jnp.sum(jnp.log(jnp.cosh(COUPLING @ x)))


def jacobian(optimizer, count=0):
    state = optax.tree.set(optimizer.init(THETA), count=jnp.int32(count))
    return np.asarray(geometry.jacobian(geometry.phase_map(optimizer, loss, state), THETA, P))


def pulled_back(optimizer, count=0):
    matrix = jacobian(optimizer, count)
    return matrix.T @ OMEGA @ matrix


@pytest.mark.parametrize("gamma", [0, 0.8])
def test_esgd_scales_the_form_by_beta_squared(gamma):
    form = pulled_back(symoptax.esgd(0.3, gamma=gamma), count=5)
    assert_allclose(form, np.exp(-2 * gamma * 0.3) * OMEGA, atol=1e-13)


def test_esgd_maps_the_true_momentum():
    half = np.exp(-0.3) * P - 0.15 * GRAD
    theta = THETA + 0.3 * half
    momentum = np.exp(-0.3) * (half - 0.15 * COUPLING.T @ np.tanh(COUPLING @ theta))
    assert_allclose(geometry.phase_map(symoptax.esgd(0.3), loss)(THETA, P), [theta, momentum])


def test_psgd_with_the_clip_idle():
    eta, beta = 0.5, 0.75
    matrix = jacobian(symoptax.psgd(clip=100), count=3)
    expected = np.block([[EYE - eta * HESSIAN, beta * EYE], [-eta * HESSIAN, beta * EYE]])
    assert_allclose(matrix, expected, atol=1e-13)
    assert_allclose(matrix.T @ OMEGA @ matrix, beta * OMEGA, atol=1e-13)
    assert_allclose(geometry.conformal_factor(matrix), beta)
    assert geometry.defect(matrix) < 1e-13


def test_psgd_with_the_clip_active():
    norm = np.linalg.norm(GRAD)
    clip = 0.5 / norm * (EYE - np.outer(GRAD, GRAD) / norm**2)
    extra = 0.5 * (HESSIAN @ clip - clip @ HESSIAN)
    assert np.abs(extra).max() > 1e-3
    expected = 0.75 * OMEGA + np.block([[extra, ZERO], [ZERO, ZERO]])
    assert_allclose(pulled_back(symoptax.psgd(clip=0.5), count=3), expected, atol=1e-13)


def test_the_clip_costs_nothing_in_one_dimension():
    step = geometry.phase_map(symoptax.psgd(clip=0.1), lambda x: x**4)
    assert geometry.defect(geometry.jacobian(step, 2.0, 1.0), 0.5) < 1e-13


def test_sg_symp():
    eps, beta = 0.3, 0.9
    k = beta**2 * EYE + beta * eps**2 * HESSIAN / 2
    matrix = jacobian(symoptax.sg_symp(eps, beta=beta))
    assert_allclose(matrix.T @ OMEGA @ matrix, np.block([[ZERO, k], [-k, ZERO]]), atol=1e-13)
    expected = beta * eps**2 * np.linalg.norm(HESSIAN, 2) / 2
    assert_allclose(geometry.defect(matrix, beta**2), expected)


def test_a_speed_limit_keeps_the_identity_exact():
    form = pulled_back(symoptax.rgd(0.5, momentum=0.8, delta=10))
    assert_allclose(form, 0.8 * OMEGA, atol=1e-13)


def test_the_weighted_form_changes_at_second_order():
    @jax.vmap
    def change(eta):
        step = geometry.phase_map(symoptax.psgd(eta0=eta, alpha=0.5, clip=None), loss)
        return geometry.defect(jnp.exp(0.25 * eta) * geometry.jacobian(step, THETA, P), 1)

    etas = np.geomspace(1e-3, 2, 12)
    changes, x = jax.jit(change)(etas), 0.5 * etas
    assert np.all((x**2 / 2 <= changes) & (changes <= x**2 * (1 + 1e-12)))
    assert_allclose(np.polyfit(np.log(etas[:8]), np.log(changes[:8]), 1)[0], 2, atol=0.02)


def explicit_euler(theta, p):
    return theta + 0.3 * p, p - 0.3 * jax.grad(loss)(theta)


def test_the_check_fails_for_explicit_euler():
    matrix = geometry.jacobian(explicit_euler, THETA, P)
    assert_allclose(geometry.defect(matrix, 1), 0.09 * np.linalg.norm(HESSIAN, 2))
    assert geometry.defect(matrix) > 0.01


@pytest.mark.parametrize("factor", [None, 1.0])
def test_the_estimate_matches_the_defect(factor):
    exact = geometry.defect(geometry.jacobian(explicit_euler, THETA, P), factor)
    estimate = geometry.estimate_defect(explicit_euler, THETA, P, jax.random.key(0), factor=factor)
    assert_allclose(estimate, exact, rtol=1e-6 if factor else 0.5)


@pytest.mark.parametrize(
    ("optimizer", "expected"), [(symoptax.psgd(clip=None), 0), (symoptax.sg_symp(0.3), 0.0405)]
)
def test_the_estimate_on_a_million_parameters(optimizer, expected):
    x = {"w": jnp.linspace(-2, 2, 10**6).reshape(1000, 1000)}
    step = geometry.phase_map(optimizer, lambda x: jnp.sum(jnp.sqrt(1 + x["w"] ** 2)))
    options = {"factor": 0.81 if expected else None, "iterations": 10}
    estimate = jax.jit(lambda x: geometry.estimate_defect(step, x, x, jax.random.key(0), **options))
    assert_allclose(estimate(x), expected, rtol=0.04, atol=1e-12)


def test_any_pytree():
    params = {"z": jnp.array([1 + 2j, -1j]), "nested": (0.3, [np.ones((2, 1)) * 3]), "n": 7}
    step = geometry.phase_map(symoptax.esgd(0.3), helpers.loss)
    matrix = geometry.jacobian(step, params, params)
    assert matrix.shape == (14, 14)
    assert geometry.defect(matrix, np.exp(-0.6)) < 1e-6


@pytest.mark.parametrize("wrap", [*helpers.WRAPPERS.values()][:2])
def test_diagnostics_use_the_true_momentum_of_esgd(wrap):
    sizes = optax.linear_schedule(0.25, 0.125, 4)
    optimizer = wrap(optax.inject_hyperparams(symoptax.esgd)(lambda t: jnp.float64(sizes(t))))
    theta, state = helpers.run(optimizer, jnp.array(THETA), 3, loss)
    x, p = THETA, 0
    for eps in (0.25, 0.21875, 0.1875):
        p = np.exp(-eps) * p - eps / 2 * jax.grad(loss)(x)
        x = x + eps * p
        p = np.exp(-eps) * (p - eps / 2 * jax.grad(loss)(x))
    readings = jax.jit(geometry.diagnostics, static_argnums=0)(
        optimizer, state, theta, jax.grad(loss)(theta), loss(theta)
    )
    assert_allclose(readings, [p @ p / 2, loss(x) + p @ p / 2, 0.15625, np.exp(-0.15625)])


def test_diagnostics_use_the_optimizers_own_kinetic_energy():
    optimizer = symoptax.rgd(0.1, delta=3)
    state = optax.tree.set(optimizer.init(THETA), momentum=jnp.array(P))
    energy = geometry.diagnostics(optimizer, state, THETA, GRAD, 0).kinetic_energy
    assert_allclose(energy, (np.sqrt(1 + 3 * P @ P) - 1) / 3)


def test_clear_errors():
    with pytest.raises(ValueError, match="one symoptax optimizer, but holds 0"):
        geometry.phase_map(optax.adam(0.1), loss)(THETA, P)
    with pytest.raises(ValueError, match="2n×2n"):
        geometry.defect(np.eye(3))

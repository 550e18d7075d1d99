"""The statements in docs/theorems.md, and the counterexamples to the paper's versions."""

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import symoptax
from symoptax import geometry
from tests.helpers import path

pytestmark = pytest.mark.usefixtures("x64")

seeds = st.integers(0, 2**31 - 1)


def wavy(theta, rotation):
    """Not convex, at least 0, and smooth with constant exactly 1."""
    return jnp.sum(1 - jnp.cos(rotation @ theta))


def random_start(seed):
    rng = np.random.default_rng(seed)
    return rng.normal(size=3) * 2, np.linalg.qr(rng.normal(size=(3, 3)))[0]


def log_cosh(theta):
    return jnp.log(jnp.cosh(theta))


def trajectory(optimizer, loss, theta, steps, noise=0.0):
    """The loss, the squared gradient and the diagnostics before each step."""

    def body(carry, noise):
        theta, state = carry
        value, grad = jax.value_and_grad(loss)(theta)
        readings = geometry.diagnostics(optimizer, state, theta, grad, value)
        updates, state = optimizer.update(grad + noise, state)
        return (theta + updates, state), (value, jnp.sum(grad**2), readings)

    theta = jnp.asarray(theta, float)
    noise = jnp.broadcast_to(noise, (steps, *theta.shape))
    return jax.lax.scan(body, (theta, optimizer.init(theta)), noise)[1]


@jax.jit
def esgd_on_wavy(eps, gamma, theta, rotation, noise=0.0):
    return trajectory(
        symoptax.esgd(eps, gamma=gamma), lambda x: wavy(x, rotation), theta, 200, noise
    )


@hypothesis.given(seeds, st.floats(0.01, 1.95), st.floats(0, 3))
def test_esgd_energy_bound(seed, eps, gamma):
    _, _, readings = esgd_on_wavy(eps, gamma, *random_start(seed))
    k, mu, squared = eps**2, np.exp(-2 * gamma * eps), 2 * readings.kinetic_energy
    bound = -((1 - mu) / 2 - k / (8 - 2 * k)) * (squared[:-1] + squared[1:] / mu)
    assert np.all(np.diff(readings.total_energy) <= bound + 1e-12)


@hypothesis.given(seeds, st.floats(0.01, 1), st.floats(1, 1.9))
def test_esgd_energy_never_rises_with_enough_friction(seed, eps, excess):
    gamma = -np.log(1 - excess * eps**2 / 2) / (2 * eps)
    _, _, readings = esgd_on_wavy(eps, gamma, *random_start(seed))
    assert np.all(np.diff(readings.total_energy) <= 1e-14)


@pytest.mark.parametrize(("eps", "needed"), [(0.1, 6.3), (0.01, 724), (0.001, 72502)])
def test_the_papers_theorem_2_has_no_constant(eps, needed):
    _, squared, readings = trajectory(symoptax.esgd(eps, gamma=2), log_cosh, 1.0, 2000)
    promised = (1 - np.exp(-2 * eps)) * eps * readings.kinetic_energy / 2 + eps * squared / 8
    constant = np.max(np.diff(readings.total_energy) + promised[:-1]) / eps**3
    assert constant == pytest.approx(needed, rel=0.01)


def esgd_constants(kappa, tanh):
    """The ε, γ, μ and s that give these values of κ and tanh γε when M is 1."""
    eps = 2 * tanh * np.sqrt(kappa)
    return eps, np.arctanh(tanh) / eps, (1 - tanh) / (1 + tanh), eps**2 / (2 * tanh)


@hypothesis.given(seeds, st.floats(0.01, 0.99), st.floats(0.01, 0.99))
def test_esgd_gradient_bound(seed, kappa, tanh):
    eps, gamma, mu, s = esgd_constants(kappa, tanh)
    losses, squared, _ = esgd_on_wavy(eps, gamma, *random_start(seed))
    assert squared[0] / (1 + mu) ** 2 + squared[1:].sum() <= losses[0] / (s * (1 - kappa))


def test_the_gradient_bound_is_tight_as_the_momentum_vanishes():
    eps, gamma, mu, s = esgd_constants(0.6, 1 - 1e-9)
    losses, squared, _ = trajectory(symoptax.esgd(eps, gamma=gamma), lambda x: x**2 / 2, 1.0, 99)
    assert_allclose(squared[0] / (1 + mu) ** 2 + squared[1:].sum(), losses[0] / (s * 0.4))


def test_the_papers_theorem_3_fails():
    losses, squared, _ = trajectory(symoptax.esgd(0.01, gamma=5), log_cosh, 1.0, 1000)
    assert_allclose([squared.mean(), 2 * losses[0] / (0.01 * 1000)], [0.351, 0.087], atol=5e-4)


@hypothesis.given(seeds, st.floats(0.01, 0.25), st.floats(0.05, 0.99), st.floats(0, 2))
def test_esgd_gradient_bound_under_noise(seed, kappa, tanh, sigma):
    eps, gamma, _, s = esgd_constants(kappa, tanh)
    noise = sigma / np.sqrt(3) * np.random.default_rng(seed).normal(size=(32, 200, 3))
    losses, squared, _ = jax.vmap(lambda n: esgd_on_wavy(eps, gamma, *random_start(seed), n))(noise)
    assert squared.mean() <= 4 * losses[0, 0] / (s * 200) + 2.5 * s * sigma**2


def test_psgd_energy_can_rise():
    _, _, readings = trajectory(symoptax.psgd(), lambda x: x**2 / 2, 1.0, 101)
    assert np.sum(np.diff(readings.total_energy) > 0) == 43


@jax.jit
def psgd_on_wavy(eta0, alpha, theta, rotation):
    optimizer = symoptax.psgd(eta0=eta0, alpha=alpha, clip=None)
    return trajectory(optimizer, lambda x: wavy(x, rotation), theta, 200)


@hypothesis.given(seeds, st.floats(0.05, 2), st.floats(0, 1))
def test_psgd_lyapunov_function(seed, eta0, share):
    alpha = share / eta0
    losses, _, (kinetic, _, eta, beta) = psgd_on_wavy(eta0, alpha, *random_start(seed))
    bound = -(alpha - 0.5 - np.diff(1 / eta) / 2) * 2 * kinetic[1:]
    assert np.all(np.diff(losses + beta * kinetic / eta) <= bound + 1e-10)


@jax.jit
def late_loss_per_coordinate(alpha, sigma, decaying, key):
    def rate(count):
        return jnp.where(decaying, symoptax.sqrt_decay(1.0)(count), 1.0)

    noise = sigma * jax.random.normal(key, (4000, 100))
    optimizer = symoptax.psgd(rate, alpha=alpha, clip=None)
    return (
        trajectory(optimizer, lambda x: x @ x / 2, np.ones(100), 4000, noise)[0][2000:].mean() / 100
    )


@hypothesis.settings(max_examples=8)
@hypothesis.given(seeds, st.floats(0.5, 2), st.floats(0.1, 2))
def test_psgd_has_a_noise_floor_unless_the_rate_decays(seed, alpha, sigma):
    floor, key = sigma**2 / (4 * alpha), jax.random.key(seed)
    assert late_loss_per_coordinate(alpha, sigma, False, key) == pytest.approx(floor, rel=0.15)
    assert late_loss_per_coordinate(alpha, sigma, True, key) < floor / 20


@pytest.mark.parametrize(
    ("make", "order"),
    [
        (lambda eps: symoptax.esgd(eps, gamma=0.3), 2),
        (lambda eps: symoptax.sg_symp(eps, beta=np.exp(-0.3 * eps)), 1),
    ],
)
def test_order_of_accuracy(make, order):
    omega = np.sqrt(1 - 0.3**2)  # θ'' + 0.6θ' + θ = 0, from rest at 1, until time 2.
    exact = np.exp(-0.6) * (np.cos(2 * omega) + 0.3 / omega * np.sin(2 * omega))
    steps = np.array([50, 200, 800])
    ends = [path(make(2 / n), jnp.ones(()), n, lambda x: x**2 / 2)[-1] for n in steps]
    slope = np.polyfit(np.log(2 / steps), np.log(np.abs(np.array(ends) - exact)), 1)[0]
    assert slope == pytest.approx(order, abs=0.03)


def test_undamped_esgd_keeps_its_energy_and_sg_symp_does_not():
    def errors(optimizer):
        energy = trajectory(optimizer, log_cosh, 1.0, 100_000)[2].total_energy
        return np.abs(energy - energy[0])

    exact = errors(symoptax.esgd(0.1, gamma=0))
    assert exact.max() < min(1e-3, 1.01 * exact[:1000].max())
    assert errors(symoptax.sg_symp(0.1, beta=1)).max() > 1


@pytest.mark.parametrize(("share", "stable"), [(0.95, True), (1.05, False)])
def test_the_stability_limit_of_sg_symp(share, stable):
    eps = np.sqrt(share * 2 * (1 - 0.9**2) / 0.9)
    step = geometry.phase_map(symoptax.sg_symp(eps, beta=0.9), lambda x: x**2 / 2)
    assert (np.abs(np.linalg.eigvals(geometry.jacobian(step, 1.0, 0.0))).max() < 1) == stable

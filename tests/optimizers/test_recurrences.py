"""Each optimizer against the papers' recurrences, written again in NumPy."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import symoptax
from tests.helpers import path

pytestmark = pytest.mark.usefixtures("x64")

STEPS = 30
COUPLING = np.random.default_rng(0).normal(size=(7, 5)) / 2
START = np.array([9.0, -7.0, 4.0, 0.5, -6.0])
SPLIT = 2

rates = pytest.mark.parametrize("scheduled", [False, True])


def loss(leaves):
    x = jnp.concatenate(leaves)
    return jnp.sum(jnp.log(jnp.cosh(COUPLING @ x))) + jnp.sum(x**2) / 4


def grad(x):
    return COUPLING.T @ np.tanh(COUPLING @ x) + x / 2


def rate_pair(value, scheduled):
    """The argument for the library, and the rate at t = 1, 2, ... for the oracle."""
    values = value * (1 - 0.02 * np.arange(STEPS) * scheduled)
    return (lambda count: jnp.asarray(values)[count]) if scheduled else value, values


def assert_follows(optimizer, expected):
    leaves = path(optimizer, [jnp.array(x) for x in np.split(START, [SPLIT])], STEPS, loss)
    np.testing.assert_allclose(np.concatenate(leaves, 1), list(expected), rtol=1e-10, atol=1e-11)


def clipped(g, limit):
    return g * min(1, limit / np.linalg.norm(g))


@rates
@pytest.mark.parametrize("scope", ["global", "leaf", None])
def test_psgd(scope, scheduled):
    argument, values = rate_pair(0.7, scheduled)
    fired = []

    def expected():
        x, p = START, 0
        for t, rate in enumerate(values, 1):
            g = grad(x)
            if scope:
                parts = np.split(g, [SPLIT] if scope == "leaf" else [])
                fired.append(any(np.linalg.norm(part) > 2 for part in parts))
                g = np.concatenate([clipped(part, 2) for part in parts])
            eta = 1.3 / np.sqrt(t)
            p = max(0, 1 - 0.9 * eta) * p - eta * g
            x = x + rate * (p - 0.01 * x * (np.arange(5) < SPLIT))
            yield x

    options = {"clip": 2, "clip_scope": scope} if scope else {"clip": None}
    optimizer = symoptax.psgd(
        argument, eta0=1.3, alpha=0.9, weight_decay=0.01, mask=[True, False], **options
    )
    assert_follows(optimizer, expected())
    assert set(fired) == ({True, False} if scope else set())


@rates
@pytest.mark.parametrize("gamma", [0, 0.7])
def test_esgd_equals_the_two_gradient_leapfrog(gamma, scheduled):
    argument, values = rate_pair(0.3, scheduled)

    def expected():
        x, p = START, 0
        for eps in values:
            beta = np.exp(-gamma * eps)
            p = beta * p - eps / 2 * grad(x)
            x = x + eps * p
            p = beta * (p - eps / 2 * grad(x))
            yield x

    assert_follows(symoptax.esgd(argument, gamma=gamma), expected())


@rates
@pytest.mark.parametrize("variant", ["", "_warm", "_adapt", "_adv"])
def test_sg_symp(variant, scheduled):
    argument, values = rate_pair(0.8 if variant in ("_adapt", "_adv") else 0.3, scheduled)
    restarts = []

    def expected():
        x, p = START, np.zeros(5)
        for t, eps in enumerate(values, 1):
            g, beta = grad(x), 0.9
            if variant == "_warm":
                eps *= min(1, t / 10)
            if variant in ("_adapt", "_adv"):
                eps /= np.sqrt(t)
                beta = 1 - 0.1 * eps
            if variant == "_adv":
                g = clipped(g, 5)
                if g @ p > 0:
                    p = 0 * p
                    restarts.append(t)
            half = beta * p - eps / 2 * g
            x = x + eps * half
            p = beta * half - eps / 2 * g
            yield x

    options = {"alpha": 0.1} if variant in ("_adapt", "_adv") else {}
    assert_follows(getattr(symoptax, f"sg_symp{variant}")(argument, **options), expected())
    assert bool(restarts) == (variant == "_adv")


@pytest.mark.parametrize("beta", [0, 1e-20, 1e-4, 1e-3, 0.1])
def test_sg_symp_in_float32_with_next_to_no_momentum(beta):
    grads, start = np.float32([1, -2, 3]), np.float32([2, 1, -1])
    optimizer = symoptax.sg_symp(0.5, beta=beta)
    updates, state = optimizer.update(grads, optax.tree.set(optimizer.init(grads), momentum=start))
    half = beta * start + grads / 4
    np.testing.assert_allclose(updates, -half / 2, atol=2e-4 if 1e-5 < beta < 0.1 else 1e-6)
    np.testing.assert_allclose(state[0].momentum, beta * half + grads / 4, rtol=1e-6)


@rates
def test_rgd(scheduled):
    argument, values = rate_pair(0.2, scheduled)
    mu, delta = 0.8, 3.0

    def expected():
        y, v = START, np.zeros(5)
        for eps in values:
            w = np.sqrt(mu) * v - eps * grad(y)
            x = y + w / np.sqrt(1 + delta * w @ w)
            v = np.sqrt(mu) * w
            y = x + np.sqrt(mu) * v / np.sqrt(1 + delta * mu * v @ v)
            yield y

    assert_follows(symoptax.rgd(argument, momentum=mu, delta=delta), expected())


@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize("restart", [False, True])
def test_a_method_built_from_the_pieces(nesterov, restart):
    def expected():
        x, m = START, np.zeros(5)
        for _ in range(STEPS):
            g = grad(x)
            m = 0.9 * m * (not restart or g @ m >= 0) + 0.5 * g
            d = 0.9 * m + 0.5 * g if nesterov else m
            x = x - 0.6 * d / np.sqrt(1 + 0.1 * d @ d)
            yield x

    kinetic = symoptax.kinetic.relativistic(0.1)
    piece = symoptax.symplectic_momentum(
        0.5, 0.9, kinetic=kinetic, nesterov=nesterov, restart=restart
    )
    assert_follows(optax.chain(piece, optax.scale_by_learning_rate(0.6)), expected())


def test_a_kinetic_energy_with_state_of_its_own():
    def expected():
        x, m, mass = START, 0, 1
        for _ in range(STEPS):
            mass = mass + np.abs(grad(x))
            m = 0.9 * m + grad(x)
            x = x - m / mass
            yield x

    tree = optax.tree
    kinetic = symoptax.kinetic.Kinetic(
        value=lambda p, mass: tree.vdot(p, tree.div(p, mass)) / 2,
        velocity=tree.div,
        init=tree.ones_like,
        adapt=lambda mass, grads, momentum, count: tree.add(mass, [jnp.abs(g) for g in grads]),
    )
    piece = symoptax.symplectic_momentum(1.0, 0.9, kinetic=kinetic)
    assert_follows(optax.chain(piece, optax.scale(-1.0)), expected())

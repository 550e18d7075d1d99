"""How the factors are fitted, and when."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import symoptax
from symoptax import kinetic, ksgd
from symoptax.kinetic import Route
from tests.helpers import feed
from tests.kronecker.test_ksgd import DENSE, rms


def tile_steps(grads, both_sides):
    """The steps of one tile at a speed of 1, from its normalised gradients."""
    a, b, m, steps = np.eye(grads.shape[1]), np.eye(grads.shape[2]), 0, []

    def fitted(factor, w):
        rate = min(0.2, max(0.07, t**-0.5), w.shape[1] / peak) / 4
        covariance = w @ w.T / w.shape[1] + np.diag(np.diag(factor)) / 300
        shrink = np.eye(len(w)) - rate * (covariance - np.eye(len(w)))
        return shrink @ factor @ shrink

    def q(x):
        return np.mean(x * (a @ x @ b), None if both_sides else 1, keepdims=True)

    for t, g in enumerate(grads, 1):
        kick = min(1, 1.5 / np.sqrt(t))
        m += kick * (g - m)
        d = m + 0.75 * kick * (g - m)

        f = g - 0.9 * m
        power = np.mean(f**2)
        size_a, gauge = np.mean(f * (a @ f)) / power, np.mean(q(f)) / power
        a, b = a / size_a, b * size_a / gauge
        w = a @ f @ b / np.sqrt(q(f) + power / 16)
        w /= rms(w)
        vector = w[np.argmax(np.sum(w**2, 1))]
        for _ in range(2):
            vector = w.T @ w @ vector / np.linalg.norm(vector)
        peak = np.linalg.norm(vector)
        a, b = fitted(a, w) if both_sides else a, fitted(b, w.T)

        rest = power if t == 1 else 0.8 * rest / gauge + 0.2 * power  # noqa: F821
        squared = q(d) + rest / 16
        u = a @ d @ b / np.sqrt(squared)
        new = np.mean(u**2) / np.mean(q(d) / squared)
        spread = new if t == 1 else 0.8 * spread / gauge + 0.2 * new  # noqa: F821
        steps.append(u / np.sqrt(spread))
    return np.array(steps)


@pytest.mark.parametrize("both_sides", [True, False])
def test_the_recurrence_in_numpy(both_sides):
    """A 7×5 kernel and its bias are cut into four tiles, and share a stack with a smaller layer."""
    history = np.random.default_rng(0).normal(size=(40, 10, 5))
    history[6] *= 50
    normalized, usual = history.copy(), np.linalg.norm(history[0])
    for t, grads in enumerate(normalized, 1):
        norm = np.linalg.norm(grads)
        grads /= max(usual, norm / 3)
        usual += 0.5 / np.sqrt(t) * (min(norm, 3 * usual) - usual)
    expected = np.zeros_like(history)
    for rows in ([0, 2, 4, 6, 7], [1, 3, 5], [8, 9]):
        for columns in ([0, 1, 2], [3, 4]):
            tile = np.ix_(range(40), rows, columns)
            expected[tile] = -0.1 * 0.25 * tile_steps(normalized[tile], both_sides)

    def leaves(x):
        return {"kernel": x[:, :7], "bias": x[:, 7], "3×2": x[:, 8:, :3].mT, "2×2": x[:, 8:, 3:]}

    route = Route(0, 1, 0.25, (both_sides, True))
    routing = {"kernel": route._replace(bias=True, tile=(4, 3)), "2×2": route}
    routing["3×2"] = route._replace(dense=(True, both_sides))
    with jax.enable_x64():
        found, state = feed(ksgd(0.1, alpha=1.5, routing=routing, fit_every=1), leaves(history))
    assert len(optax.tree.get(state, "mass")) == 1
    for name, steps in leaves(expected).items():
        # The power iteration starts from a row, and the longer side of a tile is its rows.
        turned = both_sides and name == "3×2"
        assert_allclose(found[name], steps, rtol=1e-7, atol=2e-3 * turned)


def test_the_recurrence_where_a_strong_direction_limits_the_fit():
    rng = np.random.default_rng(0)
    history = (
        np.geomspace(1, 0.02, 16)[:, None] * rng.normal(size=(12, 16, 9)) * 0.6 ** np.arange(9)
    )
    beta = lambda count: jnp.maximum(1 - 1.5 / jnp.sqrt(count + 1.0), 0)  # noqa: E731
    energy = kinetic.kronecker(fit_every=1)
    piece = symoptax.symplectic_momentum(lambda n: 1 - beta(n), beta, kinetic=energy, nesterov=0.75)
    with jax.enable_x64():
        assert_allclose(feed(piece, history)[0], tile_steps(history, True), atol=1e-5)


@jax.jit
@functools.partial(jax.vmap, in_axes=(None, None, 0))
def one_fit(grads, gap, count):
    energy = kinetic.kronecker(fit_every=gap)
    return energy.adapt(energy.init(grads), grads, 0 * grads, count)["root"].left


@pytest.mark.parametrize("count", [0, 40, 1000])
@pytest.mark.parametrize("gap", [0.5, 1, 1.5, 4, 32])
def test_first_fits_and_rare_ones_go_further(gap, count):
    """Under a gradient of rank one, A[0, 0]/A[1, 1] shows the rate."""
    counts = count + np.arange(64)
    left = np.asarray(one_fit(np.diag([1.0, 0]), float(gap), counts))[:, 0]
    due = np.flatnonzero(left[:, 0] != left[:, 3])[0]
    rate = min(0.2, max(0.07 * max(gap, 1) ** 0.5, (counts[due] + 1) ** -0.5)) / 4
    idle = 1 + rate * (1 - 1 / 300)
    assert_allclose(left[due, 0] / left[due, 3], (1 - 2 * rate / idle) ** 2, rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_the_factors_reach_the_inverse_roots_of_the_covariances(dtype):
    rng = np.random.default_rng(0)

    def normal(*shape):
        real, imaginary = rng.normal(size=(2, *shape))
        return (real + 1j * imaginary) / np.sqrt(2) if dtype == np.complex64 else real

    left, right = (np.eye(n) + normal(n, n) / (1.6 * np.sqrt(n)) for n in (40, 30))
    _, state = feed(ksgd(fit_every=1), (left @ normal(600, 40, 30) @ right).astype(dtype))
    mass = optax.tree.get(state, "mass")["root"]
    for [factor], cov in ((mass.left, left @ left.T.conj()), (mass.right, right.T.conj() @ right)):
        ratios = scipy.linalg.eigvals(np.reshape(factor, cov.shape) @ scipy.linalg.sqrtm(cov)).real
        assert ratios.max() / ratios.min() < 2.2 < np.linalg.cond(cov) ** 0.5 / 2


@functools.partial(jax.jit, static_argnums=0)
def steps_with_a_fit(optimizer, start):
    """Which of 1,000 steps from a count change the factors of a 16×4 matrix."""

    def body(state, count):
        after = optimizer.update(jax.random.normal(jax.random.key(count), (16, 4)), state)[1]
        old, new = (optax.tree.get(x, "mass")["root"].left for x in (state, after))
        return after, jnp.any(old != new)

    state = optax.tree.set(optimizer.init(jnp.zeros((16, 4))), count=start)
    return jax.lax.scan(body, state, jnp.arange(1000))[1]


@pytest.mark.parametrize("start", [0, 10_000, 10**7])
def test_fits_grow_rare_with_the_root_of_the_step_and_are_evenly_spaced(start):
    gaps = np.clip(np.sqrt(16 * (start + np.arange(1, 1001))) / 80, 1, 32)
    assert_allclose(np.cumsum(steps_with_a_fit(DENSE, start)), np.cumsum(1 / gaps), 0.02, 3)


def test_fit_every_sets_the_mean_gap_and_keeps_to_no_period():
    [fits] = np.nonzero(steps_with_a_fit(ksgd(fit_every=8), 0))
    assert abs(len(fits) - 1000 / 8) <= 2
    assert np.bincount(fits % 8).max() < 25


def test_a_fit_keeps_a_factor_clear_of_singularity():
    """Rounding alone could make an eigenvalue of 1e-12 negative, and the layer would climb."""
    grads, energy = jnp.eye(3).at[2, 2].set(0), kinetic.kronecker()
    [(key, mass)] = energy.init(grads).items()
    thin = mass._replace(left=jnp.diag(jnp.array([1, 1, 1e-12])).reshape(mass.left.shape))
    fitted = jax.jit(energy.adapt)({key: thin}, grads, 0 * grads, jnp.int32(0))[key]
    least, _, most = np.linalg.eigvalsh(np.float64(fitted.left).reshape(3, 3))
    assert 4 < least / most / np.finfo(np.float32).eps < 16

"""Differential equations, scored by the relative error against a known solution."""

import functools
from collections.abc import Callable

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.integrate import solve_ivp

from benchmarks import models, tasks
from benchmarks.tasks import Batch
from benchmarks.training import Task
from benchmarks.zoo.modules import from_equinox

Field = Callable[[jax.Array], jax.Array]


def _relative_error(apply: Callable, params: optax.Params, reference: Batch) -> jax.Array:
    return jnp.sqrt(tasks.squared_error(apply, params, reference) / jnp.mean(reference[1] ** 2))


def _derivative(u: Field, axis: int) -> Field:
    return lambda x: jax.jvp(u, (x,), (jnp.zeros_like(x).at[:, axis].set(1),))[1]


def _physics_informed(
    residuals: Callable[[Field, jax.Array], list[jax.Array]], solution: Field, steps: int
) -> Task:
    """On the square [-1, 1]², with new points at each step."""
    init, network = tasks.linen(models.MLP((32, 32, 32, 1), jnp.tanh), np.zeros((1, 2)))

    def apply(params: optax.Params, x: jax.Array) -> jax.Array:
        return network(params, x)[:, 0]

    def loss(params: optax.Params, x: jax.Array) -> jax.Array:
        return sum(jnp.mean(r**2) for r in residuals(functools.partial(apply, params), x))

    def sample(_: None, key: jax.Array) -> jax.Array:
        return jax.random.uniform(key, (64, 2), minval=-1)

    grid = jnp.stack(jnp.meshgrid(*[jnp.linspace(-1, 1, 40)] * 2), -1).reshape(-1, 2)
    score = functools.partial(_relative_error, apply)
    return Task(None, (grid, solution(grid)), init, loss, score, steps, sample)


def poisson() -> Task:
    """Poisson's equation, with the boundary as a penalty."""

    def solution(x: jax.Array) -> jax.Array:
        return jnp.sin(jnp.pi * x).prod(1)

    def residuals(u: Field, x: jax.Array) -> list[jax.Array]:
        laplacian = sum(_derivative(_derivative(u, axis), axis)(x) for axis in (0, 1))
        edge = x / jnp.abs(x).max(1, keepdims=True)
        return [laplacian + 2 * jnp.pi**2 * solution(x), 10 * u(edge)]

    return _physics_informed(residuals, solution, 2000)


def wave() -> Task:
    """A plucked string, over one period. The coordinates are time and place."""

    def solution(x: jax.Array) -> jax.Array:
        return jnp.cos(jnp.pi * (x[:, 0] + 1)) * jnp.sin(jnp.pi * x[:, 1])

    def residuals(u: Field, x: jax.Array) -> list[jax.Array]:
        u_tt, u_xx = (_derivative(_derivative(u, axis), axis)(x) for axis in (0, 1))
        start, ends = x.at[:, 0].set(-1), x.at[:, 1].set(jnp.sign(x[:, 1]))
        return [
            u_tt - u_xx,
            3 * (u(start) - solution(start)),
            _derivative(u, 0)(start),
            3 * u(ends),
        ]

    return _physics_informed(residuals, solution, 2000)


def neural_ode() -> Task:
    """An Equinox MLP learns Van der Pol's oscillator, through eight Runge-Kutta steps."""
    starts, times = np.random.default_rng(0).uniform(-2.5, 2.5, (2, 3000)), 0.2 * np.arange(1, 9)

    def oscillator(_: float, state: np.ndarray) -> np.ndarray:
        x, v = state.reshape(2, -1)
        return np.r_[v, (1 - x**2) * v - x]

    paths = solve_ivp(
        oscillator, (0, times[-1]), starts.ravel(), t_eval=times, rtol=1e-9, atol=1e-9
    )
    init, field = from_equinox(lambda key: eqx.nn.MLP(2, 2, 32, 2, jax.nn.softplus, key=key))

    def apply(params: optax.Params, start: jax.Array) -> jax.Array:
        def advance(y: jax.Array, _: None) -> Batch:
            slopes = [field(params, y)]
            for share in (0.5, 0.5, 1):
                slopes.append(field(params, y + share * times[0] * slopes[-1]))
            y += times[0] / 6 * (slopes[0] + 2 * slopes[1] + 2 * slopes[2] + slopes[3])
            return y, y

        return jax.lax.scan(advance, start, length=len(times))[1].transpose(1, 2, 0)

    examples = starts.T, paths.y.reshape(2, -1, len(times)).swapaxes(0, 1)
    loss, score = (functools.partial(f, apply) for f in (tasks.squared_error, _relative_error))
    return tasks.minibatched(init, loss, examples, 500, 32, 1000, score)


class _OperatorNet(nn.Module):
    @nn.compact
    def __call__(self, forcing: jax.Array) -> jax.Array:
        times = jnp.linspace(-1, 1, forcing.shape[1])[:, None]
        branch, trunk = (models.MLP((48, 48, 24), jnp.tanh)(x) for x in (forcing, times))
        return branch @ trunk.T + self.param("offset", nn.initializers.zeros, ())


def operator_net() -> Task:
    """Lu et al.'s DeepONet learns how a pendulum answers a random force."""
    weights, times = np.random.default_rng(0).normal(size=(10_000, 6)), np.linspace(0, 2, 32)

    def force(t: np.ndarray) -> np.ndarray:
        return weights @ np.cos(np.multiply.outer(np.arange(6) * np.pi / 2, t))

    def pendulum(t: float, state: np.ndarray) -> np.ndarray:
        angle, speed = state.reshape(2, -1)
        return np.r_[speed, force(t) - 4 * np.sin(angle)]

    paths = solve_ivp(pendulum, (0, 2), np.zeros(2 * len(weights)), t_eval=times, rtol=1e-8)
    examples = force(times), paths.y[: len(weights)]
    init, apply = tasks.linen(_OperatorNet(), examples[0][:1])
    loss, score = (functools.partial(f, apply) for f in (tasks.squared_error, _relative_error))
    return tasks.minibatched(init, loss, examples, 1000, 32, 1500, score)


def force_field() -> Task:
    """An energy of five atoms, as in SchNet, is fitted through its gradient to Morse forces."""
    first, second = np.nonzero(1 - np.eye(5))
    init, network = from_equinox(lambda key: eqx.nn.MLP(16, 1, 32, 2, jax.nn.silu, key=key))

    def forces(pair_energy: Field, places: jax.Array) -> jax.Array:
        def energy(x: jax.Array) -> jax.Array:
            return pair_energy(jnp.linalg.norm(x[:, first] - x[:, second], axis=-1).ravel()).sum()

        return -jax.grad(energy)(places)

    def apply(params: optax.Params, places: jax.Array) -> jax.Array:
        centres = jnp.linspace(0, 4, 16)
        return forces(lambda r: network(params, jnp.exp(-8 * (r[:, None] - centres) ** 2)), places)

    rng = np.random.default_rng(0)
    places = rng.normal(size=(5, 3)) * 0.7 + rng.normal(size=(10_000, 5, 3)) * 0.3
    examples = places, forces(lambda r: (1 - jnp.exp(1.2 - r)) ** 2, jnp.asarray(places))
    loss, score = (functools.partial(f, apply) for f in (tasks.squared_error, _relative_error))
    return tasks.minibatched(init, loss, examples, 500, 8, 1000, score)

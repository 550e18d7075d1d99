"""Differential equations as sums of squared residuals, scored against their known solutions."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.integrate import solve_ivp

from benchmarks import models

Field = Callable[[jax.Array], jax.Array]
Residual = Callable[[optax.Params, Any], jax.Array]
_BOUNDARY_WEIGHT = 10


class Problem(NamedTuple):
    """`sample(key, rows)` gives a batch for each term, with about that many residuals in all."""

    init: Callable[[jax.Array], optax.Params]
    terms: tuple[Residual, ...]
    sample: Callable[[jax.Array, int], tuple]
    error: Callable[[optax.Params], jax.Array]

    def residuals(self, params: optax.Params, batches: tuple) -> list[jax.Array]:
        """Their squares add up to the loss."""
        pairs = zip(self.terms, batches, strict=True)
        found = (jax.vmap(term, (None, 0))(params, batch) for term, batch in pairs)
        return [r / r.size**0.5 for r in found]

    def loss(self, params: optax.Params, batches: tuple) -> jax.Array:
        """The sum of the terms' mean squares."""
        return optax.tree.norm(self.residuals(params, batches), squared=True)


def _network(inputs: int, *widths: int) -> tuple[Callable, Callable[[optax.Params], Field]]:
    model = models.MLP(widths, jnp.tanh)
    return (
        lambda key: optax.tree.cast(model.init(key, np.zeros(inputs)), jnp.result_type(float)),
        lambda params: lambda x: model.apply({"params": params["params"]}, x).squeeze(),
    )


def _slope(u: Field, axis: int) -> Field:
    return lambda x: jax.jvp(u, (x,), (jnp.eye(len(x))[axis],))[1]


def _laplacian(u: Field, x: jax.Array) -> jax.Array:
    return jax.vmap(lambda axis: _slope(_slope(u, axis), axis)(x))(jnp.arange(len(x))).sum(0)


def _inside(key: jax.Array, number: int, dimensions: int) -> jax.Array:
    return jax.random.uniform(key, (number, dimensions), minval=-1)


def _cube(dimensions: int, outputs: int = 1) -> Callable[[jax.Array, int], tuple]:
    """Three quarters of the points lie in [-1, 1]^dimensions, and the rest on its faces."""

    def sample(key: jax.Array, rows: int) -> tuple[jax.Array, jax.Array]:
        points = _inside(key, rows // outputs, dimensions)
        edge, inside = jnp.split(points, [len(points) // 4])
        return inside, edge / jnp.abs(edge).max(1, keepdims=True)

    return sample


def _before_the_end(edge: jax.Array) -> jax.Array:
    """Moves a point at the last time, where nothing is given, to the first."""
    return edge.at[0].set(jnp.where(edge[0] > jnp.abs(edge[1]), -1, edge[0]))


def _relative_error(found: jax.Array, exact: Any) -> jax.Array:
    return jnp.linalg.norm(found - exact) / jnp.linalg.norm(exact)


def _error_in_cube(field: Callable, solution: Field, dimensions: int) -> Callable:
    points = np.random.default_rng(0).uniform(-1, 1, (2000, dimensions))
    return lambda p: _relative_error(jax.vmap(field(p))(points), jax.vmap(solution)(points))


def _dirichlet(
    operator: Callable, solution: Field, dimensions: int, widths: tuple[int, ...], weight: float
) -> Problem:
    """The forcing and the boundary's values are those that give `solution`."""
    init, field = _network(dimensions, *widths)
    terms = (
        lambda p, x: operator(field(p), x) - operator(solution, x),
        lambda p, x: weight * (field(p)(x) - solution(x)),
    )
    outputs = widths[-1]
    return Problem(
        init, terms, _cube(dimensions, outputs), _error_in_cube(field, solution, dimensions)
    )


def poisson() -> Problem:
    """An easy elliptic equation."""
    solution = lambda x: jnp.sin(jnp.pi * x).prod()  # noqa: E731
    return _dirichlet(_laplacian, solution, 2, (32, 32, 32, 1), _BOUNDARY_WEIGHT)


def helmholtz() -> Problem:
    """An oscillatory one, from Wang, Teng and Perdikaris (2021)."""

    def solution(x: jax.Array) -> jax.Array:
        return jnp.sin(jnp.pi * x[0]) * jnp.sin(4 * jnp.pi * x[1])

    widths, weight = (48, 48, 48, 1), 10 * _BOUNDARY_WEIGHT  # The forcing is ten times Poisson's.
    return _dirichlet(lambda u, x: _laplacian(u, x) + u(x), solution, 2, widths, weight)


def five_dimensions() -> Problem:
    """A nonlinear elliptic equation, with a net of 50,000 parameters."""

    def solution(x: jax.Array) -> jax.Array:
        return jnp.cos(jnp.pi * x / 2).mean() + jnp.sin(x[0] * x[1] + x[2] - x[3] * x[4])

    widths = (128, 128, 128, 128, 1)
    return _dirichlet(
        lambda u, x: u(x) ** 3 - _laplacian(u, x), solution, 5, widths, _BOUNDARY_WEIGHT
    )


def burgers() -> Problem:
    """The shock of Raissi et al. (2019). The coordinates are 2t - 1 and place."""
    viscosity, (init, field) = 0.01 / np.pi, _network(2, 24, 24, 24, 24, 24, 1)

    def equation(params: optax.Params, x: jax.Array) -> jax.Array:
        u = field(params)
        return 2 * _slope(u, 0)(x) + u(x) * _slope(u, 1)(x) - viscosity * _slope(_slope(u, 1), 1)(x)

    def boundary(params: optax.Params, x: jax.Array) -> jax.Array:
        x = _before_the_end(x)
        return field(params)(x) + jnp.sin(jnp.pi * x[1])

    # Cole and Hopf's integral, by Gauss-Hermite quadrature.
    points = np.random.default_rng(0).uniform(-1, 1, (4000, 2))
    nodes, weights = np.polynomial.hermite.hermgauss(200)
    angles = np.pi * (points[:, 1:] - np.sqrt(2 * viscosity * (points[:, :1] + 1)) * nodes)
    weights = weights * np.exp(-np.cos(angles) / (2 * np.pi * viscosity))
    exact = -np.average(np.sin(angles), 1, weights)
    error = lambda p: _relative_error(jax.vmap(field(p))(points), exact)  # noqa: E731
    return Problem(init, (equation, boundary), _cube(2), error)


def neural_ode() -> Problem:
    """A net learns Van der Pol's oscillator from where eight Runge-Kutta steps must end."""
    steps, size, (init, field) = 8, 0.025, _network(2, 44, 44, 2)
    starts = np.random.default_rng(0).uniform(-2.5, 2.5, (20_000, 2))

    def oscillator(_: float, state: np.ndarray) -> np.ndarray:
        x, v = state.reshape(2, -1)
        return np.r_[v, (1 - x**2) * v - x]

    path = solve_ivp(
        oscillator, (0, steps * size), starts.T.ravel(), "DOP853", rtol=1e-12, atol=1e-12
    )
    pairs = np.stack([starts, path.y[:, -1].reshape(2, -1).T], 1)
    held_out, pairs = np.split(pairs, [1000])

    def miss(params: optax.Params, pair: jax.Array) -> jax.Array:
        def advance(y: jax.Array, _: None) -> tuple[jax.Array, None]:
            slopes = [field(params)(y)]
            for share in (0.5, 0.5, 1):
                slopes.append(field(params)(y + share * size * slopes[-1]))
            return y + size / 6 * (slopes[0] + 2 * slopes[1] + 2 * slopes[2] + slopes[3]), None

        return jax.lax.scan(advance, pair[0], length=steps)[0] - pair[1]

    def error(params: optax.Params) -> jax.Array:
        misses = jax.vmap(functools.partial(miss, params))(held_out)
        return jnp.linalg.norm(misses) / np.linalg.norm(held_out[:, 1] - held_out[:, 0])

    return Problem(
        init, (miss,), lambda key, rows: (jax.random.choice(key, pairs, (rows // 2,)),), error
    )


def kovasznay() -> Problem:
    """A coupled system: the steady Navier-Stokes equations behind a grid, at Reynolds number 40."""
    viscosity = 1 / 40
    rate = 1 / (2 * viscosity) - np.sqrt(1 / (2 * viscosity) ** 2 + 4 * np.pi**2)

    def solution(x: jax.Array) -> jax.Array:
        wake, angle = jnp.exp(rate * x[0]), 2 * jnp.pi * x[1]
        velocity = 1 - wake * jnp.cos(angle), rate / (2 * jnp.pi) * wake * jnp.sin(angle)
        return jnp.stack([*velocity, (1 - wake**2) / 2])

    def navier_stokes(u: Field, x: jax.Array) -> jax.Array:
        slopes = jax.jacfwd(u)(x)
        forces = slopes[:2] @ u(x)[:2] + slopes[2] - viscosity * _laplacian(u, x)[:2]
        return jnp.append(forces, jnp.trace(slopes[:2]))

    return _dirichlet(navier_stokes, solution, 2, (64, 64, 64, 3), 1)


def inverse() -> Problem:
    """The diffusion and growth of Fisher's equation are found from samples of a travelling wave.

    The error is the largest of the field's and the two constants'.
    """
    truth, (init, field) = np.array([0.1, 6.0]), _network(2, 32, 32, 32, 1)

    def solution(x: jax.Array) -> jax.Array:  # Ablowitz and Zeppetella's, in time and place.
        phase = np.sqrt(truth[1] / (6 * truth[0])) * x[1] - 5 * truth[1] / 6 * x[0] / 2
        return jax.nn.sigmoid(-phase) ** 2

    def equation(params: optax.Params, x: jax.Array) -> jax.Array:
        u, (diffusion, growth) = field(params), params["constants"]
        change = diffusion * _slope(_slope(u, 1), 1)(x) + growth * u(x) * (1 - u(x))
        return 2 * _slope(u, 0)(x) - change

    sensors = np.random.default_rng(1).uniform(-1, 1, (300, 2))

    def sample(key: jax.Array, rows: int) -> tuple[jax.Array, jax.Array]:
        first, second = jax.random.split(key)
        return _inside(first, rows * 3 // 4, 2), jax.random.choice(second, sensors, (rows // 4,))

    def error(params: optax.Params) -> jax.Array:
        constants = jnp.abs(params["constants"] / truth - 1).max()
        return jnp.maximum(constants, _error_in_cube(field, solution, 2)(params))

    terms = equation, lambda p, x: _BOUNDARY_WEIGHT * (field(p)(x) - solution(x))
    return Problem(lambda key: init(key) | {"constants": jnp.ones(2)}, terms, sample, error)


def _with_initial_values(operator: Callable, solution: Field, widths: tuple[int, ...]) -> Problem:
    """In time and place, with the solution given on three sides and the last time free."""
    problem = _dirichlet(operator, solution, 2, widths, _BOUNDARY_WEIGHT)

    def sample(key: jax.Array, rows: int) -> tuple[jax.Array, jax.Array]:
        inside, edge = problem.sample(key, rows)
        return inside, jax.vmap(_before_the_end)(edge)

    return problem._replace(sample=sample)


def schroedinger() -> Problem:
    """A coupled system: the two parts of a moving soliton of the cubic Schrödinger equation."""

    def solution(x: jax.Array) -> jax.Array:
        phase = 2 * x[1] + 1.25 * x[0]
        return 3 / jnp.cosh(3 * (x[1] - x[0])) * jnp.stack([jnp.cos(phase), jnp.sin(phase)])

    def equation(u: Field, x: jax.Array) -> jax.Array:  # The time is half of the first coordinate.
        turned = _slope(u, 0)(x)[::-1] * np.array([-2, 2])
        return turned + _slope(_slope(u, 1), 1)(x) / 2 + u(x) @ u(x) * u(x)

    return _with_initial_values(equation, solution, (40, 40, 40, 2))


def heat() -> Problem:
    """Steady conduction in a cube whose conductivity varies twentyfold."""

    def solution(x: jax.Array) -> jax.Array:
        return jnp.exp(-2 * jnp.sum((x - 0.3) ** 2)) + jnp.sin(2 * x[0] + x[1] * x[2])

    def equation(u: Field, x: jax.Array) -> jax.Array:
        conductivity, slopes = jax.value_and_grad(lambda x: jnp.exp(1.5 * jnp.sin(2 * x.sum())))(x)
        return conductivity * _laplacian(u, x) + slopes @ jax.jacfwd(u)(x)

    return _dirichlet(equation, solution, 3, (64, 64, 1), _BOUNDARY_WEIGHT)


DEVELOPMENT = {
    "poisson": poisson,
    "helmholtz": helmholtz,
    "burgers": burgers,
    "neural ode": neural_ode,
    "five dimensions": five_dimensions,
    "kovasznay": kovasznay,
    "inverse": inverse,
}
# First run once SPRING's design was finished.
SET_ASIDE = {"schroedinger": schroedinger, "heat": heat}
PROBLEMS = DEVELOPMENT | SET_ASIDE

"""Problems of the form mean(pointwise(x·w + b, y)) + l2·‖w‖²/2 + l1·Σ|w|."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.special import expit

from benchmarks import data

_WEIBULL_SHAPE = 1.5


def _weibull(z: jax.Array, y: jax.Array) -> jax.Array:
    """The columns of y are the log of a time, and whether it is an event or was censored."""
    log_hazard = _WEIBULL_SHAPE * (y[:, 0] - z)
    return jnp.exp(log_hazard) - y[:, 1] * log_hazard


POINTWISE = {
    "squares": lambda z, y: (z - y) ** 2 / 2,
    "logistic": lambda z, y: jax.nn.softplus(z) - y * z,
    "poisson": lambda z, y: jnp.exp(z) - y * z,
    "softmax": optax.softmax_cross_entropy_with_integer_labels,
    "cauchy": lambda z, y: jnp.log1p((z - y) ** 2 / 2),
    "weibull": _weibull,
}


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """`kind` names the pointwise loss. Several values of `l2` make a path of fits."""

    kind: str
    x: Any
    y: np.ndarray
    l2: tuple[float, ...] = (0.0,)
    l1: float = 0.0
    intercept: bool = False

    @property
    def start(self) -> dict[str, np.ndarray]:
        """The origin."""
        classes = (self.y.max() + 1,) if self.kind == "softmax" else ()
        weights = {"w": np.zeros((self.x.shape[1], *classes), np.float32)}
        return weights | ({"b": np.zeros(classes, np.float32)} if self.intercept else {})

    def loss(self, params: dict[str, jax.Array], batch: tuple, l2: float) -> jax.Array:
        """The smooth part of the objective."""
        x, y = batch
        z = x @ params["w"] + params["b"] if self.intercept else x @ params["w"]
        return POINTWISE[self.kind](z, y).mean() + l2 / 2 * jnp.sum(params["w"] ** 2)


def _ridge(kind: str, x: Any, y: np.ndarray) -> Problem:
    """With scikit-learn's default penalty."""
    return Problem(kind, x, y, l2=(1 / len(y),))


def _generated(kind: str, rows: int, columns: int, *, raw: bool = False, **options: Any) -> Problem:
    """Columns that share ten factors. Raw ones have scales from 0.01 to 10,000, and offsets."""
    rng = np.random.default_rng([rows, columns])
    x = rng.standard_normal((rows, columns), np.float32)
    x += rng.standard_normal((rows, 10), np.float32) @ rng.standard_normal(
        (10, columns), np.float32
    )
    z = x @ (rng.normal(size=columns) * (rng.random(columns) < 0.2)).astype(np.float32)
    z /= z.std()
    if raw:
        x += (10 * rng.exponential(size=columns)).astype(np.float32)
        x *= (10 ** rng.uniform(-2, 4, columns)).astype(np.float32)
    times = z + np.log(rng.weibull(_WEIBULL_SHAPE, rows))
    y = {
        "squares": z + rng.normal(size=rows) / 2,
        "logistic": rng.random(rows) < expit(2 * z),
        "poisson": rng.poisson(np.exp(z / 2)),
        "cauchy": 2 * z + rng.standard_t(1.5, rows),
        "weibull": np.stack([times.clip(max=0.5), times < 0.5], 1),
    }[kind]
    return Problem(kind, x, y.astype(np.float32), intercept=raw, **options)


def _binary(examples: data.Examples, positive: Callable = lambda y: y > 0) -> data.Examples:
    return examples[0], positive(examples[1]).astype(np.float32)


DEVELOPMENT: dict[str, Callable[[], Problem]] = {
    "doctor visits": lambda: Problem("poisson", *data.doctor_visits(), intercept=True),
    "diamonds": lambda: Problem("squares", *data.diamonds(), intercept=True),
    "a9a": lambda: _ridge("logistic", *_binary(data.libsvm("a9a"))),
    "odd digits": lambda: _ridge("logistic", *_binary(data.mnist(), lambda y: y % 2)),
    "ten digits": lambda: _ridge("softmax", *data.mnist()),
    "text": lambda: _ridge("logistic", *data.shakespeare_lines()),
    "lasso": lambda: _generated("squares", 20_000, 300, l1=0.005),
    "path": lambda: Problem(
        "logistic", *_binary(data.libsvm("mushrooms")), l2=tuple(np.geomspace(1, 1e-4, 100))
    ),
    "robust": lambda: _generated("cauchy", 100_000, 100),
    "tall": lambda: _generated("logistic", 1_000_000, 100, l2=(1e-6,)),
}

# Chosen before the solver was tuned, and run only once it was finished.
SET_ASIDE: dict[str, Callable[[], Problem]] = {
    "small digits": lambda: _ridge("softmax", *data.digits()),
    "flights": lambda: Problem("logistic", *data.flights(), intercept=True),
    "L1 logistic": lambda: Problem(
        "logistic", *_binary(data.mnist1d(50_000), lambda y: y < 5), l1=1e-3
    ),
    "survival": lambda: _generated("weibull", 200_000, 50, raw=True),
    "wide": lambda: _generated("logistic", 2_000, 50_000, l2=(1.0,)),
    "tall counts": lambda: _generated("poisson", 2_000_000, 50, raw=True),
}
PROBLEMS = DEVELOPMENT | SET_ASIDE

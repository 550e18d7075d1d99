"""Finite sums of the form mean(pointwise(x·w, y)) + ‖w‖²·l2/2."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks import data

_POINTWISE = {
    "logistic": lambda z, y: jax.nn.softplus(-y * z),
    "softmax": optax.softmax_cross_entropy_with_integer_labels,
    "squares": lambda z, y: (z - y) ** 2 / 2,
    "robust": lambda z, y: jnp.log1p((z - y) ** 2 / 2),
}


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """`kind` names the pointwise loss. All but `robust` are convex."""

    kind: str
    x: np.ndarray
    y: np.ndarray
    l2: float

    @property
    def start(self) -> np.ndarray:
        """The origin."""
        classes = (self.y.max() + 1,) if self.kind == "softmax" else ()
        return np.zeros((self.x.shape[1], *classes), np.float32)

    def loss(self, w: jax.Array, batch: tuple[jax.Array, jax.Array]) -> jax.Array:
        """The regularised mean loss of a batch."""
        x, y = batch
        return _POINTWISE[self.kind](x @ w, y).mean() + self.l2 / 2 * jnp.sum(w**2)


def _regularised(kind: str, examples: data.Examples) -> Problem:
    return Problem(kind, *examples, l2=1 / len(examples[1]))


def _regression(kind: str, n: int, d: int, condition: float, outliers: float = 0) -> Problem:
    """Correlated features whose covariance has a power-law spectrum."""
    rng = np.random.default_rng(0)
    rotation = np.linalg.qr(rng.normal(size=(d, d)))[0]
    spectrum = np.arange(1, d + 1) ** -(np.log(condition) / np.log(d))
    white = rng.normal(size=(n, d))
    y = white @ rng.normal(size=d) / np.sqrt(d) * 2 + 0.5 * rng.normal(size=n)
    y += (rng.random(n) < outliers) * 20 * rng.normal(size=n)
    x = (white * np.sqrt(spectrum)) @ rotation
    return Problem(kind, x.astype(np.float32), y.astype(np.float32), l2=0.1 / condition)


PROBLEMS: dict[str, Callable[[], Problem]] = {
    "a9a": lambda: _regularised("logistic", data.libsvm("a9a")),
    "mushrooms": lambda: _regularised("logistic", data.libsvm("mushrooms")),
    "digits": lambda: _regularised("softmax", data.digits()),
    "least squares": functools.partial(_regression, "squares", 20_000, 200, 1e5),
    "least squares ×10": functools.partial(_regression, "squares", 200_000, 200, 1e5),
    "wide least squares": functools.partial(_regression, "squares", 8_000, 2_000, 1e4),
    "robust": functools.partial(_regression, "robust", 20_000, 100, 1e3, outliers=0.1),
}

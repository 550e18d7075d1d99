"""Linear models for `minimize` to fit, and a float64 oracle that shares no code with it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import expit

# For each family: a row's loss in JAX; the same in NumPy, with two derivatives; a sampler.
_JAX = {
    "squares": lambda z, y: (z - y) ** 2 / 2,
    "logistic": lambda z, y: jax.nn.softplus(z) - y * z,
    "poisson": lambda z, y: jnp.exp(z) - y * z,
    "robust": lambda z, y: jnp.sqrt(1 + (z - y) ** 2),
}
_NUMPY = {
    "squares": lambda z, y: ((z - y) ** 2 / 2, z - y, np.ones_like(z)),
    "logistic": lambda z, y: (np.logaddexp(0, z) - y * z, expit(z) - y, expit(z) * expit(-z)),
    "poisson": lambda z, y: (np.exp(z) - y * z, np.exp(z) - y, np.exp(z)),
    "robust": lambda z, y: (r := np.hypot(1, z - y), (z - y) / r, r**-3),
}
_DRAW = {
    "squares": lambda rng, z: z + rng.normal(size=len(z)),
    "logistic": lambda rng, z: 1.0 * (rng.random(len(z)) < expit(z)),
    "poisson": lambda rng, z: 1.0 * rng.poisson(np.exp(z.clip(max=6))),
    "robust": lambda rng, z: z + rng.standard_t(3, size=len(z)),
}
FAMILIES = list(_JAX)


def _loss(pointwise):
    def loss(params, data, factor=1.0, constant=0.0):
        x, y = data
        return factor * pointwise(x @ params["w"] + params["b"], y).mean() + constant

    return loss


LOSSES = {family: _loss(pointwise) for family, pointwise in _JAX.items()}


class Table(NamedTuple):
    family: str
    x: np.ndarray
    y: np.ndarray

    @classmethod
    def draw(cls, family, rng, x, dtype=np.float32):
        """Targets in which every column matters, whatever its scale."""
        x = np.asarray(x, dtype)
        z = _standardized(x) @ rng.normal(size=x.shape[1])
        return cls(family, x, _DRAW[family](rng, z / z.std()).astype(dtype))

    @property
    def call(self):
        """The arguments of `minimize`."""
        start = {"w": np.zeros(self.x.shape[1]), "b": 0.0}
        return LOSSES[self.family], start, (self.x, self.y)

    def value(self, z):
        return _NUMPY[self.family](z, self.y.astype(float))[0].mean()

    def least(self):
        """The minimum, by damped Newton steps on an orthonormal basis of the columns."""
        basis, sizes, _ = np.linalg.svd(_standardized(self.x), full_matrices=False)
        basis = basis[:, sizes > 1e-9 * sizes[0]] * np.sqrt(len(basis))
        basis = np.c_[basis, np.ones(len(basis))]
        z = np.zeros(len(basis))
        for _ in range(200):
            _, slope, curvature = _NUMPY[self.family](z, self.y.astype(float))
            step = basis @ np.linalg.solve((basis.T * curvature) @ basis, basis.T @ slope)
            if slope @ step < 1e-14 * len(z):
                return self.value(z)
            with np.errstate(over="ignore"):
                while not self.value(z - step) <= self.value(z):
                    step /= 2
            z -= step
        raise AssertionError("The oracle did not converge.")

    def gap(self, params):
        """The excess loss. Every family's noise has a size of about 1."""
        z = self.x.astype(float) @ np.asarray(params["w"], float) + float(params["b"])
        return self.value(z) - self.least()


def _standardized(x):
    centred = x - x.mean(0, dtype=float)
    return centred / np.where(centred.any(0), centred.std(0), 1)


def random_columns(rng, rows, columns, largest_offset):
    """Columns of random correlation, shape, scale and offset, which is in standard deviations."""
    shared = 1 - 10 ** rng.uniform(-3, 0)
    x = np.sqrt(shared) * rng.normal(size=(rows, 1))
    x = x + np.sqrt(1 - shared) * rng.normal(size=(rows, columns))
    kinds = rng.integers(8, size=columns)
    x = np.where(kinds == 0, rng.random(x.shape) < 0.1, np.where(kinds == 1, np.exp(x), x))
    offsets = largest_offset ** rng.random(columns) * (rng.random(columns) < rng.random())
    x = x + offsets * x.std(0) * np.where(kinds > 0, np.sqrt(1 - shared), 1)
    return x * 10 ** (rng.uniform(-1, 1, columns) * rng.uniform(0, 7))

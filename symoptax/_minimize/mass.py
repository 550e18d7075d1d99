"""A mass matrix close to the Hessian: a diagonal, and then the stiffest directions."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from symoptax._core.trees import Tree, matmul
from symoptax._minimize.finite_sum import FiniteSum

_DENSE_UP_TO = 512
_RANK = 128
_SCALING_PASSES = 4
_IGNORED_SCALE_RATIO = 10.0


class Mass(NamedTuple):
    """M⁻¹ = S(rest·I + Uᵀ diag(inverse - rest) U)S, with S the scales and U the basis."""

    fitted: jax.Array
    scales: jax.Array
    basis: jax.Array
    inverse: jax.Array
    rest: jax.Array

    def velocity(self, momentum: jax.Array) -> jax.Array:
        def fitted() -> jax.Array:
            scaled = self.scales * momentum
            weights = (self.inverse - self.rest) * matmul(self.basis, scaled)
            return self.scales * (self.rest * scaled + matmul(weights, self.basis))

        return jax.lax.cond(self.fitted, fitted, lambda: momentum)

    def squared_length(self, x: jax.Array) -> jax.Array:
        """xᵀMx."""
        scaled = x / self.scales
        squares = matmul(self.basis, scaled) ** 2
        outside = jnp.maximum(0, jnp.sum(scaled**2) - squares.sum())
        return jnp.sum(squares / self.inverse) + jnp.where(self.rest > 0, outside / self.rest, 0)


def unit_mass(problem: FiniteSum, x: jax.Array) -> Mass:
    """The identity, with room for as many directions as fit in a fraction of the data's memory."""
    size = len(x)
    rank = size if size <= _DENSE_UP_TO else min(_RANK, max(1, problem.numbers // (8 * size)))
    basis = jnp.zeros((rank, size), x.dtype)
    return Mass(
        jnp.array(False), jnp.ones_like(x), basis, jnp.ones(rank, x.dtype), jnp.ones((), x.dtype)
    )


def _equilibrate(
    product: Callable[[jax.Array, jax.Array], jax.Array], x: jax.Array, count: int, key: jax.Array
) -> jax.Array:
    """Scales that even out the rows of the Hessian (Bradley and Murray, 2011)."""

    def one_pass(number: jax.Array, scales: jax.Array) -> jax.Array:
        def add(index: jax.Array, norms: jax.Array) -> jax.Array:
            signs = jax.random.rademacher(jax.random.fold_in(key, number * count + index), x.shape)
            row = scales * product(index, scales * signs.astype(x.dtype))
            return jnp.hypot(norms, row).at[1].set(jnp.maximum(norms[1], jnp.abs(row)))

        total, peak = jax.lax.fori_loop(0, count, add, jnp.zeros((2, len(x)), x.dtype))
        # A rare feature has little curvature on average and much in one batch. Weighing peaks
        # keeps it from passing for a small one, whose mass could safely be cut.
        size = jnp.log(peak) + jnp.log(peak / total)
        return scales * jnp.exp(jnp.nan_to_num(jnp.nanmedian(size) - size, posinf=0, neginf=0) / 4)

    logs = jnp.log(jax.lax.fori_loop(0, _SCALING_PASSES, one_pass, jnp.ones_like(x)))
    # Mild differences are within the noise of the estimate.
    slack = jnp.log(_IGNORED_SCALE_RATIO) / 2
    return jnp.exp(logs - jnp.clip(logs, -slack, slack))


def fit_mass(
    mass: Mass,
    problem: FiniteSum,
    x: jax.Array,
    batches: Callable[[jax.Array], Tree],
    count: int,
    key: jax.Array,
) -> Mass:
    """Fits a mass of the same rank at x, from Hessian-vector products on `count` batches."""
    rank, size = mass.basis.shape
    scale_key, basis_key = jax.random.split(key)

    def product(index: jax.Array, direction: jax.Array) -> jax.Array:
        return problem.hessian_product(x, batches(index), direction)

    scales = _equilibrate(product, x, count, scale_key)
    sampled = min(count, max(count // 10, 8 * rank * count // problem.size) + 1)

    def hessian_times(directions: jax.Array) -> jax.Array:
        def add(index: jax.Array, total: jax.Array) -> jax.Array:
            return total + jax.vmap(functools.partial(product, index))(scales * directions)

        return scales * jax.lax.fori_loop(0, sampled, add, jnp.zeros_like(directions)) / sampled

    span = jnp.eye(rank, size, dtype=x.dtype)
    if rank < size:  # A randomised range finder (Halko, Martinsson and Tropp, 2011).
        span = jnp.linalg.qr(hessian_times(jax.random.normal(basis_key, span.shape, x.dtype)).T)[
            0
        ].T
    curvatures, rotation = jnp.linalg.eigh(matmul(hessian_times(span), span.T))
    relative = jnp.abs(curvatures) / jnp.abs(curvatures).max()
    inverse = 1 / jnp.maximum(relative, 10 * jnp.finfo(x.dtype).eps)
    rest = inverse.max() if rank < size else jnp.zeros((), x.dtype)
    fitted = Mass(jnp.array(True), scales, matmul(rotation.T, span), inverse, rest)
    # Where there is no curvature at all, the old mass stays.
    return jax.tree.map(functools.partial(jnp.where, jnp.isfinite(inverse).all()), fitted, mass)

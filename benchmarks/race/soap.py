"""SOAP: Adam in the eigenbasis of Shampoo's factors (Vyas et al., 2024, Algorithm 3)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax


class _Layer(NamedTuple):
    """A matrix's statistics. The mean is in parameter space, the variance in the eigenbasis."""

    mean: jax.Array
    variance: jax.Array
    factors: tuple[jax.Array, ...]
    bases: tuple[jax.Array, ...]


def _eigenbasis(layer: _Layer) -> _Layer:
    return layer._replace(bases=tuple(jnp.linalg.eigh(f)[1][:, ::-1] for f in layer.factors))


def _power_step(layer: _Layer) -> _Layer:
    variance, bases = layer.variance, []
    for axis, (factor, basis) in enumerate(zip(layer.factors, layer.bases, strict=True)):
        product = factor @ basis
        order = jnp.argsort(-jnp.sum(basis * product, 0))
        variance = jnp.take(variance, order, axis)
        bases.append(jnp.linalg.qr(product[:, order])[0])
    return layer._replace(variance=variance, bases=tuple(bases))


def scale_by_soap(
    b1: Any, b2: float, rows_of: Callable[[Any], Any], frequency: int = 10, eps: float = 1e-8
) -> optax.GradientTransformation:
    """SOAP's direction. `rows_of(params)` gives each matrix's row count, and 0 for vectors.

    As in the authors' program, the first gradient only sets the eigenbasis.
    """

    def init(params: optax.Params) -> tuple[jax.Array, list[_Layer]]:
        def start(param: jax.Array, rows: int) -> _Layer:
            zeros = jnp.zeros_like(param).reshape(rows, -1) if rows else jnp.zeros_like(param)
            squares = tuple(jnp.zeros((n, n), param.dtype) for n in zeros.shape if rows)
            return _Layer(zeros, zeros, squares, squares)

        rows = jax.tree.leaves(rows_of(params))
        return jnp.zeros((), jnp.int32), list(map(start, jax.tree.leaves(params), rows))

    def advance(grad: jax.Array, layer: _Layer, count: jax.Array) -> tuple[jax.Array, _Layer]:
        g = grad.reshape(layer.mean.shape)
        mean = b1 * layer.mean + (1 - b1) * g * (count > 0)
        rotated, rotated_mean, factors = g, mean, ()
        if layer.bases:
            left, right = layer.bases
            rotated, rotated_mean = left.T @ g @ right, left.T @ mean @ right
            factors = optax.tree.update_moment((g @ g.T, g.T @ g), layer.factors, b2, 1)
        variance = b2 * layer.variance + (1 - b2) * rotated**2 * (count > 0)
        steps = jnp.maximum(count, 1)
        direction = rotated_mean / (jnp.sqrt(variance) + eps)
        direction *= jnp.sqrt(1 - b2**steps) / (1 - b1**steps)
        if layer.bases:
            direction = left @ direction @ right.T
        return direction.reshape(grad.shape), _Layer(mean, variance, factors, layer.bases)

    def update(grads: optax.Updates, state: Any, params: Any = None) -> tuple[optax.Updates, Any]:
        count, layers = state
        leaves, structure = jax.tree.flatten(grads)
        pairs = [advance(g, layer, count) for g, layer in zip(leaves, layers, strict=True)]
        branch = jnp.where(count == 0, 0, jnp.where(count % frequency == 0, 1, 2))
        refits = [lambda ls, f=f: list(map(f, ls)) for f in (_eigenbasis, _power_step, lambda x: x)]
        layers = jax.lax.switch(branch, refits, [layer for _, layer in pairs])
        return structure.unflatten([direction for direction, _ in pairs]), (count + 1, layers)

    return optax.GradientTransformation(init, update)

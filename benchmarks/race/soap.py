"""SOAP: Adam in the eigenbasis of Shampoo's factors (Vyas et al., 2024, Algorithm 3)."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

Axes = tuple[tuple[int, ...], ...] | None
_LONGEST_SIDE = 1024  # A longer one is not rotated.


class _Layer(NamedTuple):
    """A matrix's statistics. The mean is in parameter space, the variance in the eigenbasis."""

    mean: jax.Array
    variance: jax.Array
    factors: dict[int, jax.Array]
    bases: dict[int, jax.Array]


def _eigenbasis(layer: _Layer) -> _Layer:
    return layer._replace(
        bases=jax.tree.map(lambda f: jnp.linalg.eigh(f)[1][:, ::-1], layer.factors)
    )


def _power_step(layer: _Layer) -> _Layer:
    variance, bases = layer.variance, {}
    for axis, basis in layer.bases.items():
        product = layer.factors[axis] @ basis
        order = jnp.argsort(-jnp.sum(basis * product, 0))
        variance = jnp.take(variance, order, axis)
        bases[axis] = jnp.linalg.qr(product[:, order])[0]
    return layer._replace(variance=variance, bases=bases)


def _rotate(matrix: jax.Array, bases: dict[int, jax.Array]) -> jax.Array:
    for axis, basis in bases.items():
        matrix = matrix @ basis if axis else basis.T @ matrix
    return matrix


def _as_matrices(leaf: jax.Array, axes: Axes) -> jax.Array:
    if axes is None:
        return leaf.reshape(1, 1, -1)
    sides = [math.prod(leaf.shape[axis] for axis in group) for group in axes]
    return leaf.transpose(sum(axes, ())).reshape(sides)


def scale_by_soap(
    b1: Any, b2: float, axes_of: Callable[[Any], list[Axes]], frequency: int = 10, eps: float = 1e-8
) -> optax.GradientTransformation:
    """SOAP's direction. `axes_of(params)` gives each leaf's stack, row and column axes, or None.

    As in the authors' program, the first gradient only sets the eigenbasis.
    """

    def init(params: optax.Params) -> tuple[jax.Array, list[_Layer]]:
        def start(param: jax.Array, axes: Axes) -> _Layer:
            zeros = _as_matrices(jnp.zeros_like(param), axes)
            squares = {
                axis: jnp.zeros((len(zeros), side, side), param.dtype)
                for axis, side in enumerate(zeros.shape[1:])
                if axes and 1 < side <= _LONGEST_SIDE
            }
            return _Layer(zeros, zeros, squares, squares)

        return jnp.zeros((), jnp.int32), list(map(start, jax.tree.leaves(params), axes_of(params)))

    def advance(g: jax.Array, layer: _Layer, count: jax.Array) -> tuple[jax.Array, _Layer]:
        mean = b1 * layer.mean + (1 - b1) * g * (count > 0)
        squares = {axis: g.T @ g if axis else g @ g.T for axis in layer.factors}
        factors = optax.tree.update_moment(squares, layer.factors, b2, 1)
        variance = b2 * layer.variance + (1 - b2) * _rotate(g, layer.bases) ** 2 * (count > 0)
        steps = jnp.maximum(count, 1)
        direction = _rotate(mean, layer.bases) / (jnp.sqrt(variance) + eps)
        direction *= jnp.sqrt(1 - b2**steps) / (1 - b1**steps)
        direction = _rotate(direction, jax.tree.map(jnp.transpose, layer.bases))
        return direction, _Layer(mean, variance, factors, layer.bases)

    def update(grads: optax.Updates, state: Any, params: Any = None) -> tuple[optax.Updates, Any]:
        count, directions, layers = state[0], [], []
        leaves, structure = jax.tree.flatten(grads)
        for grad, axes, layer in zip(leaves, axes_of(grads), state[1], strict=True):
            matrices, restore = jax.vjp(functools.partial(_as_matrices, axes=axes), grad)
            direction, layer = jax.vmap(advance, (0, 0, None))(matrices, layer, count)
            directions += restore(direction)
            layers.append(layer)
        branch = jnp.where(count == 0, 0, jnp.where(count % frequency == 0, 1, 2))
        refits = [
            lambda layers, f=f: list(map(jax.vmap(f), layers))
            for f in (_eigenbasis, _power_step, lambda x: x)
        ]
        return structure.unflatten(directions), (count + 1, jax.lax.switch(branch, refits, layers))

    return optax.GradientTransformation(init, update)

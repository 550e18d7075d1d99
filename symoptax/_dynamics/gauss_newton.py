"""The damped least-squares problem that SPRING's kick solves, and how noisy its residuals look."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from symoptax._core import sharding, trees
from symoptax._core.arguments import Scalar
from symoptax._core.statistics import inverse_root
from symoptax._core.trees import Tree

# Network weights stay below this. A larger parameter, such as a physical constant, moves in
# proportion to its size.
_ORDINARY_WEIGHT = 3.0
# Marquardt's damping of each column, in rounding errors. With less, one stiff column's rounding
# would drown all the others in the Gram matrix.
_COLUMN_DAMPING = 3
_COMPARED_ROWS, _CLOSEST_SHARE = 128, 1 / 4


class Linearisation(NamedTuple):
    """The residuals r of a batch, their Jacobian J, and the parameters θ that they hold at."""

    residuals: jax.Array
    jacobian: Tree
    params: Tree


class Damping(NamedTuple):
    """How the kick is held back.

    Attributes:
        strength: The weight of ‖Δ‖², in the units of the loss.
        evenness: In a batch that could be fitted exactly, a row counts as ‖row‖^(-evenness).
    """

    strength: jax.Array
    evenness: jax.Array


def _ridge_solve(gram: jax.Array, ridge: Scalar, target: jax.Array) -> jax.Array:
    """(gram + ridge)⁻¹·target, with enough more on the diagonal to outweigh rounding errors.

    Errors of either sign add up as the root of the size. Those of repeated rows share a sign.
    """
    rounding = jnp.abs(gram).sum(1) + len(gram) ** 0.5 * jnp.diag(gram)
    ridged = gram + jnp.diag(ridge + jnp.finfo(gram.dtype).eps * rounding)
    solution = jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(ridged, lower=True), target)
    return jnp.where(jnp.isfinite(jnp.sum(solution**2)), solution, 0)  # Overflow skips a kick.


def _roughness(gram: jax.Array, residuals: jax.Array) -> jax.Array:
    """Σ(rᵢ - rⱼ)²/Σ(rᵢ² + rⱼ²) over the pairs of rows that are most nearly parallel.

    It is about 1 for noise, and near 0 for a misfit that varies smoothly, as in Rice's estimate of
    a variance (1984). Each pair is brought to one length, and a repeated row is no neighbour.
    """
    inverse_lengths = inverse_root(jnp.diag(gram))
    cosines = inverse_lengths[:, None] * gram * inverse_lengths
    cosines = jnp.where(residuals[:, None] == residuals, -1, cosines)
    _, rows = jax.lax.top_k(cosines.max(1), max(1, int(_CLOSEST_SHARE * len(gram))))
    pairs = jnp.stack([rows, cosines.argmax(1)[rows]])
    shares = inverse_lengths[pairs] * inverse_root(jnp.sum(inverse_lengths[pairs] ** 2, 0))
    scaled = shares * residuals[pairs]
    roughness = jnp.sum((scaled[0] - scaled[1]) ** 2) * inverse_root(jnp.sum(scaled**2)) ** 2
    return jax.lax.stop_gradient(jnp.nan_to_num(roughness, posinf=0))


def _least_change(momentum: Tree, at: Linearisation, damping: Damping) -> tuple[Tree, jax.Array]:
    vector, to_tree = trees.real_coordinates(momentum)
    jacobian = jax.vmap(lambda row: trees.real_coordinates(row)[0])(at.jacobian).astype(
        vector.dtype
    )
    weights = trees.real_coordinates(trees.overlay(at.params, momentum))[0]
    residuals, (rows, columns) = at.residuals.astype(vector.dtype), jacobian.shape
    misfit = residuals - trees.matmul(jacobian, vector)

    eps = jnp.finfo(vector.dtype).eps
    per_column = _COLUMN_DAMPING * eps * max(columns / rows, 1)
    scales = inverse_root(
        damping.strength.astype(vector.dtype) / (1 + (weights / _ORDINARY_WEIGHT) ** 2)
        + per_column * jnp.sum(jacobian**2, 0)
    )
    scaled = jacobian * scales
    if rows <= columns:  # Woodbury's identity lets us take the smaller Gram matrix.
        gram = trees.matmul(scaled, scaled.T)
        squared_lengths = jnp.diag(gram) * inverse_root(jnp.diag(gram).mean()) ** 2
        ridge = (squared_lengths + eps) ** (damping.evenness.astype(vector.dtype) / 2)
        change = trees.matmul(_ridge_solve(gram, ridge, misfit), scaled)
        roughness = _roughness(gram, residuals)
    else:
        gram = trees.matmul(scaled.T, scaled)
        change = _ridge_solve(gram, 1.0, trees.matmul(misfit, scaled))
        some = slice(None, None, -(-rows // _COMPARED_ROWS))
        roughness = _roughness(trees.matmul(scaled[some], scaled[some].T), residuals[some])
    # NaN in the input must show in the step, not stall the run unseen.
    spoilt = jnp.sum(0 * residuals) + 0 * jnp.trace(gram)
    return to_tree(scales * change + spoilt), roughness


@jax.jit
def least_change(momentum: Tree, at: Linearisation, damping: Damping) -> tuple[Tree, jax.Array]:
    """The Δ that minimises ‖J(m + Δ) - r‖² + Σ dⱼΔⱼ², and the roughness of the residuals.

    dⱼ = strength/(1 + θⱼ²/9), plus a few rounding errors of the column's squared norm. With no
    more rows than columns, the rows are weighted by `damping.evenness`.
    """
    specs = sharding.specs_of((momentum, damping.strength))
    return sharding.with_auto_axes(_least_change, specs, momentum, at, damping)

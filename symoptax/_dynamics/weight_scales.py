"""The scale of each leaf, from the weights that a run starts with, and not their names or axes."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from symoptax._core import trees

# The usual initialisation of N weights has a size of about N^(-1/4). A leaf that is far larger, as
# a table of unit normals is, must not speed up all the others.
_LARGEST_USUAL = 3
_SAMPLE_SIDE = 256
_SIGNIFICANT = 8  # Standard deviations. The median trained layer of GPT-2 shows 18.


@jax.jit  # Traced once per shape.
def _root_mean_square(leaf: jax.Array) -> jax.Array:
    return jnp.sqrt(trees.inner(leaf, leaf) / max(leaf.size, 1))


def _sample_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """The squarest matrix that the leaf can be read as."""
    rows = [math.prod(shape[:split]) for split in range(len(shape) + 1)]
    return min(((n, math.prod(shape) // max(n, 1)) for n in rows), key=sum)


@jax.jit
def _shows_training(leaf: jax.Array) -> jax.Array:
    """Whether the signs of a leaf's rows are correlated, as those of random weights are not.

    Signs are blind to the different scales that parts of a fused or stacked leaf may start with.
    """
    sample = leaf.real.reshape(_sample_shape(leaf.shape))[:_SAMPLE_SIDE, :_SAMPLE_SIDE]
    signs = jnp.sign(sample).astype(jnp.float32)
    signs -= signs.sum() / max(signs.size, 1)
    pairs = 1 - jnp.eye(len(signs), dtype=signs.dtype)
    by_chance = pairs * trees.matmul(signs**2, signs.T**2)
    excess = jnp.sum(pairs * trees.matmul(signs, signs.T) ** 2 - by_chance)
    return excess > _SIGNIFICANT * 2 * jnp.linalg.norm(by_chance)


@jax.jit
def weight_scales(leaves: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """√(pooled·max(own, pooled)) for each leaf, and whether its weights have been trained.

    `own` is the leaf's root mean square, and `pooled` their geometric mean over all the weights.
    So a leaf that starts at or near zero moves like the rest.
    """
    own = jnp.stack([_root_mean_square(leaf) for leaf in leaves]).astype(trees.real_dtype(leaves))
    entries = np.array([leaf.size for leaf in leaves], own.dtype)
    usual = _LARGEST_USUAL * np.maximum(entries, 1) ** -0.25
    counted = jnp.where((own > 0) | ~own.any(), entries, 0)
    logs = jnp.log(jnp.minimum(jnp.where(own > 0, own, 1), usual))
    pooled = jnp.exp(jnp.sum(counted * logs) / jnp.maximum(counted.sum(), 1))

    # Vectors, and some matrices, of a trained model do not show it, so the majority decides too.
    votes = np.array([min(_SAMPLE_SIDE, *_sample_shape(x.shape)) - 1 for x in leaves]).clip(0)
    trained = jnp.stack(
        [_shows_training(x) if vote else False for x, vote in zip(leaves, votes, strict=True)]
    )
    trained |= 2 * jnp.sum(jnp.where(trained, votes, 0)) > votes.sum()
    return jnp.sqrt(pooled * jnp.maximum(own, pooled)), trained

"""The scale of each leaf, from the size of its weights, and not from their names or axes."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from symoptax._core import norms, trees

# The usual initialisation of N weights has a size of about N^(-1/4). A leaf that is far larger, as
# a table of unit normals is, must not speed up all the others.
_LARGEST_USUAL = 3
# One that is far smaller, as a feature grid is, stands for zero and must not slow them. The layers
# of a sine network, at 1/20 of the usual size, are meant to be small.
_NEGLIGIBLE = 1 / 128
_SAMPLE_SIDE = 256
_SIGNIFICANT = 8  # Standard deviations. The median trained layer of GPT-2 shows 18.


def _sample_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """The squarest matrix that the leaf can be read as."""
    rows = [math.prod(shape[:split]) for split in range(len(shape) + 1)]
    return min(((n, math.prod(shape) // max(n, 1)) for n in rows), key=sum)


def _shows_training(signs: jax.Array) -> jax.Array:
    """Whether the signs of a sample's rows are correlated, as those of random weights are not.

    Signs are blind to the different scales that parts of a fused or stacked leaf may start with.
    """
    signs = signs.astype(jnp.float32)
    signs -= jnp.abs(signs) * signs.sum() / jnp.maximum(jnp.abs(signs).sum(), 1)
    pairs = 1 - jnp.eye(len(signs), dtype=signs.dtype)
    by_chance = pairs * trees.matmul(signs**2, signs.T**2)
    excess = jnp.sum(pairs * trees.matmul(signs, signs.T) ** 2 - by_chance)
    return excess > _SIGNIFICANT * 2 * jnp.linalg.norm(by_chance)


def _are_trained(leaves: list[jax.Array]) -> jax.Array:
    """Vectors, and some matrices, do not show their training, so the majority decides too."""
    shapes = np.array([_sample_shape(leaf.shape) for leaf in leaves])
    votes = (shapes.min(1).clip(1, _SAMPLE_SIDE) - 1).astype(np.int32)
    trained = jnp.zeros(len(leaves), bool)
    if not len(voters := np.flatnonzero(votes)):
        return trained
    strides = -(-shapes // _SAMPLE_SIDE)  # An even sample takes a like share from each device.
    largest = (-(-shapes[voters] // strides[voters])).max(0)

    def signs(index: int) -> jax.Array:  # Padded to one shape, so that the test compiles once.
        matrix = leaves[index].real.reshape(shapes[index])
        sample = jax.lax.slice(matrix, (0, 0), matrix.shape, strides[index])
        return jnp.pad(jnp.sign(sample).astype(jnp.int8), [(0, n) for n in largest - sample.shape])

    found = jax.lax.map(_shows_training, jnp.stack([signs(index) for index in voters.tolist()]))
    majority = 2 * jnp.sum(jnp.where(found, votes[voters], 0)) > votes.sum()
    return trained.at[voters].set(found) | majority


def _entries(leaves: list[jax.Array]) -> np.ndarray:
    return np.array([leaf.size for leaf in leaves], trees.real_dtype(leaves))


def _usual_sizes(leaves: list[jax.Array]) -> np.ndarray:
    return np.maximum(_entries(leaves), 1) ** -0.25


def mean_squares(leaves: list[jax.Array]) -> jax.Array:
    """Of each leaf."""
    return norms.leafwise_inner(leaves, leaves) / np.maximum(_entries(leaves), 1)


@jax.jit
def weight_scales(leaves: list[jax.Array], squares: jax.Array) -> tuple[jax.Array, jax.Array]:
    """√(pooled·max(own, pooled)) for each leaf, and whether its weights have been trained.

    `own` is the leaf's root mean square, and `pooled` their geometric mean over the weights that
    are not negligible. So a leaf that starts at or near zero moves like the rest.
    """
    entries, usual, own = _entries(leaves), _usual_sizes(leaves), jnp.sqrt(squares)
    counted = own > _NEGLIGIBLE * usual
    # A model with only tiny weights is taken to be in tiny units.
    counted = jnp.where(counted.any(), counted, (own > 0) | ~own.any())
    shares = jnp.where(counted, entries, 0)
    logs = jnp.log(jnp.minimum(jnp.where(own > 0, own, 1), _LARGEST_USUAL * usual))
    pooled = jnp.exp(jnp.sum(shares * logs) / jnp.maximum(shares.sum(), 1))
    return jnp.sqrt(pooled * jnp.maximum(own, pooled)), _are_trained(leaves)


def log_growth(leaves: list[jax.Array], squares: jax.Array, scales: jax.Array) -> jax.Array:
    """The log of how much larger each scale would be if measured now, with the same `pooled`.

    It stops at the usual size, since larger steps make weights grow faster still.
    """
    log_own = jnp.log(jnp.maximum(squares, jnp.finfo(squares.dtype).tiny)) / 2
    log_scales = jnp.log(scales)
    now = (log_scales.min() + log_own) / 2  # The least scale is `pooled`.
    return jnp.maximum(jnp.minimum(now, np.log(_usual_sizes(leaves))) - log_scales, 0)

"""Inner products and norms of trees, summed in at least float32, on any mesh."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np

from symoptax._core import sharding, trees
from symoptax._core.arguments import AxisName
from symoptax._core.trees import Tree

# Summing a small leaf takes XLA three kernels, which cost more to compile and to launch than the
# sum does. So leaves of up to these sizes are joined first, unless they may be split over a mesh.
_SMALL_SIZES = (64, 512, 4096)


@functools.partial(jax.jit, static_argnames="axis")  # Traced once per shape.
def _dot(x: jax.Array, y: jax.Array, axis: int | None = None) -> jax.Array:
    x, y = trees.cast(x, trees.wide_dtype(x)), trees.cast(y, trees.wide_dtype(x))
    # Not `jnp.vdot`, which flattens, and so fails on an Explicit mesh.
    return jnp.sum((x.conj() * y).real if jnp.iscomplexobj(x) else x * y, axis)


def _is_small(leaf: jax.Array) -> bool:
    return leaf.size <= _SMALL_SIZES[-1] and sharding.mesh_of(leaf).empty


def _with_small_leaves_joined(tree: Tree) -> list[jax.Array]:
    leaves = jax.tree.leaves(tree)
    small = [trees.widen(leaf).ravel() for leaf in leaves if _is_small(leaf)]
    large = [leaf for leaf in leaves if not _is_small(leaf)]
    return [*large, jnp.concatenate(small)] if len(small) > 1 else leaves


@jax.jit
def leafwise_inner(xs: list[jax.Array], ys: list[jax.Array]) -> jax.Array:
    """The real inner product of each pair of leaves, as a vector."""
    rows = collections.defaultdict(list)
    found: dict[tuple[int, ...], jax.Array] = {}
    for index, (x, y) in enumerate(zip(xs, ys, strict=True)):
        if _is_small(x) and _is_small(y):
            rows[next(size for size in _SMALL_SIZES if x.size <= size), x.dtype, y.dtype].append(
                index
            )
        else:
            found[index,] = _dot(x, y)[None]

    def table(leaves: list[jax.Array], size: int) -> jax.Array:
        padded = [(leaf.ravel(), np.zeros(size - leaf.size, leaf.dtype)) for leaf in leaves]
        return jnp.concatenate(jax.tree.leaves(padded)).reshape(-1, size)

    for (size, *_), indices in rows.items():
        x, y = (table([leaves[index] for index in indices], size) for leaves in (xs, ys))
        found[tuple(indices)] = _dot(x, y, axis=1)
    return jnp.concatenate(list(found.values()))[np.argsort(np.concatenate(list(found)))]


def _sum_over_shards(value: jax.Array, axis_name: AxisName) -> jax.Array:
    def varying(x: jax.Array) -> frozenset[str]:
        return jax.typeof(x).manual_axis_type.varying

    names = (axis_name,) if isinstance(axis_name, str) else axis_name or ()
    # A replicated leaf counts once, where JAX tracks replication: `axis_index` then varies.
    split = [n for n in names if n in varying(value) or n not in varying(jax.lax.axis_index(n))]
    return jax.lax.psum(value, tuple(split)) if split else value


@functools.partial(jax.jit, static_argnames="axis_name")
def inner(x: Tree, y: Tree, axis_name: AxisName = None) -> jax.Array:
    """The real inner product."""
    dtype = trees.real_dtype(x)
    dots = (_sum_over_shards(dot, axis_name) for dot in jax.tree.leaves(jax.tree.map(_dot, x, y)))
    return sum((trees.cast(dot, dtype) for dot in dots), jnp.zeros((), dtype))


def scaled_squared_norm(tree: Tree, axis_name: AxisName = None) -> tuple[jax.Array, jax.Array]:
    """Returns s and ‖s·tree‖², where s is 1 unless the plain sum of squares overflows."""
    # A fixed power of two fits any finite input, and needs no pass to find the largest entry.
    exponents = (jnp.finfo(trees.wide_dtype(leaf)).maxexp for leaf in jax.tree.leaves(tree))
    # It is 2⁻⁸⁰ in float32, which brings the largest squares to 2⁹⁶ and leaves room for their sum.
    small = 2.0 ** (-min(exponents, default=128) * 5 // 8)
    leaves = _with_small_leaves_joined(tree)
    # The barriers stop XLA from sharing, and so storing, a widened copy or a broadcast of a leaf.
    apart = [jax.lax.optimization_barrier(x) if x.itemsize < 4 else x for x in leaves]
    plain = inner(apart, apart, axis_name)
    overflowed = jnp.isinf(plain)

    def beside_the_plain_sum() -> jax.Array:
        scaled = trees.scale(small, apart)
        return inner(scaled, scaled, axis_name)

    def in_a_branch() -> jax.Array:
        scaled = [trees.scale(*jax.lax.optimization_barrier((small, leaf))) for leaf in leaves]
        return inner(scaled, scaled, axis_name)

    # A branch would make an accelerator wait for its host. On a CPU it is free, and a second sum
    # would be a second pass over memory.
    squared = jax.lax.platform_dependent(
        cpu=lambda: jax.lax.cond(trees.in_any_lane(overflowed), in_a_branch, lambda: plain),
        default=beside_the_plain_sum,
    )
    return jnp.where(overflowed, small, jnp.ones_like(plain)), jnp.where(overflowed, squared, plain)

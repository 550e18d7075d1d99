"""Shares work out over a mesh of either kind, with nothing to configure.

With no mesh, or inside the caller's `shard_map`, each of these leaves its arguments as they are.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

from symoptax._core.trees import Tree


def mesh_of(tree: Tree) -> AbstractMesh:
    """The mesh that the leaves are on. It is empty if they are on none."""
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree)]
    return max(meshes, key=lambda mesh: len(mesh.axis_names), default=AbstractMesh((), ()))


def specs_of(tree: Tree) -> Tree:
    """How the leaves are split over Explicit axes."""
    return jax.tree.map(lambda leaf: jax.typeof(leaf).sharding.spec, tree)


def explicit_axes_of(tree: Tree) -> tuple[str, ...]:
    """The Explicit axes that split some leaf. Any others may be in use by a `vmap`."""
    used = jax.tree.leaves([tuple(jax.typeof(x).sharding.spec) for x in jax.tree.leaves(tree)])
    return tuple(name for name in mesh_of(tree).axis_names if name in used)


def with_auto_axes(function: Callable[..., Tree], specs: Tree, *args: Any) -> Tree:
    """Calls a function with its Explicit axes made Auto, and splits its result as `specs` say."""
    if not (names := explicit_axes_of(args)):
        return function(*args)
    shardings = jax.tree.map(functools.partial(NamedSharding, mesh_of(args)), specs)
    return jax.sharding.auto_axes(function, axes=names, out_sharding=shardings)(*args)


def _constrain(array: jax.Array, sharding: NamedSharding) -> jax.Array:
    """`with_sharding_constraint`, but not under `vmap`, whose lanes may have the same devices."""
    unless_mapped = jax.custom_batching.custom_vmap(
        lambda x: jax.lax.with_sharding_constraint(x, sharding)
    )
    unless_mapped.def_vmap(lambda size, mapped, x: (x, mapped[0]))
    # `custom_vmap` has no reverse mode.
    differentiable = jax.custom_jvp(lambda x: unless_mapped(x))
    differentiable.defjvps(lambda tangent, *_: tangent)
    return differentiable(array)


def _spreading_axes(mesh: AbstractMesh, names: tuple[str, ...]) -> tuple[str, ...]:
    """Last first: that is the order in which XLA can take them off an array that has several."""
    return tuple(name for name in names[::-1] if mesh.shape[name] > 1)


def device_count(mesh: AbstractMesh) -> int:
    """How many devices the compiler may share work between."""
    return math.prod(mesh.shape[name] for name in mesh.auto_axes)


def _split(array: jax.Array, axis: int, names: tuple[str, ...], others: Any) -> jax.Array:
    spec = P(*(names or None if index == axis else others for index in range(array.ndim)))
    return _constrain(array, NamedSharding(mesh_of(array), spec))


def split_along(array: jax.Array, axis: int | None) -> jax.Array:
    """Splits one axis, or none, over all the devices."""
    mesh = mesh_of(array)
    names = _spreading_axes(mesh, mesh.auto_axes)
    return _split(array, -1 if axis is None else axis, names, None) if names else array


def _waypoints(array: jax.Array) -> list[tuple[str, ...]]:
    mesh = mesh_of(array)
    names = _spreading_axes(mesh, mesh.auto_axes)
    return [names[:count] for count in range(1, len(names))]


def split_from_any(array: jax.Array, axis: int) -> jax.Array:
    """`split_along`, one axis of the mesh at a time. In one move XLA may gather the whole array."""
    for names in _waypoints(array):
        array = _split(array, axis, names, P.UNCONSTRAINED)
    return split_along(array, axis)


def release(array: jax.Array, axis: int) -> jax.Array:
    """The way back from `split_from_any`."""
    array = split_along(array, axis)
    for names in _waypoints(array)[::-1]:
        array = _split(array, axis, names, P.UNCONSTRAINED)
    return array


def even_spec(shape: tuple[int, ...], mesh: AbstractMesh, names: tuple[str, ...]) -> P:
    """Splits the first axis that divides evenly, since an array that outlives `jit` must."""
    names = _spreading_axes(mesh, names)
    devices = math.prod(mesh.shape[name] for name in names)
    even = [axis for axis, length in enumerate(shape) if length % devices == 0]
    return P(*[None] * even[0], names) if even and names else P()


def split_evenly(tree: Tree, mesh: AbstractMesh) -> Tree:
    """Gives each leaf its `even_spec`."""
    if device_count(mesh) == 1:
        return tree
    return jax.tree.map(
        lambda x: _constrain(x, NamedSharding(mesh, even_spec(x.shape, mesh, mesh.auto_axes))), tree
    )


def by_device(tree: Tree, mesh: AbstractMesh) -> Tree:
    """Folds each leaf's first axis to (devices, a device's share), padded with zeros."""
    if (devices := device_count(mesh)) == 1:
        return jax.tree.map(lambda leaf: leaf[None], tree)

    def folded(leaf: jax.Array) -> jax.Array:
        leaf = jnp.pad(leaf, [(0, -len(leaf) % devices)] + [(0, 0)] * (leaf.ndim - 1))
        return leaf.reshape(devices, -1, *leaf.shape[1:])

    return split_evenly(jax.tree.map(folded, tree), mesh)

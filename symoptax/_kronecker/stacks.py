"""Gathers layers of one shape into one array, so that a deep model compiles like a shallow one."""

import collections
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from symoptax._core import trees
from symoptax._kronecker.routing import Route, axes_of, bias_of, input_side, sides_of

Leaves = dict[str, jax.Array]


def state_key(name: str) -> str:
    """A leaf's name as a key in the state. Checkpointers make file names of keys."""
    return name.replace("/", ":")


class _Member(NamedTuple):
    """A kernel of `shape` (layers, rows, columns), and the bias that joins it along `axis`.

    It has that shape once its axes are put in `order`.
    """

    kernel: str
    order: tuple[int, ...]
    shape: tuple[int, int, int]
    bias: str | None
    axis: int


class Stack(NamedTuple):
    """Kernels whose matrices, biases included, have one shape and one kind of factors."""

    dense: tuple[bool, bool]
    sides: tuple[int, int]
    members: tuple[_Member, ...]

    @property
    def key(self) -> str:
        """In the state it goes by the name of its first kernel."""
        return state_key(self.members[0].kernel)

    @property
    def layers(self) -> int:
        """How many matrices it holds."""
        return sum(member.shape[0] for member in self.members)

    def gather(self, leaves: Leaves) -> jax.Array:
        """The array (layers, rows, columns), in at least float32."""

        def matrices(member: _Member) -> jax.Array:
            kernel = (
                trees.widen(leaves[member.kernel]).transpose(member.order).reshape(member.shape)
            )
            if member.bias is None:
                return kernel
            edge = [1 if axis == member.axis else n for axis, n in enumerate(member.shape)]
            return jnp.concatenate([kernel, leaves[member.bias].reshape(edge)], member.axis)

        return jnp.concatenate([matrices(member) for member in self.members])

    def scatter(self, stacked: jax.Array, like: Leaves) -> Leaves:
        """Undoes `gather`."""
        parts, start = {}, 0
        for kernel, order, shape, bias, axis in self.members:
            # With the offset hidden from it, XLA compiles one kernel for all the layers.
            offset, start = jax.lax.optimization_barrier(start), start + shape[0]
            matrices = jax.lax.dynamic_slice_in_dim(stacked, offset, shape[0])
            ordered = [like[kernel].shape[index] for index in order]
            weights = jax.lax.slice_in_dim(matrices, 0, shape[axis], axis=axis).reshape(ordered)
            parts[kernel] = weights.transpose([order.index(index) for index in range(len(order))])
            if bias is not None:
                edge = jax.lax.slice_in_dim(matrices, -1, None, axis=axis)
                parts[bias] = edge.reshape(like[bias].shape)
        return {name: x if jnp.iscomplexobj(like[name]) else x.real for name, x in parts.items()}


def stacks(leaves: Leaves, routes: dict[str, Route]) -> tuple[Stack, ...]:
    """The stacks that hold every leaf that is routed as a matrix."""
    groups, shapes = collections.defaultdict(list), {n: x.shape for n, x in leaves.items()}
    for name, route in sorted(routes.items()):
        if route.rows:
            layers, rows, columns = map(math.prod, sides_of(route, shapes[name]))
            order = sum(axes_of(route, len(shapes[name])), ())
            side = input_side(name, route, shapes) if route.bias else None
            bias = bias_of(name, leaves) if route.bias else None
            sides = rows + (side == 0), columns + (side == 1)
            kind = (route.dense[0], route.dense[1]), sides, jnp.iscomplexobj(leaves[name])
            groups[kind].append(
                _Member(name, order, (layers, rows, columns), bias, 1 + (side or 0))
            )
    return tuple(Stack(dense, sides, tuple(found)) for (dense, sides, _), found in groups.items())

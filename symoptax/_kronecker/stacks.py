"""Gathers layers of one shape into one array, so that a deep model compiles like a shallow one."""

import collections
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from symoptax._core import trees
from symoptax._kronecker.routing import Route, bias_of, input_axis

Leaves = dict[str, jax.Array]


class _Member(NamedTuple):
    """A kernel of `shape` (layers, rows, columns), and the bias that joins it along `axis`."""

    kernel: str
    shape: tuple[int, int, int]
    bias: str | None
    axis: int


class Stack(NamedTuple):
    """Kernels whose matrices, biases included, have one shape and one kind of factors."""

    dense: tuple[bool, bool]
    members: tuple[_Member, ...]

    def gather(self, leaves: Leaves) -> jax.Array:
        """The array (layers, rows, columns), in at least float32."""

        def matrices(member: _Member) -> jax.Array:
            kernel = trees.widen(leaves[member.kernel]).reshape(member.shape)
            if member.bias is None:
                return kernel
            edge = [1 if axis == member.axis else n for axis, n in enumerate(member.shape)]
            return jnp.concatenate([kernel, leaves[member.bias].reshape(edge)], member.axis)

        return jnp.concatenate([matrices(member) for member in self.members])

    def scatter(self, stacked: jax.Array, like: Leaves) -> Leaves:
        """Undoes `gather`."""
        parts, start = {}, 0
        for kernel, shape, bias, axis in self.members:
            # With the offset hidden from it, XLA compiles one kernel for all the layers.
            offset, start = jax.lax.optimization_barrier(start), start + shape[0]
            matrices = jax.lax.dynamic_slice_in_dim(stacked, offset, shape[0])
            parts[kernel] = jax.lax.slice_in_dim(matrices, 0, shape[axis], axis=axis)
            if bias is not None:
                parts[bias] = jax.lax.slice_in_dim(matrices, -1, None, axis=axis)
        return {
            name: (part if jnp.iscomplexobj(like[name]) else part.real).reshape(like[name].shape)
            for name, part in parts.items()
        }


def stacks(leaves: Leaves, routes: dict[str, Route]) -> tuple[Stack, ...]:
    """The stacks that hold every leaf that is routed as a matrix."""
    groups = collections.defaultdict(list)
    for name, route in sorted(routes.items()):
        if route.rows:
            full, split = leaves[name].shape, route.stack + route.rows
            layers, rows, columns = map(
                math.prod, (full[: route.stack], full[route.stack : split], full[split:])
            )
            axis, bias = 1 + input_axis(name), bias_of(name, leaves) if route.bias else None
            sides = rows + (route.bias and axis == 1), columns + (route.bias and axis == 2)
            kind = (route.dense[0], route.dense[1]), sides, jnp.iscomplexobj(leaves[name])
            groups[kind].append(_Member(name, (layers, rows, columns), bias, axis))
    return tuple(Stack(kind[0], tuple(members)) for kind, members in groups.items())

"""What a kinetic energy is, and those that need no state."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from symoptax._core import arguments, norms, trees
from symoptax._core.arguments import AxisName, Scalar
from symoptax._core.statistics import inverse_root
from symoptax._core.trees import Tree


class Kinetic(NamedTuple):
    """An even function K of the momentum, which may have a mass that it learns.

    Every tree that these functions get has the form of the one that `init` got, with None for the
    leaves that cannot train, and zeros for any that has no gradient at this step.

    Attributes:
        value: `(momentum, mass) -> K`.
        velocity: `(momentum, mass) -> ∇K`, a tree like the momentum.
        init: `params -> mass`. The mass is any pytree, and is kept in the optimizer's state.
        adapt: `(mass, grads, momentum, count) -> mass`, called with the momentum that is about
            to drift. A restart test calls it too, and drops the result.
        adapted_velocity: `(momentum, mass, grads, kept, count) -> (∇K, mass)`, which is called in
            place of `adapt` and `velocity` if they would repeat work. `kept` is the momentum
            without any look-ahead.
    """

    value: Callable[[Tree, Any], jax.Array]
    velocity: Callable[[Tree, Any], Tree]
    init: Callable[[Tree], Any] = lambda params: None
    adapt: Callable[[Any, Tree, Tree, jax.Array], Any] = lambda mass, grads, momentum, count: mass
    adapted_velocity: Callable[..., tuple[Tree, Any]] | None = None


def newtonian() -> Kinetic:
    """K = ‖p‖²/2, whose velocity is the momentum itself."""
    return Kinetic(lambda p, _: norms.inner(p, p) / 2, lambda p, _: p)


@functools.partial(jax.jit, static_argnames="axis_name")
def _relativistic(momentum: Tree, delta: Scalar, axis_name: AxisName) -> tuple[jax.Array, Tree]:
    scale, squared = norms.scaled_squared_norm(momentum, axis_name)
    lorentz = jnp.sqrt(scale**2 + delta * squared)
    velocity = trees.scale(1 / lorentz, trees.scale(scale, momentum))
    return squared / (scale + lorentz) / scale, velocity


@functools.partial(jax.jit, static_argnames="axis_name")
def two_relativistic_drifts(
    momentum: Tree, decay: Scalar, delta: Scalar, axis_name: AxisName
) -> Tree:
    """∇K(p) + ∇K(decay·p), which are parallel and so need only one norm."""
    scale, squared = norms.scaled_squared_norm(momentum, axis_name)
    gain = sum(share * inverse_root(scale**2 + delta * share**2 * squared) for share in (1, decay))
    return trees.scale(gain, trees.scale(scale, momentum))


def relativistic(delta: jax.typing.ArrayLike = 1.0, *, axis_name: AxisName = None) -> Kinetic:
    """K = (√(1 + δ‖p‖²) - 1)/δ, whose velocity has a norm below 1/√δ.

    It bounds the step as a clip does, but the step stays exactly conformal symplectic.

    Args:
        delta: The inverse square of the speed limit. Zero gives the Newtonian energy.
        axis_name: The `shard_map` axes that the parameters are split over, if any.
    """
    curvature = arguments.number("delta", delta)
    return Kinetic(
        lambda p, _: _relativistic(p, curvature, axis_name)[0],
        lambda p, _: _relativistic(p, curvature, axis_name)[1],
    )

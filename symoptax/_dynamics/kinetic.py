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
            without any look-ahead. Set it to None if you replace either of those.

    Examples:
        K = |p| gives sign descent with momentum:

        >>> import jax.numpy as jnp, symoptax
        >>> cone = symoptax.kinetic.Kinetic(lambda p, _: jnp.abs(p), lambda p, _: jnp.sign(p))
        >>> direction = symoptax.symplectic_momentum(1.0, 0.9, kinetic=cone)
        >>> print(direction.update(-7.0, direction.init(0.0))[0])
        -1.0
    """

    value: Callable[[Tree, Any], jax.Array]
    velocity: Callable[[Tree, Any], Tree]
    init: Callable[[Tree], Any] = lambda params: None
    adapt: Callable[[Any, Tree, Tree, jax.Array], Any] = lambda mass, grads, momentum, count: mass
    adapted_velocity: Callable[..., tuple[Tree, Any]] | None = None


def newtonian() -> Kinetic:
    """K = ‖p‖²/2, whose velocity is the momentum itself.

    Examples:
        >>> import jax.numpy as jnp, symoptax
        >>> print(symoptax.kinetic.newtonian().value(jnp.array([3.0, 4.0]), None))
        12.5
    """
    return Kinetic(lambda p, _: norms.inner(p, p) / 2, lambda p, _: p)


@functools.partial(jax.jit, static_argnames="axis_name")
def _relativistic_energy(momentum: Tree, delta: Scalar, axis_name: AxisName) -> jax.Array:
    """‖p‖²/(1 + √(1 + δ‖p‖²)), a form of K that neither cancels nor divides by δ."""
    scale, squared = norms.scaled_squared_norm(momentum, axis_name)
    return squared / (scale + jnp.sqrt(scale**2 + delta * squared)) / scale


@functools.partial(jax.jit, static_argnames="axis_name")
def relativistic_velocity(
    momentum: Tree, delta: Scalar, axis_name: AxisName, shares: tuple[Scalar, ...] = (1,)
) -> Tree:
    """The sum of ∇K(s·p) = s·p/√(1 + δ‖s·p‖²) over the shares s, which need only one norm."""
    scale, squared = norms.scaled_squared_norm(momentum, axis_name)
    gain = sum(share * inverse_root(scale**2 + delta * share**2 * squared) for share in shares)
    return trees.scale(gain, trees.scale(scale, momentum))


def relativistic(delta: jax.typing.ArrayLike = 1.0, *, axis_name: AxisName = None) -> Kinetic:
    """K = (√(1 + δ‖p‖²) - 1)/δ, whose velocity has a norm below 1/√δ.

    It bounds the step as a clip does, but the step stays exactly conformal symplectic.

    Args:
        delta: The inverse square of the speed limit. Zero gives the Newtonian energy.
        axis_name: The `shard_map` axes that the parameters are split over, if any.

    Examples:
        >>> import jax.numpy as jnp, symoptax
        >>> velocity = symoptax.kinetic.relativistic().velocity(jnp.array([3e6, 4e6]), None)
        >>> print(f"{velocity[0]:.2f} {velocity[1]:.2f}")
        0.60 0.80
    """
    curvature = arguments.number("delta", delta)
    return Kinetic(
        lambda p, _: _relativistic_energy(p, curvature, axis_name),
        lambda p, _: relativistic_velocity(p, curvature, axis_name),
    )

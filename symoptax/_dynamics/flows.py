"""The flows, and the splittings that compose them into the methods.

Like `optax.trace`, momentum keeps the gradient's sign: it is minus the papers' p, and the
displacement is minus the step.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from symoptax._core import trees
from symoptax._core.arguments import Scalar
from symoptax._core.trees import Tree
from symoptax._dynamics import gauss_newton


class Particle(NamedTuple):
    """A particle during one step, in which the gradient is fixed.

    `velocity` maps the particle to ∇K, and to the mass that it used. While it looks ahead, `kept`
    is the momentum that it will go on with.
    """

    momentum: Tree
    grads: Tree = None
    mass: Any = None
    velocity: Callable[["Particle"], tuple[Tree, Any]] = lambda self: (self.momentum, None)
    displacement: Tree = None
    kept: Tree = None

    def damp(self, decay: Scalar) -> "Particle":
        """Friction. It scales the symplectic form by `decay`."""
        return self._replace(momentum=trees.scale(decay, self.momentum))

    def kick(self, size: Scalar) -> "Particle":
        """The flow of the loss. It preserves the form."""
        return self._replace(momentum=trees.add_scaled(self.momentum, size, self.grads))

    def kick_implicitly(
        self, at: gauss_newton.Linearisation, damping: gauss_newton.Damping
    ) -> tuple["Particle", jax.Array]:
        """A backward step on the linearised loss, which does not preserve the form.

        It also returns the roughness of the residuals, which the solve finds along the way.
        """
        change, roughness = gauss_newton.least_change(self.momentum, at, damping)
        return self._replace(grads=change).kick(1.0), roughness

    def drift(self, size: Scalar | None = None) -> "Particle":
        """The flow of the kinetic energy, for unit time by default. It preserves the form."""
        move, mass = self.velocity(self)
        if size is not None:
            move = trees.scale(size, move)
        return self._replace(displacement=move, mass=mass)


Splitting = Callable[[Particle, Scalar, Scalar], Particle]


def euler(particle: Particle, size: Scalar, decay: Scalar) -> Particle:
    """Damped symplectic Euler, which is the heavy ball."""
    return particle.damp(decay).kick(size).drift()


def look_ahead(particle: Particle, size: Scalar, decay: Scalar, share: Scalar) -> Particle:
    """Drifts with the momentum that the same gradient would give a share of a step later."""
    kicked = particle.damp(decay).kick(size)
    ahead = euler(kicked._replace(kept=kicked.momentum), share * size, 1 - share * (1 - decay))
    return ahead._replace(momentum=kicked.momentum)


def leapfrog_opening(particle: Particle, size: Scalar, decay: Scalar) -> Particle:
    """The part of a damped leapfrog step that uses the gradient at its start."""
    return particle.damp(decay).kick(size / 2).drift(size)


def leapfrog_closing(particle: Particle, size: Scalar, decay: Scalar) -> Particle:
    """The part that uses the gradient at its end."""
    return particle.kick(size / 2).damp(decay)


def single_gradient(particle: Particle, size: Scalar, decay: Scalar) -> Particle:
    """A leapfrog step that closes with the gradient it opened with.

    It finds the drift by undoing the closing, so that XLA need not copy the old momentum. That
    magnifies rounding by 1/decay, so below √eps the old momentum's share of the drift is dropped.
    """
    closed = particle.damp(decay).kick(size / 2).damp(decay).kick(size / 2)
    reversible = decay**2 > jnp.finfo(trees.real_dtype(particle.grads)).eps
    undo = reversible / jnp.where(reversible, decay, 1)
    midway = closed.damp(undo).kick(jnp.where(reversible, -undo, 1) * size / 2)
    return midway.drift(size)._replace(momentum=closed.momentum)


def damping(particle: Particle, size: Scalar, decay: Scalar) -> Particle:
    """Friction alone."""
    return particle.damp(decay)

"""The three flows, and the words in them that make up the methods.

Like `optax.trace`, momentum keeps the gradient's sign: it is minus the papers' p, and the
displacement is minus the step.
"""

from collections.abc import Callable
from typing import NamedTuple

from symoptax import _trees
from symoptax._arguments import Scalar
from symoptax._trees import Tree


class Particle(NamedTuple):
    """A particle during one step, in which the gradient and the mass are fixed."""

    momentum: Tree
    grads: Tree
    velocity: Callable[[Tree], Tree]
    displacement: Tree = None

    def damp(self, decay: Scalar) -> "Particle":
        """Friction. It scales the symplectic form by `decay`."""
        return self._replace(momentum=_trees.scale(decay, self.momentum))

    def kick(self, size: Scalar) -> "Particle":
        """The flow of the loss. It preserves the form."""
        return self._replace(momentum=_trees.add_scaled(self.momentum, size, self.grads))

    def drift(self, size: Scalar | None = None) -> "Particle":
        """The flow of the kinetic energy, for unit time by default. It preserves the form."""
        move = self.velocity(self.momentum)
        if self.displacement is not None:
            move = _trees.add_scaled(self.displacement, 1.0 if size is None else size, move)
        elif size is not None:
            move = _trees.scale(size, move)
        return self._replace(displacement=move)


Word = Callable[[Particle, Scalar, Scalar], Particle]


def euler(particle: Particle, size: Scalar, decay: Scalar) -> Particle:
    """Damped symplectic Euler, which is the heavy ball."""
    return particle.damp(decay).kick(size).drift()


def look_ahead(particle: Particle, size: Scalar, decay: Scalar) -> Particle:
    """Drifts with the momentum that the same gradient would give one step later."""
    kicked = particle.damp(decay).kick(size)
    return euler(kicked, size, decay)._replace(momentum=kicked.momentum)


def leapfrog_opening(particle: Particle, size: Scalar, decay: Scalar) -> Particle:
    """The part of a damped leapfrog step that uses the gradient at its start."""
    return particle.damp(decay).kick(size / 2).drift(size)


def leapfrog_closing(particle: Particle, size: Scalar, decay: Scalar) -> Particle:
    """The part that uses the gradient at its end."""
    return particle.kick(size / 2).damp(decay)


def single_gradient(particle: Particle, size: Scalar, decay: Scalar) -> Particle:
    """A leapfrog step that closes with the gradient it opened with."""
    return leapfrog_opening(particle, size, decay).damp(decay).kick(size / 2)


def position_leapfrog(particle: Particle, size: Scalar, decay: Scalar) -> Particle:
    """Drift, kick, drift with friction between steps, seen from the point of the kick."""
    return particle.kick(size).drift().damp(decay).drift()

"""Chooses each epoch's step, momentum and starting point from measured curvature."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from symoptax._core.trees import Tree, inner, matmul
from symoptax._dynamics.kinetic import Kinetic
from symoptax._dynamics.momentum import symplectic_momentum
from symoptax._minimize.finite_sum import FiniteSum
from symoptax._minimize.mass import Mass

GROUPS = 8
_SECANTS = 4


class Curvature(NamedTuple):
    """The stiffest direction of M⁻¹H, its eigenvalue, and the part that one example adds."""

    direction: jax.Array
    largest: jax.Array
    noise: jax.Array
    guessed: jax.Array


def measure_curvature(
    previous: Curvature,
    restart: jax.Array,
    problem: FiniteSum,
    x: jax.Array,
    grad: jax.Array,
    mass: Mass,
    groups: Callable[[jax.Array], Tree],
    group_size: int,
) -> Curvature:
    """Continues a power iteration. The spread over small groups of examples gives the noise."""
    restart |= previous.guessed

    def power_step(index: jax.Array, old: Curvature) -> Curvature:
        products = jax.vmap(lambda i: problem.hessian_product(x, groups(i), old.direction))(
            GROUPS * index + jnp.arange(GROUPS)
        )
        velocities = jax.vmap(mass.velocity)(products)
        product, velocity = products.mean(0), velocities.mean(0)
        largest = jnp.sqrt(inner(product, velocity))
        variance = inner(products - product, velocities - velocity) / (GROUPS - 1)
        noise = group_size * variance / jnp.abs(matmul(products, old.direction)).mean()
        weight = jnp.where(restart & (index < 2), 1.0, 0.5)
        new = Curvature(
            velocity / largest,
            weight * largest + (1 - weight) * old.largest,
            weight * noise + (1 - weight) * old.noise,
            jnp.array(False),
        )
        return optax.tree.where(jnp.isfinite(noise) & (largest > 0), new, old)

    velocity = mass.velocity(grad)
    # Stands only if the loss is flat: the first step is then about as long as x.
    guess = jnp.linalg.norm(velocity) / jnp.maximum(jnp.linalg.norm(x), 1)
    fresh = Curvature(velocity / jnp.sqrt(inner(grad, velocity)), guess, guess, jnp.array(True))
    start = optax.tree.where(restart, fresh, previous)
    return jax.lax.fori_loop(0, jnp.where(restart, 6, 2), power_step, start)


def heavy_ball(
    curvature: Curvature, trust: jax.Array, mass: Mass, batch_noise: float, steps: int
) -> optax.GradientTransformation:
    """Classical momentum at the limits of stability, for one epoch.

    The largest curvature bounds the step η, and the noise bounds the long-run step η/(1 - β).
    The step falls to zero over the epoch, which takes the noise out of the next snapshot.
    """
    long_run = 1 / (batch_noise * curvature.noise)
    rate = jnp.minimum(long_run, 1 / curvature.largest)
    friction = jnp.clip(rate / long_run, min(1, 4 / steps), 1)
    kinetic = Kinetic(lambda p, _: inner(p, mass.velocity(p)) / 2, lambda p, _: mass.velocity(p))
    return optax.chain(
        symplectic_momentum(1.0, 1 - friction, kinetic=kinetic),
        optax.scale_by_learning_rate(lambda count: trust * rate * (1 - count / steps)),
    )


class Secants(NamedTuple):
    """The last few moves between snapshots, and the changes of the full gradient along them."""

    moves: jax.Array
    changes: jax.Array

    @staticmethod
    def empty(x: jax.Array) -> "Secants":
        return Secants(*jnp.zeros((2, _SECANTS, len(x)), x.dtype))

    def add(self, move: jax.Array, change: jax.Array) -> "Secants":
        return Secants(jnp.vstack([move, self.moves[:-1]]), jnp.vstack([change, self.changes[:-1]]))

    def extrapolation(self, grad: jax.Array) -> jax.Array:
        """The move to the minimum of the quadratic model on their span.

        It does for the flattest directions what conjugate gradients would, at no further pass.
        """
        hessian = matmul(self.moves, self.changes.T)
        scales = jnp.where(jnp.diag(hessian) > 0, jax.lax.rsqrt(jnp.diag(hessian)), 0)
        curvatures, basis = jnp.linalg.eigh(scales * hessian * scales[:, None])
        basis *= scales[:, None]
        inverse = jnp.where(curvatures > 0.02, 1 / curvatures, 0)  # Below that it is mostly error.
        weights = inverse * matmul(matmul(self.moves, grad), basis)
        return -matmul(matmul(basis, weights), self.moves)

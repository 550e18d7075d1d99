"""Turns a splitting of the flows into an Optax transformation that keeps a momentum."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from symoptax._core import arguments, norms, trees
from symoptax._core.arguments import AxisName
from symoptax._core.guard import check_gradients, guarded
from symoptax._core.trees import Tree
from symoptax._dynamics import flows
from symoptax._dynamics.kinetic import Kinetic, newtonian

NEWTONIAN = newtonian()


class MomentumState(NamedTuple):
    """The state of every symplectic method.

    Attributes:
        count: The number of steps taken.
        momentum: A tree like the parameters, with the gradient's sign.
        mass: The kinetic energy's own state, or None.
        unfinished: For ESGD and RGD, the ε and β of the step whose closing is left to the next.

    Examples:
        >>> import symoptax
        >>> heavy_ball = symoptax.symplectic_momentum(kick=0.5, decay=0.9)
        >>> _, state = heavy_ball.update(3.0, heavy_ball.init(0.0))
        >>> print(state.count, state.momentum)
        1 1.5
    """

    count: jax.Array  # type: ignore[assignment]  # Optax's name, though tuples have a `count`.
    momentum: Tree
    mass: Any
    unfinished: jax.Array | None


class Probe(NamedTuple):
    """Stands in for a `MomentumState` to record how a step starts, with the mass held fixed.

    Only the transformation knows its schedules and kinetic energy. Travelling in the state, a
    probe reaches it through any Optax wrapper, and costs ordinary steps nothing.
    """

    state: MomentumState
    momentum: Tree
    kinetic_energy: jax.Array
    step_size: jax.Array
    decay: jax.Array


def nothing_unfinished(momentum: Tree) -> jax.Array:
    """The ε and β of a closing that does nothing."""
    return jnp.array([0, 1], trees.real_dtype(momentum))


def integrator(
    splitting: flows.Splitting,
    step_size: optax.Schedule,
    decay: optax.Schedule,
    *,
    closing: flows.Splitting | None = None,
    kinetic: Kinetic = NEWTONIAN,
    restart: bool = False,
    axis_name: AxisName = None,
    momentum_dtype: jax.typing.DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Applies `splitting` at each step, after the `closing` of the last; emits minus the move."""
    stored_dtype = arguments.floating_dtype("momentum_dtype", momentum_dtype)

    def init(params: optax.Params) -> MomentumState:
        momentum = trees.zeros_to_store(params, stored_dtype)
        unfinished = nothing_unfinished(momentum) if closing else None
        return MomentumState(jnp.zeros((), jnp.int32), momentum, kinetic.init(params), unfinished)

    def update(
        grads: optax.Updates, given: MomentumState | Probe, params: optax.Params | None = None
    ) -> tuple[optax.Updates, MomentumState | Probe]:
        state = given.state if isinstance(given, Probe) else given
        check_gradients(grads, state.momentum)
        size, beta = step_size(state.count), decay(state.count)
        mass, unfinished = state.mass, state.unfinished
        whole = functools.partial(trees.pad, whole=state.momentum)

        def velocity(particle: flows.Particle) -> tuple[Tree, Any]:
            momentum, mass = whole(particle.momentum), particle.mass
            if isinstance(given, Probe):
                found = kinetic.velocity(momentum, mass)
            elif kinetic.adapted_velocity:
                kept = momentum if particle.kept is None else whole(particle.kept)
                found, mass = kinetic.adapted_velocity(
                    momentum, mass, whole(grads), kept, state.count
                )
            else:
                mass = kinetic.adapt(mass, whole(grads), momentum, state.count)
                found = kinetic.velocity(momentum, mass)
            return trees.restrict(found, grads), mass

        start = flows.Particle(trees.restrict(state.momentum, grads), grads, mass, velocity)
        if closing and unfinished is not None:
            last_size, last_beta = unfinished
            start = closing(start, last_size, last_beta)
            unfinished = jnp.array([size, beta], unfinished.dtype)
        particle = start
        if restart:
            uphill = norms.inner(grads, velocity(start)[0], axis_name) < 0
            # The barrier keeps XLA from compiling the whole sum into the kernel of every leaf.
            particle = start.damp(jax.lax.optimization_barrier(jnp.where(uphill, 0.0, 1.0)))
        particle = splitting(particle, size, beta)

        momentum = trees.overlay(particle.momentum, state.momentum)
        after = MomentumState(
            optax.safe_increment(state.count), momentum, particle.mass, unfinished
        )
        if not isinstance(given, Probe):
            return particle.displacement, after
        readings = map(jnp.asarray, (kinetic.value(whole(start.momentum), mass), size, beta))
        return particle.displacement, trees.overlay(Probe(after, start.momentum, *readings), given)

    return guarded(optax.GradientTransformation(init, update))


def symplectic_momentum(
    kick: optax.ScalarOrSchedule,
    decay: optax.ScalarOrSchedule,
    *,
    kinetic: Kinetic = NEWTONIAN,
    nesterov: jax.typing.ArrayLike = False,
    restart: bool = False,
    momentum_dtype: jax.typing.DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Does `m ← decay·m + kick·g` and emits the velocity `∇K(m)`.

    Like `optax.trace` it keeps the gradient's sign, so follow it with
    `optax.scale_by_learning_rate`. That step multiplies the symplectic form by exactly `decay`.

    Args:
        kick: The weight of the gradient, a number or a schedule.
        decay: The share of the momentum that is kept, in [0, 1], a number or a schedule.
        kinetic: The kinetic energy K, from `symoptax.kinetic` or your own.
        nesterov: Whether to look ahead, and emit `∇K(decay·m + kick·g)` at the new m. A
            number in [0, 1] looks that share of a step ahead.
        restart: Whether to drop the momentum before any step that it would carry uphill.
        momentum_dtype: The dtype that m is stored in. By default, at least float32.

    Examples:
        Heavy ball with a speed limit:

        >>> import optax, symoptax
        >>> optimizer = optax.chain(
        ...     symoptax.symplectic_momentum(1.0, 0.9, kinetic=symoptax.kinetic.relativistic()),
        ...     optax.scale_by_learning_rate(0.1),
        ... )
        >>> print(f"{optimizer.update(1e6, optimizer.init(0.0))[0]:.3f}")
        -0.100
    """
    if not isinstance(kinetic, Kinetic):
        raise TypeError(
            f"`kinetic` must be a `symoptax.kinetic.Kinetic`, but is {kinetic!r}. "
            "Call the function that makes it, as in `kinetic=relativistic()`."
        )
    splitting: flows.Splitting = flows.euler
    if nesterov is not False:
        share = arguments.number("nesterov", nesterov, 1)
        splitting = functools.partial(flows.look_ahead, share=share)
    return integrator(
        splitting,
        arguments.schedule("kick", kick),
        arguments.schedule("decay", decay, 1),
        kinetic=kinetic,
        restart=restart,
        momentum_dtype=momentum_dtype,
    )

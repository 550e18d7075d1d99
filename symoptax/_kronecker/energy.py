"""The kinetic energy that gives every layer of a model its own learnt mass."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from symoptax._core import arguments, trees
from symoptax._core.sharding import sharded_like, zero_on_mesh
from symoptax._core.trees import Tree
from symoptax._dynamics.kinetic import Kinetic
from symoptax._kronecker.fitting import fit_if_due
from symoptax._kronecker.masses import DiagonalMass, KroneckerMass
from symoptax._kronecker.routing import Route, Routing, routes
from symoptax._kronecker.stacks import Leaves, Stack, stacks, state_key

Masses = dict[str, Any]


def _new_masses(params: Leaves, chosen: dict[str, Route]) -> Masses:
    masses: Masses = {
        state_key(name): DiagonalMass(jnp.zeros_like(params[name], trees.real_dtype(params[name])))
        for name, route in chosen.items()
        if not route.rows
    }
    for stack in stacks(params, chosen):
        kernels = [params[member.kernel] for member in stack.members]
        mass = KroneckerMass.create(stack, np.result_type(*map(trees.wide_dtype, kernels)))
        origin = zero_on_mesh(kernels[0])
        masses[stack.key] = jax.tree.map(lambda x, o=origin: x + o.astype(x.dtype), mass)
    return masses


def _checked_layout(leaves: Leaves, chosen: dict[str, Route], masses: Masses) -> tuple[Stack, ...]:
    """The stacks, which must be those that the masses were made for."""

    def form(mass: DiagonalMass | KroneckerMass) -> tuple | None:
        if isinstance(mass, DiagonalMass):
            return None
        return set(mass.members), len(mass.rest), [f if f is None else f.shape[1] for f in mass[:2]]

    layout = stacks(leaves, chosen)
    wanted: Masses = {state_key(name): None for name, route in chosen.items() if not route.rows}
    for stack in layout:
        sides = [n if dense else None for n, dense in zip(stack.sides, stack.dense, strict=True)]
        wanted[stack.key] = {state_key(m.kernel) for m in stack.members}, stack.layers, sides
    if wanted != {key: form(mass) for key, mass in masses.items()}:
        raise ValueError(
            "This state was made with another `routing`. Pass that one, or call `init` again."
        )
    return layout


@functools.partial(jax.jit, static_argnums=0)
def _adapt(
    layout: tuple[Stack, ...],
    masses: Masses,
    grads: Leaves,
    momentum: Leaves,
    count: jax.Array,
    fit_every: Any,
) -> Masses:
    def adapt(masses: Masses, grads: Leaves, momentum: Leaves, count: Any, gap: Any) -> Masses:
        fitted = fit_if_due(
            [masses[stack.key] for stack in layout],
            [stack.gather(grads) for stack in layout],
            [stack.gather(momentum) for stack in layout],
            count,
            gap,
        )
        return {stack.key: mass for stack, mass in zip(layout, fitted, strict=True)} | {
            state_key(name): masses[state_key(name)].track(trees.widen(grad), count)
            for name, grad in grads.items()
            if isinstance(masses.get(state_key(name)), DiagonalMass)
        }

    return sharded_like(masses, adapt, masses, grads, momentum, count, fit_every)


@functools.partial(jax.jit, static_argnums=0)
def _energy_and_velocity(
    layout: tuple[Stack, ...], masses: Masses, momentum: Leaves, speeds: Leaves
) -> tuple[jax.Array, Leaves]:
    def evaluate(masses: Masses, momentum: Leaves, speeds: Leaves) -> tuple[jax.Array, Leaves]:
        total: Any = 0
        velocities: Leaves = {}
        for stack in layout:
            energies, velocity = jax.vmap(KroneckerMass.energy_and_velocity)(
                masses[stack.key], stack.gather(momentum)
            )
            if any(member.kernel in speeds for member in stack.members):
                each = [jnp.full(m.shape[0], speeds.get(m.kernel, 1)) for m in stack.members]
                speed = jnp.concatenate(each).astype(energies.dtype)
                energies, velocity = speed * energies, speed[:, None, None] * velocity
            total += energies.sum()
            velocities |= stack.scatter(velocity, momentum)
        for name in sorted(momentum.keys() - velocities.keys()):
            both = masses[state_key(name)].energy_and_velocity(momentum[name])
            energy, velocities[name] = trees.scale(speeds[name], both) if name in speeds else both
            total += energy
        return total, velocities

    scalar = jax.tree.leaves(masses)[-1].sum()
    return sharded_like((scalar, momentum), evaluate, masses, trees.widen(momentum), speeds)


def routed_energy(
    routes_of: Callable[[Tree], dict[str, Route]], fit_every: jax.typing.ArrayLike | None
) -> Kinetic:
    """`kronecker`, for any way to choose the routes."""
    gap = None if fit_every is None else arguments.number("fit_every", fit_every)

    def init(params: Tree) -> Masses | jax.Array:
        # `optax.tree.map_params` starts from an empty tree, and needs a leaf in the masses' place.
        if not jax.tree.leaves(params):
            return jnp.zeros(())
        return _new_masses(trees.by_name(params), routes_of(params))

    def adapt(masses: Masses, grads: Tree, momentum: Tree, count: jax.Array) -> Masses:
        if not (leaves := trees.by_name(grads)):
            return masses
        layout = _checked_layout(leaves, routes_of(grads), masses)
        return _adapt(layout, masses, leaves, trees.by_name(momentum), count, gap)

    def evaluate(momentum: Tree, masses: Masses) -> tuple[jax.Array, Tree]:
        if not (leaves := trees.by_name(momentum)):
            return jnp.zeros(()), momentum
        chosen = routes_of(momentum)
        speeds = {name: route.speed for name, route in chosen.items() if route.speed is not None}
        layout = _checked_layout(leaves, chosen, masses)
        energy, velocities = _energy_and_velocity(layout, masses, leaves, speeds)
        return energy, jax.tree.unflatten(jax.tree.structure(momentum), map(velocities.get, leaves))

    return Kinetic(
        lambda *point: evaluate(*point)[0], lambda *point: evaluate(*point)[1], init, adapt
    )


def kronecker(*, routing: Routing = None, fit_every: jax.typing.ArrayLike | None = None) -> Kinetic:
    """A mass for each layer, learnt so that stiff and flat directions move at the same pace.

    A matrix has the inverse mass p ↦ ApB and the energy K ∝ √(p·ApB + rest), so its velocity has
    a root mean square of 1, or its route's `speed`, and falls to zero with the momentum. A bias is
    one more row of its kernel, and other vectors have a diagonal Newtonian mass. The momentum
    should be an average of gradients, as it is when `kick` is `1 - decay`. Wrap it in
    `symoptax.with_step_sizes` to give each leaf a step that suits it.

    Args:
        routing: Overrides of the routes. See `routes`.
        fit_every: The mean number of steps between fits of the factors. By default it starts
            at 1 and grows to 32, sooner for wider layers.

    References:
        Li, Preconditioned Stochastic Gradient Descent, 2018. Gupta, Koren and Singer, Shampoo,
        2018. Lin et al., Understanding and Improving Shampoo and SOAP via Kullback-Leibler
        Minimization, 2025. SOAP and Muon are other relatives.
    """
    return routed_energy(functools.partial(routes, routing=routing), fit_every)

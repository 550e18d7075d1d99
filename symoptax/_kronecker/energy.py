"""The kinetic energy that gives every layer of a model its own learnt mass."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from symoptax._core import arguments, sharding, trees
from symoptax._core.trees import Tree
from symoptax._dynamics.kinetic import Kinetic
from symoptax._kronecker import fitting, stacked_masses
from symoptax._kronecker.groups import Leaves
from symoptax._kronecker.masses import DiagonalMass, KroneckerMass
from symoptax._kronecker.routing import Route, Routing, routes
from symoptax._kronecker.stacks import Stack, stacks, state_key

Masses = dict[str, Any]
Layout = tuple[Stack, ...]


@functools.partial(jax.jit, static_argnums=0, keep_unused=True)  # The parameters bring the mesh.
def _new_stacked_masses(layout: Layout, params: Leaves) -> Masses:
    def create(params: Leaves) -> Masses:
        return {stack.key: stacked_masses.create(stack, params) for stack in layout}

    def create_split(params: Leaves) -> Masses:
        return sharding.split_evenly(create(params), sharding.mesh_of(params))

    mesh, shapes = sharding.mesh_of(params), jax.eval_shape(create, params)
    names = sharding.explicit_axes_of(params)
    specs = jax.tree.map(lambda leaf: sharding.even_spec(leaf.shape, mesh, names), shapes)
    return sharding.with_auto_axes(create_split, specs, params)


def _new_masses(params: Leaves, chosen: dict[str, Route]) -> Masses:
    masses: Masses = {
        state_key(name): DiagonalMass(jnp.zeros_like(params[name], trees.real_dtype(params[name])))
        for name, route in chosen.items()
        if not route.rows
    }
    layout = stacks(params, chosen)
    return masses | (_new_stacked_masses(layout, params) if layout else {})


def _checked_layout(leaves: Leaves, chosen: dict[str, Route], masses: Masses) -> Layout:
    """The stacks, which must be those that the masses were made for."""

    def form(mass: DiagonalMass | KroneckerMass) -> tuple | None:
        if isinstance(mass, DiagonalMass):
            return None
        sizes = [factor if factor is None else factor.shape[1] for factor in mass.factors]
        return set(mass.members), len(mass.rest), sizes

    layout = stacks(leaves, chosen)
    wanted: Masses = {state_key(name): None for name, route in chosen.items() if not route.rows}
    for stack in layout:
        sizes = [side and side**2 for side in stack.factor_sides]
        wanted[stack.key] = set(stack.labels), stack.tiles.number, sizes
    if wanted != {key: form(mass) for key, mass in masses.items()}:
        raise ValueError(
            "This state was made with another `routing`. Pass that one, or call `init` again."
        )
    return layout


class _Observation(NamedTuple):
    """What the masses learn from in one step."""

    grads: Leaves
    momentum: Leaves
    step: jax.Array
    fit_every: Any


class _Motion(NamedTuple):
    """K and ∇K at a momentum, and the masses that they hold for."""

    energy: jax.Array
    velocity: Tree
    masses: Masses


def _tracked(masses: Masses, seen: _Observation) -> Masses:
    """The diagonal masses follow every gradient."""
    return masses | {
        state_key(name): masses[state_key(name)].track(grad, seen.step)
        for name, grad in seen.grads.items()
        if isinstance(masses.get(state_key(name)), DiagonalMass)
    }


def _fitted_if_due(layout: Layout, masses: Masses, seen: _Observation) -> tuple[Masses, jax.Array]:
    """The masses, and a scalar that is ready only when any fit is done."""
    longest_side = max(side or 1 for stack in layout for side in stack.factor_sides)
    gap = fitting.usual_gap(longest_side, seen.step) if seen.fit_every is None else seen.fit_every
    due, old = fitting.is_due(seen.step, gap), {stack.key: masses[stack.key] for stack in layout}

    def fit() -> tuple[Masses, float]:
        samples = jax.tree.map(fitting.innovation, seen.grads, seen.momentum)
        rate = due * fitting.rate(seen.step, gap)
        return {s.key: stacked_masses.fit(s, old[s.key], samples, rate) for s in layout}, 1.0

    fitted, done = jax.lax.cond(trees.in_any_lane(due), fit, lambda: (old, 0.0))
    return masses | fitted, done


@functools.partial(jax.jit, static_argnums=0)
def _move(
    layout: Layout, masses: Masses, momentum: Leaves, speeds: Leaves, seen: _Observation | None
) -> tuple[jax.Array, Leaves, Masses]:
    """The energy, the velocity and the masses, which first learn from anything `seen`."""

    def move(masses: Masses, momentum: Leaves, speeds: Leaves, seen: _Observation | None) -> tuple:
        if seen:
            masses = _tracked(masses, seen)
        if seen and layout:
            masses, done = _fitted_if_due(layout, masses, seen)
            momentum = trees.after(done, momentum)
        total: Any = 0
        velocities: Leaves = {}
        for stack in layout:
            energy, found, mass = stacked_masses.move(
                stack, masses[stack.key], momentum, speeds, adapt=bool(seen)
            )
            total, velocities = total + energy, velocities | found
            masses = masses | {stack.key: sharding.split_evenly(mass, sharding.mesh_of(momentum))}
        for name in sorted(momentum.keys() - velocities.keys()):
            both = masses[state_key(name)].energy_and_velocity(momentum[name])
            energy, velocities[name] = trees.scale(speeds[name], both) if name in speeds else both
            total += energy
        return total, velocities, masses

    specs = sharding.specs_of((0.0, momentum, masses))
    return sharding.with_auto_axes(move, specs, masses, trees.widen(momentum), speeds, seen)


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

    def move(momentum: Tree, masses: Masses, seen: _Observation | None = None) -> _Motion:
        if not (leaves := trees.by_name(momentum)):
            return _Motion(jnp.zeros(()), momentum, masses)
        chosen = routes_of(momentum)
        speeds = {name: route.speed for name, route in chosen.items() if route.speed is not None}
        layout = _checked_layout(leaves, chosen, masses)
        energy, velocities, masses = _move(layout, masses, leaves, speeds, seen)
        structure = jax.tree.structure(momentum)
        return _Motion(energy, jax.tree.unflatten(structure, map(velocities.get, leaves)), masses)

    def adapted_velocity(
        momentum: Tree, masses: Masses, grads: Tree, kept: Tree, count: jax.Array
    ) -> tuple[Tree, Masses]:
        seen = _Observation(trees.by_name(trees.widen(grads)), trees.by_name(kept), count, gap)
        motion = move(momentum, masses, seen)
        return motion.velocity, motion.masses

    def adapt(masses: Masses, grads: Tree, momentum: Tree, count: jax.Array) -> Masses:
        _, masses = adapted_velocity(momentum, masses, grads, momentum, count)
        return masses

    return Kinetic(
        value=lambda momentum, masses: move(momentum, masses).energy,
        velocity=lambda momentum, masses: move(momentum, masses).velocity,
        init=init,
        adapt=adapt,
        adapted_velocity=adapted_velocity,
    )


def kronecker(*, routing: Routing = None, fit_every: jax.typing.ArrayLike | None = None) -> Kinetic:
    """A mass for each layer, learnt so that stiff and flat directions move at the same pace.

    A matrix has the inverse mass p ↦ ApB and the energy K ∝ √(p·ApB + rest), so its velocity has
    a root mean square of up to 1, or its route's `speed`. It slows once the momentum is below a
    quarter of a gradient. A bias is one more row of its kernel, and other vectors have a diagonal
    Newtonian mass. The momentum should be an average of gradients, as it is when `kick` is
    `1 - decay`. Wrap it in `symoptax.with_step_sizes` to give each leaf a step that suits it.

    Args:
        routing: Overrides of the routes. See `routes`.
        fit_every: The mean number of steps between fits of the factors. By default it starts
            at 1 and grows to 32, sooner for wider layers.

    Examples:
        One gradient, of any size, leaves a momentum of a tenth, which is below full speed:

        >>> import jax.numpy as jnp, symoptax
        >>> direction = symoptax.symplectic_momentum(0.1, 0.9, kinetic=symoptax.kinetic.kronecker())
        >>> velocity, _ = direction.update(100 * jnp.eye(3), direction.init(jnp.zeros((3, 3))))
        >>> print(f"{jnp.sqrt(jnp.mean(velocity**2)):.1f}")
        0.4

    References:
        Li, Preconditioned Stochastic Gradient Descent, 2018. Gupta, Koren and Singer, Shampoo,
        2018. Lin et al., Understanding and Improving Shampoo and SOAP via Kullback-Leibler
        Minimization, 2025. SOAP and Muon are other relatives.
    """
    return routed_energy(functools.partial(routes, routing=routing), fit_every)

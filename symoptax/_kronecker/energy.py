"""The kinetic energy that gives every layer of a model its own learnt mass."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from symoptax._core import arguments, trees
from symoptax._core.trees import Tree
from symoptax._dynamics.kinetic import Kinetic
from symoptax._kronecker.fitting import fit_if_due
from symoptax._kronecker.masses import DiagonalMass, KroneckerMass
from symoptax._kronecker.routing import Route, Routing, leaf_name, routes
from symoptax._kronecker.stacks import Leaves, Stack, stacks

Masses = dict[str, Any]


def _key(owner: str | Stack) -> str:
    """A stack goes by the name of its first kernel."""
    name = owner if isinstance(owner, str) else owner.members[0].kernel
    return name.replace("/", ":")  # Checkpointers make file names of keys.


def _by_name(tree: Tree) -> Leaves:
    return {leaf_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _new_masses(params: Leaves, chosen: dict[str, Route]) -> Masses:
    def zero(name: str) -> jax.Array:  # Carries a parameter's mesh to the arrays made from it.
        return jnp.zeros_like(params[name], trees.real_dtype(params[name])).sum()

    masses: Masses = {
        _key(name): DiagonalMass(jnp.zeros_like(params[name], zero(name).dtype), zero(name) + speed)
        for name, (_, rows, speed, *_) in chosen.items()
        if not rows
    }
    for stack in stacks(params, chosen):
        speeds = [jnp.full(m.shape[0], chosen[m.kernel].speed) for m in stack.members]
        like = jax.eval_shape(stack.gather, jax.tree.map(_without_mesh, params))
        mass = KroneckerMass.create(like, stack.dense, jnp.concatenate(speeds))
        origin = zero(stack.members[0].kernel)
        masses[_key(stack)] = jax.tree.map(lambda x, o=origin: x + o.astype(x.dtype), mass)
    return masses


def _without_mesh(leaf: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)


def _sharded_like(like: Tree, function: Callable[..., Tree], *args: Any) -> Tree:
    """Leaves the layout of reshapes and products to the compiler, on an Explicit mesh too."""
    shardings = jax.tree.map(lambda leaf: jax.typeof(leaf).sharding, like)
    axes = jax.tree.leaves(shardings)[0].mesh.explicit_axes
    if not axes:
        return function(*args)
    return jax.sharding.auto_axes(function, axes=axes, out_sharding=shardings)(*args)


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
            [masses[_key(stack)] for stack in layout],
            [stack.gather(grads) for stack in layout],
            [stack.gather(momentum) for stack in layout],
            count,
            gap,
        )
        return dict(zip(map(_key, layout), fitted, strict=True)) | {
            _key(name): masses[_key(name)].track(trees.widen(grad), count)
            for name, grad in grads.items()
            if isinstance(masses.get(_key(name)), DiagonalMass)
        }

    return _sharded_like(masses, adapt, masses, grads, momentum, count, fit_every)


@functools.partial(jax.jit, static_argnums=0)
def _energy_and_velocity(
    layout: tuple[Stack, ...], masses: Masses, momentum: Leaves
) -> tuple[jax.Array, Leaves]:
    def evaluate(masses: Masses, momentum: Leaves) -> tuple[jax.Array, Leaves]:
        total: Any = 0
        velocities: Leaves = {}
        for stack in layout:
            energies, velocity = jax.vmap(KroneckerMass.energy_and_velocity)(
                masses[_key(stack)], stack.gather(momentum)
            )
            total += energies.sum()
            velocities |= stack.scatter(velocity, momentum)
        for name in sorted(momentum.keys() - velocities.keys()):
            energy, velocities[name] = masses[_key(name)].energy_and_velocity(momentum[name])
            total += energy
        return total, velocities

    scalar = next(iter(masses.values())).speed.sum()
    return _sharded_like((scalar, momentum), evaluate, masses, trees.widen(momentum))


def kronecker(*, routing: Routing = None, fit_every: jax.typing.ArrayLike | None = None) -> Kinetic:
    """A mass for each layer, learnt so that stiff and flat directions move at the same pace.

    A matrix has the inverse mass p ↦ ApB and the energy K ∝ √(p·ApB + rest), so its velocity has
    the steady size that its `Route` gives, and falls to zero with the momentum. A bias is one more
    row of its kernel, and other vectors have a diagonal Newtonian mass. The momentum should be an
    average of gradients, as it is when `kick` is `1 - decay`.

    Args:
        routing: Overrides of the routes. See `routes`.
        fit_every: The mean number of steps between fits of the factors. By default it starts
            at 1 and grows to 32, sooner for wider layers.

    References:
        Li, Preconditioned Stochastic Gradient Descent, 2018. Gupta, Koren and Singer, Shampoo,
        2018. Lin et al., Understanding and Improving Shampoo and SOAP via Kullback-Leibler
        Minimization, 2025. SOAP and Muon are other relatives.
    """
    gap = None if fit_every is None else arguments.number("fit_every", fit_every)

    def layout(tree: Tree, masses: Masses) -> tuple[Stack, ...]:
        chosen = routes(tree, routing)
        found = stacks(_by_name(tree), chosen)
        vectors = [name for name, route in chosen.items() if not route.rows]
        if masses.keys() != {*map(_key, found), *map(_key, vectors)}:
            raise ValueError(
                "This state was made with another `routing`. Pass that one, or call `init` again."
            )
        return found

    def init(params: Tree) -> Masses | jax.Array:
        # `optax.tree.map_params` starts from an empty tree, and needs a leaf in the masses' place.
        if not jax.tree.leaves(params):
            return jnp.zeros(())
        return _new_masses(_by_name(params), routes(params, routing))

    def adapt(masses: Masses, grads: Tree, momentum: Tree, count: jax.Array) -> Masses:
        if not jax.tree.leaves(grads):
            return masses
        return _adapt(
            layout(grads, masses), masses, _by_name(grads), _by_name(momentum), count, gap
        )

    def evaluate(momentum: Tree, masses: Masses) -> tuple[jax.Array, Tree]:
        if not jax.tree.leaves(momentum):
            return jnp.zeros(()), momentum
        energy, velocities = _energy_and_velocity(
            layout(momentum, masses), masses, _by_name(momentum)
        )
        return energy, jax.tree.map_with_path(lambda path, _: velocities[leaf_name(path)], momentum)

    return Kinetic(
        lambda *point: evaluate(*point)[0], lambda *point: evaluate(*point)[1], init, adapt
    )

"""The kinetic energy that gives every layer of a model its own learnt mass."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from symoptax import _arguments, _trees
from symoptax._kinetic import Kinetic
from symoptax._masses import DiagonalMass, KroneckerMass
from symoptax._routing import Route, Routing, leaf_name, routes
from symoptax._schedules import step_number
from symoptax._stacks import Leaves, Stack, stacks
from symoptax._trees import Tree

Masses = dict[str, Any]

_LONGEST_GAP = 32
_SMALL_STACK = 2**22
_GOLDEN_FRACTION = 2654435769  # 2³²/φ


def _key(owner: str | Stack) -> str:
    """A stack goes by the name of its first kernel."""
    name = owner if isinstance(owner, str) else owner.members[0].kernel
    return name.replace("/", ":")  # Checkpointers make file names of keys.


def _by_name(tree: Tree) -> Leaves:
    return {leaf_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _new_masses(params: Leaves, chosen: dict[str, Route]) -> Masses:
    def zero(name: str) -> jax.Array:  # Carries a parameter's mesh to the arrays made from it.
        return jnp.zeros_like(params[name], _trees.real_dtype(params[name])).sum()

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


def _usual_gap(masses: Masses, count: jax.Array) -> jax.Array:
    """A fit costs in proportion to a matrix's side, and matters less as the mass settles."""
    factors = jax.tree.leaves([mass[:2] for mass in _trees.find(KroneckerMass, masses)])
    sides = [factor.shape[-1] for factor in factors]
    return jnp.minimum(jnp.sqrt(step_number(count) * max(sides, default=1)) / 45, _LONGEST_GAP)


def _fit_rate(count: jax.Array, gap: jax.Array) -> jax.Array:
    """The first fits go further, and so do rare ones. The others would only add noise."""
    return jnp.clip(0.07 * jnp.sqrt(jnp.maximum(gap, 1)), step_number(count) ** -0.5, 0.2)


def _is_due(count: jax.Array, gap: jax.Array) -> jax.Array:
    """The golden rotation spaces fits evenly, but never in step with a period of the gradients."""
    phase = (count.astype(jnp.uint32) * jnp.uint32(_GOLDEN_FRACTION)).astype(jnp.float32) / 2.0**32
    return phase * gap <= 1


def _fit(
    masses: KroneckerMass, grads: jax.Array, momentum: jax.Array, rate: jax.Array
) -> KroneckerMass:
    """Fits small layers at once, to save time, and large ones in turn and in place."""
    if grads.size <= _SMALL_STACK and len(grads) > 1:
        return jax.vmap(KroneckerMass.fit, (0, 0, 0, None))(masses, grads, momentum, rate)

    def fit_layer(index: jax.Array, masses: KroneckerMass) -> KroneckerMass:
        layer = jax.tree.map(lambda leaf: leaf[index], (masses, grads, momentum))
        fitted = KroneckerMass.fit(*layer, rate)
        return jax.tree.map(lambda old, new: old.at[index].set(new), masses, fitted)

    return jax.lax.fori_loop(0, len(grads), fit_layer, masses)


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
        matrices = {_key(stack): masses[_key(stack)] for stack in layout}
        stacked = {_key(stack): (stack.gather(grads), stack.gather(momentum)) for stack in layout}
        due = _is_due(count, gap)
        rate = jnp.where(due, _fit_rate(count, gap), 0)
        fitted = jax.lax.cond(
            _trees.in_any_lane(due),
            lambda: {key: _fit(mass, *stacked[key], rate) for key, mass in matrices.items()},
            lambda: matrices,
        )
        return fitted | {
            _key(name): masses[_key(name)].track(_trees.widen(grad), count)
            for name, grad in grads.items()
            if isinstance(masses.get(_key(name)), DiagonalMass)
        }

    gap = _usual_gap(masses, count) if fit_every is None else fit_every
    return _sharded_like(masses, adapt, masses, grads, momentum, count, gap)


@functools.partial(jax.jit, static_argnums=0)
def _energy_and_velocity(
    layout: tuple[Stack, ...], masses: Masses, momentum: Leaves
) -> tuple[jax.Array, Leaves]:
    def evaluate(masses: Masses, momentum: Leaves) -> tuple[jax.Array, Leaves]:
        total, velocities = 0.0, {}
        for stack in layout:
            energies, velocity = jax.vmap(KroneckerMass.energy_and_velocity)(
                masses[_key(stack)], stack.gather(momentum)
            )
            total += energies.sum()
            velocities |= stack.scatter(velocity, momentum)
        for name in sorted(momentum.keys() - velocities.keys()):
            energy, velocities[name] = masses[_key(name)].energy_and_velocity(momentum[name])
            total += energy
        return jnp.asarray(total), velocities

    scalar = next(iter(masses.values())).speed.sum()
    return _sharded_like((scalar, momentum), evaluate, masses, _trees.widen(momentum))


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
    gap = None if fit_every is None else _arguments.number("fit_every", fit_every)

    def layout(tree: Tree) -> tuple[Stack, ...]:
        return stacks(_by_name(tree), routes(tree, routing))

    def init(params: Tree) -> Masses | jax.Array:
        # `optax.tree.map_params` starts from an empty tree, and needs a leaf in the masses' place.
        if not jax.tree.leaves(params):
            return jnp.zeros(())
        return _new_masses(_by_name(params), routes(params, routing))

    def adapt(masses: Masses, grads: Tree, momentum: Tree, count: jax.Array) -> Masses:
        if not jax.tree.leaves(grads):
            return masses
        return _adapt(layout(grads), masses, _by_name(grads), _by_name(momentum), count, gap)

    def evaluate(momentum: Tree, masses: Masses) -> tuple[jax.Array, Tree]:
        if not jax.tree.leaves(momentum):
            return jnp.zeros(()), momentum
        energy, velocities = _energy_and_velocity(layout(momentum), masses, _by_name(momentum))
        return energy, jax.tree.map_with_path(lambda path, _: velocities[leaf_name(path)], momentum)

    return Kinetic(
        lambda *point: evaluate(*point)[0], lambda *point: evaluate(*point)[1], init, adapt
    )

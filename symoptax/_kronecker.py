"""The kinetic energy that gives every leaf of a tree its own learnt mass."""

import collections
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from symoptax import _arguments, _trees
from symoptax._kinetic import Kinetic
from symoptax._masses import DiagonalMass, KroneckerMass
from symoptax._routing import Route, Routing, leaf_name, routes
from symoptax._schedules import step_number
from symoptax._trees import Tree

Masses = dict[str, DiagonalMass | KroneckerMass]

_LONGEST_GAP = 32
_GOLDEN_FRACTION = 2654435769  # 2³²/φ


def _key(path: tuple[Any, ...]) -> str:
    return leaf_name(path).replace("/", ":")  # Checkpointers make file names of keys.


def _new_mass(param: jax.Array, route: Route) -> DiagonalMass | KroneckerMass:
    dtype = _trees.real_dtype(param)
    zeros = jnp.zeros_like(param, dtype)
    zero = zeros.sum()  # Carries the parameter's mesh to the arrays that are made from it.
    if not route.rows:
        return DiagonalMass(zeros, zero + route.speed)
    stack, rest = param.shape[: route.stack], param.shape[route.stack :]

    def factor(length: int, dense: bool) -> jax.Array:
        one = jnp.eye(length, dtype=_trees.wide_dtype(param)) if dense else jnp.zeros(length, dtype)
        return jnp.broadcast_to(one, stack + one.shape) + zero.astype(one.dtype)

    lengths = math.prod(rest[: route.rows]), math.prod(rest[route.rows :])
    left, right = map(factor, lengths, route.dense)
    scalars = (zero + jnp.full(stack, value, dtype) for value in (0, 0, route.speed))
    return KroneckerMass(left, right, *scalars)


def _as_matrices(mass: KroneckerMass, leaf: jax.Array) -> jax.Array:
    return leaf.reshape(*mass.speed.shape, mass.left.shape[-1], mass.right.shape[-1])


def _per_layer(method: Callable[..., Any], mass: Any, leaf: jax.Array) -> Any:
    """Calls a method of the mass on each matrix that a leaf holds."""
    if isinstance(mass, DiagonalMass):
        return method(mass, leaf)
    for _ in mass.speed.shape:
        method = jax.vmap(method)
    return method(mass, _as_matrices(mass, leaf))


def _sharded_like(like: Tree, function: Callable[..., Tree], *args: Any) -> Tree:
    """Leaves the layout of reshapes and products to the compiler, on an Explicit mesh too."""
    shardings = jax.tree.map(lambda leaf: jax.typeof(leaf).sharding, like)
    axes = jax.tree.leaves(shardings)[0].mesh.explicit_axes
    if not axes:
        return function(*args)
    return jax.sharding.auto_axes(function, axes=axes, out_sharding=shardings)(*args)


@jax.jit
def _track(mass: Any, grad: jax.Array, count: jax.Array) -> Any:
    def track(mass: Any, grad: jax.Array, count: jax.Array) -> Any:
        return _per_layer(lambda mass, grad: mass.track(grad, count), mass, _trees.widen(grad))

    return _sharded_like(mass, track, mass, grad, count)


def _fit(masses: dict[str, KroneckerMass], grads: dict[str, jax.Array]) -> dict[str, KroneckerMass]:
    """Fits layers of one shape in one loop, so that a deep model compiles like a shallow one."""
    groups: dict[tuple, dict[str, Any]] = collections.defaultdict(dict)
    for key, mass in masses.items():
        layer = mass, _as_matrices(mass, _trees.widen(grads[key]))
        groups[tuple((x.shape, x.dtype) for x in jax.tree.leaves(layer))][key] = layer
    fitted: dict[str, KroneckerMass] = {}
    for group in groups.values():
        stacked = jax.tree.map(lambda *x: jnp.stack(x), *group.values())
        results = jax.lax.map(lambda layer: _per_layer(KroneckerMass.fit, *layer), stacked)
        fitted |= {
            key: jax.tree.map(operator.itemgetter(i), results) for i, key in enumerate(group)
        }
    return fitted


@jax.jit
def _energy_and_velocity(mass: Any, momentum: jax.Array) -> tuple[jax.Array, jax.Array]:
    def evaluate(mass: Any, momentum: jax.Array) -> tuple[jax.Array, jax.Array]:
        energy, velocity = _per_layer(type(mass).energy_and_velocity, mass, momentum)
        return energy.sum(), velocity.reshape(momentum.shape)

    return _sharded_like((mass.speed.sum(), momentum), evaluate, mass, _trees.widen(momentum))


@jax.jit
def _adapt(masses: Masses, grads: Tree, count: jax.Array, fit_every: Any) -> Masses:
    named = {_key(path): grad for path, grad in jax.tree.leaves_with_path(grads)}
    tracked = {key: _track(masses[key], grad, count) for key, grad in named.items()}
    matrices = {key: mass for key, mass in tracked.items() if isinstance(mass, KroneckerMass)}
    if fit_every is None:
        # A fit costs in proportion to a matrix's side, and matters less as the mass settles.
        sides = [f.shape[-1] for m in matrices.values() for f in m[:2] if f.ndim > m.speed.ndim + 1]
        gap = jnp.sqrt(step_number(count) * max(sides, default=1)) / 45
        fit_every = jnp.minimum(gap, _LONGEST_GAP)
    # The golden rotation spaces fits evenly, but never in step with a period of the gradients.
    phase = (count.astype(jnp.uint32) * jnp.uint32(_GOLDEN_FRACTION)).astype(jnp.float32) / 2.0**32
    fitted = jax.lax.cond(
        phase * fit_every <= 1,
        lambda: _sharded_like(matrices, _fit, matrices, named) if matrices else {},
        lambda: matrices,
    )
    return masses | tracked | fitted


def _part(index: int, momentum: Tree, masses: Masses) -> Tree:
    return jax.tree.map_with_path(
        lambda path, leaf: _energy_and_velocity(masses[_key(path)], leaf)[index], momentum
    )


_velocity = jax.jit(functools.partial(_part, 1))


def kronecker(*, routing: Routing = None, fit_every: jax.typing.ArrayLike | None = None) -> Kinetic:
    """A mass for each layer, learnt so that stiff and flat directions move at the same pace.

    A matrix has the inverse mass p ↦ ApB and the energy K ∝ √(p·ApB + rest), so its velocity has
    the steady size that its `Route` gives, and falls to zero with the momentum. Biases and scales
    have a diagonal Newtonian mass. The momentum should be an average of gradients, as it is when
    `kick` is `1 - decay`.

    Args:
        routing: Overrides of the routes. See `routes`.
        fit_every: The mean number of steps between fits of the dense factors. By default it starts
            at 1 and grows to 32, sooner for wider layers.

    References:
        Li, Preconditioned Stochastic Gradient Descent, 2018. Gupta, Koren and Singer, Shampoo,
        2018. Lin et al., Understanding and Improving Shampoo and SOAP via Kullback-Leibler
        Minimization, 2025. SOAP and Muon are other relatives.
    """
    gap = None if fit_every is None else _arguments.number("fit_every", fit_every)

    def init(params: Tree) -> Masses | jax.Array:
        chosen = routes(params, routing)
        masses = {
            _key(path): _new_mass(param, chosen[leaf_name(path)])
            for path, param in jax.tree.leaves_with_path(params)
        }
        # `optax.tree.map_params` starts from an empty tree, and needs a leaf in the masses' place.
        return masses or jnp.zeros(())

    def adapt(masses: Masses, grads: Tree, count: jax.Array) -> Masses:
        return _adapt(masses, grads, count, gap) if jax.tree.leaves(grads) else masses

    return Kinetic(
        lambda p, masses: sum(jax.tree.leaves(_part(0, p, masses)), jnp.zeros(())),
        _velocity,
        init,
        adapt,
    )

"""The geometry of an optimizer: its map on phase space, and how far that is from symplectic.

A point of phase space is a pair of trees, the parameters θ and the momentum p, which has the
papers' sign: it points downhill. A map with Jacobian J is conformal symplectic with factor c if
JᵀΩJ = cΩ, where Ω = [[0, I], [-I, 0]]. A learnt mass is held fixed throughout.

Examples:
    >>> import jax.numpy as jnp, symoptax
    >>> from symoptax import geometry
    >>> step = geometry.phase_map(symoptax.psgd(), lambda x: jnp.log(jnp.cosh(x)).sum())
    >>> jacobian = geometry.jacobian(step, jnp.array([1.0, -2.0]), jnp.zeros(2))
    >>> print(f"{geometry.conformal_factor(jacobian):.4f} {geometry.defect(jacobian):.4f}")
    0.5000 0.0000
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from symoptax._core import norms, trees
from symoptax._core.trees import Tree
from symoptax._dynamics.momentum import MomentumState, Probe, nothing_unfinished

__all__ = [
    "Diagnostics",
    "conformal_factor",
    "defect",
    "diagnostics",
    "estimate_defect",
    "jacobian",
    "phase_map",
]

PhaseMap = Callable[[Tree, Tree], tuple[Tree, Tree]]


class Diagnostics(NamedTuple):
    """Scalars that describe the step about to be taken.

    Attributes:
        kinetic_energy: K(p) at the current parameters. For ESGD and RGD, p is the true momentum
            and not the mid-step one that they store.
        total_energy: The loss plus the kinetic energy.
        step_size: The current η or ε.
        decay: The current β.

    Examples:
        >>> import symoptax
        >>> optimizer = symoptax.psgd()
        >>> found = symoptax.geometry.diagnostics(optimizer, optimizer.init(1.0), 1.0, 2.0, 1.0)
        >>> print(found.step_size, found.decay)
        1.0 0.5
    """

    kinetic_energy: jax.Array
    total_energy: jax.Array
    step_size: jax.Array
    decay: jax.Array


def _probed_step(
    optimizer: optax.GradientTransformation,
    grads: optax.Updates,
    state: optax.OptState,
    params: optax.Params,
    **extra_args: Any,
) -> tuple[optax.Updates, optax.OptState, Probe]:
    def attach(own: MomentumState) -> Probe:
        zero = jnp.zeros((), trees.real_dtype(own.momentum))
        return Probe(own, own.momentum, zero, zero, zero)

    if (found := len(trees.find(MomentumState, state))) != 1:
        raise ValueError(
            f"The state must hold the momentum of one symoptax optimizer, but holds {found}. "
            "For a partition, pass one part's optimizer with its state."
        )
    updates, state = optax.with_extra_args_support(optimizer).update(
        grads, trees.replace(MomentumState, attach, state), params, **extra_args
    )
    (probe,) = trees.find(Probe, state)
    return updates, trees.replace(Probe, lambda probe: probe.state, state), probe


def diagnostics(
    optimizer: optax.GradientTransformation,
    state: optax.OptState,
    params: optax.Params,
    grads: optax.Updates,
    loss: jax.typing.ArrayLike,
    **extra_args: Any,
) -> Diagnostics:
    """Energies and coefficients to log while training. Call it before `update`, under `jit`.

    Args:
        optimizer: A symoptax optimizer, alone or inside Optax wrappers. A step that a wrapper
            skips reads as zero.
        state: Its state.
        params: The current parameters.
        grads: The gradient there.
        loss: The loss there.
        **extra_args: Whatever else `optimizer.update` needs, such as `value_fn`.

    Examples:
        >>> import symoptax
        >>> optimizer = symoptax.psgd()
        >>> _, state = optimizer.update(2.0, optimizer.init(1.0))
        >>> print(symoptax.geometry.diagnostics(optimizer, state, -1.0, -2.0, 1.0).total_energy)
        3.0
    """
    *_, probe = _probed_step(optimizer, grads, state, params, **extra_args)
    energy = probe.kinetic_energy
    total = energy + jnp.asarray(loss, energy.dtype)
    return Diagnostics(energy, total, probe.step_size, probe.decay)


def phase_map(
    optimizer: optax.GradientTransformation,
    loss_fn: Callable[[optax.Params], jax.Array],
    state: optax.OptState | None = None,
) -> PhaseMap:
    """One step of the optimizer, as a function from `(params, momentum)` to the next pair.

    Args:
        optimizer: A symoptax optimizer, alone or in a chain.
        loss_fn: The potential, a function of the parameters.
        state: Supplies the step count and the mass. By default, the initial state.

    Examples:
        >>> import symoptax
        >>> step = symoptax.geometry.phase_map(symoptax.psgd(), lambda x: x**2)
        >>> print(*step(1.0, 0.0))
        -1.0 -2.0
    """

    def advance(params: Tree, state: optax.OptState) -> tuple[Tree, optax.OptState, Probe]:
        _, grads = trees.value_and_descent_gradient(loss_fn, params)
        return _probed_step(optimizer, grads, state, params, value_fn=loss_fn)

    def flipped(momentum: Tree) -> Tree:
        return jax.tree.map(jnp.negative, trees.trainable(momentum))

    def step(params: Tree, momentum: Tree) -> tuple[Tree, Tree]:
        def launch(own: MomentumState) -> MomentumState:
            return own._replace(
                momentum=trees.overlay(flipped(momentum), own.momentum),
                unfinished=None if own.unfinished is None else nothing_unfinished(own.momentum),
            )

        start = optimizer.init(params) if state is None else state
        updates, after, _ = advance(params, trees.replace(MomentumState, launch, start))
        moving = trees.trainable(params)
        moved = optax.apply_updates(moving, trees.restrict(updates, moving))
        params = trees.overlay(moved, params)
        # ESGD's momentum is whole only after a closing kick with the next gradient.
        return params, flipped(advance(params, after)[2].momentum)

    return step


def _in_coordinates(
    step: PhaseMap, params: Tree, momentum: Tree
) -> tuple[Callable[[jax.Array], jax.Array], jax.Array]:
    """The map on real vectors (θ, p), and the vector of the given point."""
    moving = trees.trainable(params)

    def coordinates(pair: tuple[Tree, Tree]) -> tuple[jax.Array, Callable[[jax.Array], Tree]]:
        return trees.real_coordinates([trees.restrict(tree, moving) for tree in pair])

    def on_vector(vector: jax.Array) -> jax.Array:
        position, momentum = unravel(vector)
        return coordinates(step(trees.overlay(position, params), momentum))[0]

    point, unravel = coordinates((params, momentum))
    return on_vector, point


def _omega(x: jax.Array) -> jax.Array:
    """The product Ωx, for a vector or a matrix."""
    position, momentum = jnp.split(x, 2)
    return jnp.concatenate([momentum, -position])


def jacobian(step: PhaseMap, params: Tree, momentum: Tree) -> jax.Array:
    """The 2n×2n Jacobian of a map at a point, by `jax.jacfwd`.

    Coordinates are the flattened parameters and then the flattened momentum. A complex leaf
    gives its real and then its imaginary part, and leaves that cannot train are left out.

    Examples:
        >>> from symoptax import geometry
        >>> print(geometry.jacobian(lambda x, p: (x + p, p / 2), 0.0, 0.0).tolist())
        [[1.0, 1.0], [0.0, 0.5]]
    """
    on_vector, point = _in_coordinates(step, params, momentum)
    return jax.jacfwd(on_vector)(point)


def _pulled_back(jacobian: jax.typing.ArrayLike) -> tuple[jax.Array, jax.Array]:
    matrix = jnp.asarray(jacobian)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or len(matrix) % 2:
        raise ValueError(f"Expected a 2n×2n matrix from `jacobian`, but got shape {matrix.shape}.")
    form = trees.matmul(matrix.T, _omega(matrix))
    return form, _omega(jnp.eye(len(matrix), dtype=matrix.dtype))


def conformal_factor(jacobian: jax.typing.ArrayLike) -> jax.Array:
    """The c that brings cΩ closest to JᵀΩJ, in least squares.

    Examples:
        >>> from symoptax import geometry
        >>> print(geometry.conformal_factor([[1.0, 1.0], [0.0, 0.5]]))
        0.5
    """
    form, omega = _pulled_back(jacobian)
    return jnp.sum(form * omega) / len(omega)


def defect(jacobian: jax.typing.ArrayLike, factor: jax.typing.ArrayLike | None = None) -> jax.Array:
    """The spectral norm of JᵀΩJ - cΩ, with c the given `factor` or else `conformal_factor`.

    Examples:
        >>> from symoptax import geometry
        >>> print(f"{geometry.defect([[1.0, 1.0], [0.0, 0.5]], factor=0.9):.2f}")
        0.40
    """
    form, omega = _pulled_back(jacobian)
    factor = conformal_factor(jacobian) if factor is None else factor
    return jnp.linalg.norm(form - jnp.asarray(factor, form.dtype) * omega, 2)


def estimate_defect(
    step: PhaseMap,
    params: Tree,
    momentum: Tree,
    key: jax.Array,
    *,
    factor: jax.typing.ArrayLike | None = None,
    iterations: int = 30,
) -> jax.Array:
    """`defect` without the Jacobian, in memory linear in the number of parameters.

    Power iteration approaches the defect from below, at about two Hessian-vector products a step.

    Args:
        step: A map from `phase_map`, or any function of the same form.
        params: The position.
        momentum: The momentum.
        key: Draws the starting vector.
        factor: The conformal factor c. By default it is estimated along the starting vector,
            which is exact for a conformal map and otherwise errs by about defect/√n.
        iterations: The number of power steps.

    Examples:
        >>> import jax
        >>> from symoptax import geometry
        >>> step = lambda x, p: (x + p, p / 2)
        >>> print(f"{geometry.estimate_defect(step, 0.0, 0.0, jax.random.key(0), factor=0.9):.2f}")
        0.40
    """
    on_vector, point = _in_coordinates(step, params, momentum)
    _, push = jax.linearize(on_vector, point)
    _, pull = jax.vjp(on_vector, point)

    def form(vector: jax.Array) -> jax.Array:
        return pull(_omega(push(vector)))[0]

    start = jax.random.normal(key, point.shape, point.dtype)
    start /= jnp.linalg.norm(start)
    fitted = norms.inner(_omega(start), form(start)) / norms.inner(start, start)
    scale = fitted if factor is None else jnp.asarray(factor, point.dtype)

    def power_step(_: int, vector: jax.Array) -> jax.Array:
        unit = vector / jnp.maximum(jnp.linalg.norm(vector), jnp.finfo(point.dtype).tiny)
        return form(unit) - scale * _omega(unit)

    return jnp.linalg.norm(jax.lax.fori_loop(0, iterations, power_step, start))

"""SPRING: damp, an implicit kick that fits the batch's residuals, and drift."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from symoptax._core import arguments, norms, trees
from symoptax._core.arguments import Scalar
from symoptax._core.guard import guarded
from symoptax._core.trees import Tree
from symoptax._dynamics import schedules
from symoptax._dynamics.flows import Particle
from symoptax._dynamics.gauss_newton import Damping, Linearisation
from symoptax._dynamics.rates import scale_by_rate

_FIRST_RATE, _FIRST_FRICTION = 0.45, 0.1
# From about this step, the friction fades as 1/√t, and the rate and the damping as t^(-1/4).
_SETTLING_STEPS = 100
_COOLING_SHARE = 0.3
# The running loss follows a fall closely, so that the damping does not hold fast progress back.
_RISING_RATE, _FALLING_RATE, _ROUGHNESS_RATE = 0.1, 0.4, 0.05
# Between these two values of the roughness, the damping rises to one that leaves noise unfitted.
_SMOOTH, _NOISY, _DAMPING_OF_NOISE = 0.6, 0.9, 300.0
_FEW_PARAMETERS = 50  # Such a model has no room to fit noise, and should reach least squares.

_RIGHT_CALL = (
    "`spring` takes a Jacobian and its residuals, not a gradient:\n"
    "    residuals, jacobian = symoptax.residual_jacobian(residual_fn, params, batch)\n"
    "    updates, state = optimizer.update(jacobian, state, params, residuals=residuals)"
)


class SpringState(NamedTuple):
    """The state of `spring`, but for its rate.

    Attributes:
        count: The number of steps taken.
        momentum: The Gauss-Newton step so far, with the gradient's sign.
        loss: The running mean of ‖r‖².
        roughness: The running mean of how much the residuals look like noise.
    """

    count: jax.Array  # type: ignore[assignment]  # Optax's name, though tuples have a `count`.
    momentum: Tree
    loss: jax.Array
    roughness: jax.Array


def _fading(count: jax.typing.ArrayLike) -> jax.Array:
    return (1 + jnp.asarray(count, float) / _SETTLING_STEPS) ** -0.5


def _schedule(learning_rate: Any, total_steps: Any) -> optax.Schedule:
    def default(count: jax.typing.ArrayLike) -> jax.Array:
        return _FIRST_RATE * jnp.sqrt(_fading(count))

    rate = default if learning_rate is None else arguments.schedule("learning_rate", learning_rate)
    if total_steps is None:
        return rate
    steps = schedules.horizon(total_steps, learning_rate)
    return schedules.cool_down(rate, steps, _COOLING_SHARE * steps)


def _check_jacobian(jacobian: Tree, params: Tree, residuals: Any) -> None:
    if residuals is None or params is None:
        raise TypeError(_RIGHT_CALL)
    if np.ndim(residuals) != 1 or not len(residuals) or jnp.iscomplexobj(residuals):
        raise ValueError(
            f"`residuals` must be a real vector with at least one row, but has shape "
            f"{np.shape(residuals)}. {_RIGHT_CALL}"
        )

    def check(path: Any, rows: Any, param: Any) -> None:
        wanted = (len(residuals), *np.shape(param))
        if trees.can_train(rows) and np.shape(rows) != wanted:
            name = jax.tree_util.keystr(path) or "the only leaf"
            raise ValueError(
                f"The Jacobian of {name} has shape {np.shape(rows)}, not {wanted}. {_RIGHT_CALL}"
            )

    jax.tree.map_with_path(check, jacobian, params, is_leaf=trees.is_none)


def _running_loss(mean: jax.Array, loss: jax.Array) -> jax.Array:
    rate = jnp.where(loss < mean, _FALLING_RATE, _RISING_RATE)
    return jnp.where(mean > 0, mean + rate * (loss - mean), loss)


def _damping(state: SpringState, first_strength: jax.Array) -> Damping:
    """Noise is damped hard, and its rows keep the weights that the user gave them."""
    noise = jnp.clip((state.roughness - _SMOOTH) / (_NOISY - _SMOOTH), 0, 1)
    noise *= optax.tree.size(state.momentum) > _FEW_PARAMETERS
    factor = jnp.sqrt(_fading(state.count)) ** (1 - noise) * _DAMPING_OF_NOISE**noise
    return Damping(factor * first_strength, evenness=1 - noise)


def _gauss_newton_momentum(
    decay: optax.Schedule, damping: Scalar, stored_dtype: np.dtype | None
) -> optax.GradientTransformationExtraArgs:
    def init(params: optax.Params) -> SpringState:
        loss, roughness = (jnp.zeros((), trees.real_dtype(params)) for _ in range(2))
        momentum = trees.zeros_to_store(params, stored_dtype)
        return SpringState(jnp.zeros((), jnp.int32), momentum, loss, roughness)

    def update(
        jacobian: Tree, state: SpringState, params: Tree, *, residuals: jax.Array, **_: Any
    ) -> tuple[optax.Updates, SpringState]:
        if not jax.tree.leaves(jacobian):
            return jacobian, state
        residuals = jnp.asarray(residuals, state.loss.dtype)
        loss = _running_loss(state.loss, norms.inner(residuals, residuals))
        at = Linearisation(residuals, jacobian, params)
        particle = Particle(trees.restrict(state.momentum, jacobian)).damp(decay(state.count))
        particle, roughness = particle.kick_implicitly(at, _damping(state, damping * loss))
        after = SpringState(
            optax.safe_increment(state.count),
            particle.momentum,
            jnp.where(jnp.isfinite(loss), loss, state.loss),
            state.roughness + _ROUGHNESS_RATE * (roughness - state.roughness),
        )
        return particle.drift().displacement, trees.overlay(after, state)

    return optax.GradientTransformationExtraArgs(init, update)


def spring(
    learning_rate: optax.ScalarOrSchedule | None = None,
    *,
    total_steps: jax.typing.ArrayLike | None = None,
    momentum: optax.ScalarOrSchedule | None = None,
    damping: jax.typing.ArrayLike = 0.5,
    momentum_dtype: jax.typing.DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Sampled Gauss-Newton steps with momentum, for a loss that is a sum of squared residuals.

    It takes the residuals r and the Jacobian J from `symoptax.residual_jacobian`, in place of a
    gradient. About 128 rows make a good batch. With Λ the damping:

        m ← momentum·m
        m ← m + (JᵀJ + Λ)⁻¹Jᵀ(r - Jm)
        θ ← θ - rate·m

    The kick is the least change of momentum that fits the batch's linearised residuals. It is not
    symplectic. With fewer rows than parameters, each row is weighted by the inverse of its length.
    A step costs rows²·parameters operations, and its memory is in proportion to the Jacobian's.

    Args:
        learning_rate: The share of m that a step takes. By default it fades from 0.45.
        total_steps: The step at which the rate reaches zero. It falls over the last 30% of them.
        momentum: The share of m that is kept. By default it rises from 0.9 towards 1.
        damping: Λ at the first step, as a multiple of the loss. It fades slowly, but is 300
            times this while the residuals look like noise. It is less for a parameter above 3.
        momentum_dtype: The dtype that m is stored in. By default, at least float32.

    Examples:
        >>> import jax, jax.numpy as jnp, optax, symoptax
        >>> residual = lambda p, t: p["height"] * jnp.exp(-p["rate"] * t) - 3 * jnp.exp(-2 * t)
        >>> optimizer, times = symoptax.spring(total_steps=100), jnp.linspace(0, 1, 32)
        >>> @jax.jit
        ... def step(params, state):
        ...     residuals, jacobian = symoptax.residual_jacobian(residual, params, times)
        ...     updates, state = optimizer.update(jacobian, state, params, residuals=residuals)
        ...     return optax.apply_updates(params, updates), state
        >>> params = {"height": jnp.ones(()), "rate": jnp.ones(())}
        >>> state = optimizer.init(params)
        >>> for _ in range(100):
        ...     params, state = step(params, state)
        >>> print(f"{params['height']:.4f} {params['rate']:.4f}")
        3.0000 2.0000

    References:
        Goldshlager, Abrahamsen and Lin, A Kaczmarz-Inspired Approach to Accelerate the
        Optimization of Neural Network Wavefunctions, 2024. Guzmán-Cordero et al., Improving Energy
        Natural Gradient Descent through Woodbury, Momentum, and Randomization, 2025.
    """
    decay = schedules.friction(_FIRST_FRICTION, _fading)
    direction = _gauss_newton_momentum(
        decay if momentum is None else arguments.schedule("momentum", momentum, 1),
        arguments.number("damping", damping),
        arguments.floating_dtype("momentum_dtype", momentum_dtype),
    )
    chain = optax.chain(direction, scale_by_rate(_schedule(learning_rate, total_steps)))
    tidying = guarded(chain, check=lambda jacobian, params: None)

    def update(
        jacobian: Tree, state: Any, params: Tree = None, *, residuals: Any = None, **_: Any
    ) -> tuple[optax.Updates, optax.OptState]:
        _check_jacobian(jacobian, params, residuals)
        return tidying.update(jacobian, state, params, residuals=residuals)

    return optax.GradientTransformationExtraArgs(tidying.init, update)

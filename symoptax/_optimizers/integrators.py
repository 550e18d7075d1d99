"""Optimizers that integrate the damped equations of motion with a step size ε.

None takes a weight decay: their gradient step goes as ε², so a decoupled decay would drift apart
from it under a schedule. Put it in the potential: `chain(add_decayed_weights(λ), esgd())`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from symoptax._core import arguments
from symoptax._core.arguments import AxisName, Scalar
from symoptax._core.guard import guarded
from symoptax._dynamics import flows, schedules
from symoptax._dynamics.kinetic import relativistic, relativistic_velocity
from symoptax._dynamics.momentum import integrator
from symoptax._gradients.clipping import clipped


def _downhill(piece: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    return guarded(optax.chain(piece, optax.scale(-1.0)))


def esgd(
    learning_rate: optax.ScalarOrSchedule = 0.1,
    *,
    gamma: jax.typing.ArrayLike = 1.0,
    momentum_dtype: jax.typing.DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Exact symplectic gradient descent: a leapfrog step between two dampings.

    With β = exp(-γε):

        p ← βp - εg(θ)/2,  θ ← θ + εp,  p ← β(p - εg(θ)/2)

    The closing kick waits for the next step's gradient, so one gradient a step gives exactly these
    iterates. It solves θ'' + 2γθ' + g = 0 to second order, and scales the symplectic form by β².

    Args:
        learning_rate: The step size ε, below 2/√(largest curvature).
        gamma: The friction γ. At zero, energy is conserved.
        momentum_dtype: The dtype that p is stored in. By default, at least float32.

    Examples:
        >>> import symoptax
        >>> optimizer = symoptax.esgd(0.2)
        >>> print(f"{optimizer.update(1.0, optimizer.init(0.0))[0]:.3f}")
        -0.020
    """
    size = arguments.schedule("learning_rate", learning_rate)
    friction = arguments.number("gamma", gamma)
    return _downhill(
        integrator(
            flows.leapfrog_opening,
            size,
            lambda count: jnp.exp(-friction * size(count)),
            closing=flows.leapfrog_closing,
            momentum_dtype=momentum_dtype,
        )
    )


def sg_symp(
    learning_rate: optax.ScalarOrSchedule = 0.1,
    *,
    beta: optax.ScalarOrSchedule = 0.9,
    momentum_dtype: jax.typing.DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """The single-gradient scheme: a leapfrog step that uses its first gradient twice.

        h = βp - εg/2,  θ ← θ + εh,  p ← βh - εg/2

    It is of first order and only nearly symplectic. On curvature λ it is stable for
    ε²λ < 2(1 - β²)/β, so never at β = 1. `esgd` costs the same and has none of these limits.

    Args:
        learning_rate: The step size ε.
        beta: The share of the momentum kept by each of the two dampings.
        momentum_dtype: The dtype that p is stored in. By default, at least float32.

    Examples:
        >>> import symoptax
        >>> optimizer = symoptax.sg_symp(0.2)
        >>> print(f"{optimizer.update(1.0, optimizer.init(0.0))[0]:.3f}")
        -0.020
    """
    size = arguments.schedule("learning_rate", learning_rate)
    decay = arguments.schedule("beta", beta, 1)
    return _downhill(integrator(flows.single_gradient, size, decay, momentum_dtype=momentum_dtype))


def _adaptive(
    splitting: flows.Splitting, learning_rate: Any, alpha: Any, **options: Any
) -> optax.GradientTransformationExtraArgs:
    rate = arguments.schedule("learning_rate", learning_rate)

    def size(count: jax.Array) -> jax.Array:
        return rate(count) * schedules.sqrt_decay(1.0)(count)

    decay = schedules.friction(arguments.number("alpha", alpha), size)
    return _downhill(integrator(splitting, size, decay, **options))


def sg_symp_adapt(
    learning_rate: optax.ScalarOrSchedule = 1.0,
    *,
    alpha: jax.typing.ArrayLike = 0.5,
    momentum_dtype: jax.typing.DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`sg_symp` on PSGD's schedules: ε = learning_rate/√t and β = clamp(1 - alpha·ε, 0, 1).

    Examples:
        >>> import symoptax
        >>> optimizer = symoptax.sg_symp_adapt()
        >>> print(f"{optimizer.update(100.0, optimizer.init(0.0))[0]:.3f}")
        -50.000
    """
    return _adaptive(flows.single_gradient, learning_rate, alpha, momentum_dtype=momentum_dtype)


def sg_symp_adv(
    learning_rate: optax.ScalarOrSchedule = 1.0,
    *,
    alpha: jax.typing.ArrayLike = 0.5,
    clip: jax.typing.ArrayLike | None = 5.0,
    axis_name: AxisName = None,
    momentum_dtype: jax.typing.DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`sg_symp_adapt` with a global clip, and a restart whenever the momentum points uphill.

    The paper names this variant without defining it. The definition is ours.

    Examples:
        >>> import symoptax
        >>> optimizer = symoptax.sg_symp_adv(clip=5.0)
        >>> print(f"{optimizer.update(100.0, optimizer.init(0.0))[0]:.3f}")
        -2.500
    """
    limit = arguments.number("clip", jnp.inf if clip is None else clip, infinite=True)

    # A clip keeps the sign that restarts go by. Coming second, it needs no copy of the gradient.
    def splitting(particle: flows.Particle, size: Scalar, decay: Scalar) -> flows.Particle:
        grads = clipped(particle.grads, limit, axis_name)
        return flows.single_gradient(particle._replace(grads=grads), size, decay)

    return _adaptive(
        splitting,
        learning_rate,
        alpha,
        restart=True,
        axis_name=axis_name,
        momentum_dtype=momentum_dtype,
    )


def sg_symp_warm(
    learning_rate: optax.ScalarOrSchedule = 0.1,
    *,
    beta: optax.ScalarOrSchedule = 0.9,
    warmup_steps: jax.typing.ArrayLike = 10,
    momentum_dtype: jax.typing.DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`sg_symp` with ε = learning_rate·min(1, t/warmup_steps).

    The paper names this variant without defining it. The definition is ours.

    Examples:
        >>> import symoptax
        >>> optimizer = symoptax.sg_symp_warm(2.0, warmup_steps=10)
        >>> print(f"{optimizer.update(1.0, optimizer.init(0.0))[0]:.3f}")
        -0.020
    """
    rate = arguments.schedule("learning_rate", learning_rate)
    warmup = arguments.number("warmup_steps", warmup_steps)
    return sg_symp(
        lambda count: rate(count) * jnp.minimum(1, schedules.step_number(count) / warmup),
        beta=beta,
        momentum_dtype=momentum_dtype,
    )


def rgd(
    learning_rate: optax.ScalarOrSchedule,
    *,
    momentum: optax.ScalarOrSchedule = 0.9,
    delta: jax.typing.ArrayLike = 1.0,
    axis_name: AxisName = None,
    momentum_dtype: jax.typing.DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Relativistic gradient descent, in its symplectic form.

    With μ the momentum and V(w) = w/√(1 + δ‖w‖²):

        y = x + V(√μ·v),  w = √μ·v - εg(y),  x ← y + V(w),  v ← √μ·w

    The parameters are y, where the gradient is taken. No step is longer than 2/√δ, and each
    multiplies the symplectic form by μ.

    Args:
        learning_rate: The kick ε. At zero, the parameters coast to a stop.
        momentum: The share μ of the momentum that is kept.
        delta: The inverse square of the speed limit.
        axis_name: The `shard_map` axes that the parameters are split over, if any.
        momentum_dtype: The dtype that the momentum is stored in. By default, at least float32.

    Examples:
        However steep the slope, the step stays within the limit:

        >>> import symoptax
        >>> optimizer = symoptax.rgd(0.1, delta=1.0)
        >>> print(f"{optimizer.update(1e6, optimizer.init(0.0))[0]:.3f}")
        -2.000

    References:
        França, Sulam, Robinson and Vidal, Conformal Symplectic and Relativistic Optimization, 2020.
    """
    curvature = arguments.number("delta", delta)

    def kick_and_drifts(particle: flows.Particle, size: Scalar, decay: Scalar) -> flows.Particle:
        kicked = particle.kick(size)
        move = relativistic_velocity(kicked.momentum, curvature, axis_name, shares=(1, decay))
        return kicked._replace(displacement=move)

    # The damping waits for the next step, so that the momentum that drifts is the one stored.
    return _downhill(
        integrator(
            kick_and_drifts,
            arguments.schedule("learning_rate", learning_rate),
            arguments.schedule("momentum", momentum, 1),
            closing=flows.damping,
            kinetic=relativistic(curvature, axis_name=axis_name),
            momentum_dtype=momentum_dtype,
        )
    )

"""Optimizers of the form damp, kick, drift, whose learning rate scales the drift."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from symoptax._core import arguments, trees
from symoptax._core.arguments import AxisName
from symoptax._core.guard import guarded
from symoptax._dynamics import schedules
from symoptax._dynamics.momentum import symplectic_momentum
from symoptax._dynamics.schedules import sqrt_decay
from symoptax._gradients.clipping import SCOPES, Scope, clip_by_norm, normalize_by_running_norm
from symoptax._gradients.svrg import svrg
from symoptax._kronecker.energy import kronecker
from symoptax._kronecker.routing import Routing


def _descend(
    momentum: optax.GradientTransformation,
    learning_rate: optax.ScalarOrSchedule,
    weight_decay: optax.ScalarOrSchedule | None,
    mask: Any,
) -> optax.GradientTransformation:
    """Follows a momentum piece with decoupled weight decay and the rate, in at least float32."""
    decay = optax.identity()
    if weight_decay is not None:
        strength = arguments.number_or_schedule("weight_decay", weight_decay)
        decay = optax.add_decayed_weights(strength, mask)
    return optax.chain(
        optax.stateless(lambda grads, _: trees.widen(grads)),
        momentum,
        decay,
        optax.scale_by_learning_rate(arguments.number_or_schedule("learning_rate", learning_rate)),
    )


def psgd(
    learning_rate: optax.ScalarOrSchedule = 1.0,
    *,
    eta0: jax.typing.ArrayLike = 1.0,
    alpha: jax.typing.ArrayLike = 0.5,
    clip: jax.typing.ArrayLike | None = 5.0,
    clip_scope: Scope = "global",
    axis_name: AxisName = None,
    weight_decay: optax.ScalarOrSchedule | None = None,
    mask: Any = None,
    momentum_dtype: jax.typing.DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Practical symplectic gradient descent: momentum whose friction fades as 1/√t.

    At step t, from 1:

        g ← min(1, clip/‖g‖)·g
        η = eta0/√t,  β = clamp(1 - alpha·η, 0, 1)
        p ← βp - ηg
        θ ← θ + learning_rate·(p - weight_decay·θ)

    The defaults are the paper's. It keeps one buffer per parameter. It is unrelated to Li's
    preconditioned SGD, which has the same initials.

    Args:
        learning_rate: Scales the step, which tends to `learning_rate·g/alpha`. Lower this if
            training diverges, and decay it to converge under gradient noise.
        eta0: The paper's `lr`. It also sets the friction, so it does not size the long-run step.
        alpha: The friction.
        clip: The largest gradient norm, or None for no clipping.
        clip_scope: `"global"` as in the paper's formula, or `"leaf"` as in its program.
        axis_name: The `shard_map` axes that the parameters are split over, if any.
        weight_decay: Decoupled, as in `optax.adamw`, and never clipped.
        mask: Which leaves decay: a tree of booleans, or a function from parameters to one.
        momentum_dtype: The dtype that p is stored in. By default, at least float32.

    Examples:
        >>> import jax, jax.numpy as jnp, optax, symoptax
        >>> optimizer = symoptax.psgd()
        >>> params = jnp.array([1.0, 2.0])
        >>> state = optimizer.init(params)
        >>> for _ in range(200):
        ...     grads = jax.grad(lambda x: jnp.sum((x - 3) ** 2) / 2)(params)
        ...     updates, state = optimizer.update(grads, state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> print(params.round(2))
        [3. 3.]
    """
    arguments.one_of("clip_scope", clip_scope, SCOPES)
    clipping = optax.identity()
    if clip is not None:
        limit = arguments.number("clip", clip, infinite=True)
        clipping = clip_by_norm(limit, scope=clip_scope, axis_name=axis_name)
    eta = sqrt_decay(arguments.number("eta0", eta0))
    beta = schedules.friction(arguments.number("alpha", alpha), eta)
    momentum = symplectic_momentum(eta, beta, momentum_dtype=momentum_dtype)
    return guarded(optax.chain(clipping, _descend(momentum, learning_rate, weight_decay, mask)))


def ksgd(
    learning_rate: optax.ScalarOrSchedule | None = None,
    *,
    total_steps: jax.typing.ArrayLike | None = None,
    alpha: jax.typing.ArrayLike = 2.0,
    weight_decay: optax.ScalarOrSchedule | None = None,
    mask: Any = None,
    routing: Routing = None,
    fit_every: jax.typing.ArrayLike | None = None,
    momentum_dtype: jax.typing.DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Kronecker symplectic gradient descent: PSGD's fading friction, with a learnt mass.

    At step t, from 1, with K the energy of `symoptax.kinetic.kronecker`:

        g ← normalize_by_running_norm(g)
        β = max(0, 1 - alpha/√t)
        m ← βm + (1 - β)g
        d = m + min(1, alpha/2)·(1 - β)(g - m)
        θ ← θ - learning_rate·(∇K(d) + weight_decay·θ)

    Each layer's step is sized by its width and role, so one rate serves narrow and wide models.
    A step costs two matrix products per weight, and about ten more when the mass is fitted.

    Args:
        learning_rate: Useful values for training from scratch lie between 0.01 and 0.3. By default
            it is min(0.05, 2/√total_steps), or 0.01 without `total_steps`.
        total_steps: If given, the rate rises linearly over the first 5% of these steps and then
            falls linearly to zero, where it stays.
        alpha: The friction. About 0.5 suits full batches, and 2 to 8 minibatches.
        weight_decay: Decoupled, as in `optax.adamw`.
        mask: Which leaves decay: a tree of booleans, or a function from parameters to one.
        routing: Overrides of how leaves are viewed as matrices. See `symoptax.kinetic.routes`.
        fit_every: The mean number of steps between fits of the mass. By default it grows to 32.
        momentum_dtype: The dtype that m is stored in. By default, at least float32.

    Examples:
        >>> import jax, jax.numpy as jnp, optax, symoptax
        >>> loss = lambda w: jnp.sum((jnp.array([[1.0, 9.0], [0.0, 0.1]]) @ (w - 1)) ** 2)
        >>> optimizer = symoptax.ksgd(total_steps=1000)
        >>> params = jnp.zeros((2, 2))
        >>> state = optimizer.init(params)
        >>> for _ in range(1000):
        ...     updates, state = optimizer.update(jax.grad(loss)(params), state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> print(loss(params) < 1e-3)
        True
    """
    if total_steps is not None:
        steps = arguments.number("total_steps", total_steps, low=1)
        peak = arguments.schedule(
            "learning_rate",
            jnp.minimum(0.05, 2 / steps**0.5) if learning_rate is None else learning_rate,
        )
        rate = schedules.rise_and_fall(peak, steps)
    else:
        rate = 0.01 if learning_rate is None else learning_rate
    friction = arguments.number("alpha", alpha, low=0.01)
    beta = schedules.friction(friction, sqrt_decay(1.0))
    momentum = symplectic_momentum(
        lambda count: 1 - beta(count),
        beta,
        kinetic=kronecker(routing=routing, fit_every=fit_every),
        nesterov=jnp.minimum(1, friction / 2),  # It damps too, so it goes with the friction.
        momentum_dtype=momentum_dtype,
    )
    # Normalising comes after widening, since the result can be too small for float16.
    return guarded(
        _descend(optax.chain(normalize_by_running_norm(), momentum), rate, weight_decay, mask)
    )


def svrg_cm(
    learning_rate: optax.ScalarOrSchedule,
    *,
    momentum: optax.ScalarOrSchedule = 0.9,
    weight_decay: optax.ScalarOrSchedule | None = None,
    mask: Any = None,
    momentum_dtype: jax.typing.DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """SVRG with classical momentum, which carries over from one snapshot to the next.

        v = g(θ) - g(θ̃) + μ,  m ← momentum·m + v,  θ ← θ - learning_rate·(m + weight_decay·θ)

    At a constant rate this is the paper's method. See `svrg` for how to call it, and `minimize`
    for a loop that tunes itself.

    Args:
        learning_rate: Scales the step.
        momentum: The share of the momentum that is kept. Zero gives plain SVRG.
        weight_decay: Decoupled, as in `optax.adamw`.
        mask: Which leaves decay: a tree of booleans, or a function from parameters to one.
        momentum_dtype: The dtype that m is stored in. By default, at least float32.

    References:
        Xie and Yang, A Class of Stochastic Variance Reduction Algorithms for Nonconvex
        Optimization Problems with Momentum Steps, 2021.
    """
    decay = arguments.number_or_schedule("momentum", momentum, 1)
    heavy_ball = symplectic_momentum(1.0, decay, momentum_dtype=momentum_dtype)
    # As a plain transformation it asks for no value, which saves an eager call a pass of the loss.
    return svrg(
        optax.GradientTransformation(*_descend(heavy_ball, learning_rate, weight_decay, mask))
    )

"""Optimizers of the form damp, kick, drift, whose learning rate scales the drift."""

from typing import Any

import jax
import optax

from symoptax._core import arguments, trees
from symoptax._core.arguments import AxisName
from symoptax._core.guard import guarded
from symoptax._dynamics import schedules
from symoptax._dynamics.momentum import symplectic_momentum
from symoptax._dynamics.schedules import sqrt_decay
from symoptax._gradients.clipping import SCOPES, Scope, clip_by_norm
from symoptax._gradients.svrg import svrg


def weight_decay_piece(
    weight_decay: optax.ScalarOrSchedule | None, mask: Any
) -> optax.GradientTransformation:
    """Decoupled weight decay, which asks for the parameters only if there is any."""
    if weight_decay is None:
        return optax.identity()
    return optax.add_decayed_weights(
        arguments.number_or_schedule("weight_decay", weight_decay), mask
    )


def descend(
    direction: optax.GradientTransformation,
    decay: optax.GradientTransformation,
    rate: optax.GradientTransformation,
) -> optax.GradientTransformation:
    """The three in turn, in at least float32."""
    return optax.chain(optax.stateless(lambda grads, _: trees.widen(grads)), direction, decay, rate)


def _descend(
    momentum: optax.GradientTransformation,
    learning_rate: optax.ScalarOrSchedule,
    weight_decay: optax.ScalarOrSchedule | None,
    mask: Any,
) -> optax.GradientTransformation:
    rate = optax.scale_by_learning_rate(
        arguments.number_or_schedule("learning_rate", learning_rate)
    )
    return descend(momentum, weight_decay_piece(weight_decay, mask), rate)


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

    Examples:
        At the snapshot, any batch gives a step along the full gradient:

        >>> import jax, symoptax
        >>> optimizer, batch_loss = symoptax.svrg_cm(0.1), lambda x: (x - 7) ** 2
        >>> state = symoptax.refresh(optimizer.init(0.0), 0.0, full_grads=-3.0)
        >>> update, _ = optimizer.update(jax.grad(batch_loss)(0.0), state, 0.0, value_fn=batch_loss)
        >>> print(f"{update:.2f}")
        0.30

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

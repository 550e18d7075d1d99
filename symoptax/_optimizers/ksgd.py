"""KSGD: fading friction, a learnt mass, and step sizes from the weights."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from symoptax._core import arguments, trees
from symoptax._core.guard import guarded
from symoptax._core.trees import Tree
from symoptax._dynamics import schedules
from symoptax._dynamics.momentum import symplectic_momentum
from symoptax._dynamics.rates import Factors, scale_by_rate, with_factors
from symoptax._dynamics.step_sizes import Overrides, StepSizeState, absorb_jump, sized
from symoptax._gradients.clipping import normalize_by_running_norm
from symoptax._kronecker.energy import routed_energy
from symoptax._kronecker.routing import Route, Routing, bias_of, routes
from symoptax._optimizers.descent import descend, weight_decay_piece

_FIRST_RATE = 0.08  # More suits the smallest models, but slows a language model.
# The step from which the rate fades as t^(-1/4), and with no horizon as t^(-1/2).
_FADE, _OPEN_ENDED_FADE = 50, 10
_TAIL = 0.15  # Steps shrink little with the gradient, so an exact fit needs a soft landing.


def _rate_before_a_cool_down(count: jax.typing.ArrayLike) -> jax.Array:
    """A longer memory makes a step of one size go further, so the rate fades as √friction."""
    return _FIRST_RATE * (1 + schedules.step_number(count) / _FADE) ** -0.25


def _open_ended_rate(count: jax.typing.ArrayLike) -> jax.Array:
    """With no cool-down to come, the rate itself must keep the noise low."""
    return _FIRST_RATE * (1 + schedules.step_number(count) / _OPEN_ENDED_FADE) ** -0.5


def _schedule(learning_rate: Any, total_steps: Any, cooldown_steps: Any) -> optax.Schedule:
    given = None if learning_rate is None else arguments.schedule("learning_rate", learning_rate)
    if total_steps is None:
        if cooldown_steps is not None:
            raise ValueError("`cooldown_steps` needs `total_steps`, the step at which it ends.")
        return given or _open_ended_rate
    steps = schedules.horizon(total_steps, learning_rate)
    if cooldown_steps is not None:
        length = arguments.number("cooldown_steps", cooldown_steps, low=1)
        return schedules.cool_down(given or _open_ended_rate, steps, length)
    if given is None:
        return schedules.cool_down(_rate_before_a_cool_down, steps, steps, _TAIL)
    return schedules.rise_and_fall(given, steps)


def ksgd(
    learning_rate: optax.ScalarOrSchedule | None = None,
    *,
    total_steps: jax.typing.ArrayLike | None = None,
    cooldown_steps: jax.typing.ArrayLike | None = None,
    alpha: jax.typing.ArrayLike = 2.0,
    weight_decay: optax.ScalarOrSchedule | None = None,
    mask: Any = None,
    rate_factors: Factors = None,
    decay_factors: Factors = None,
    routing: Routing = None,
    fit_every: jax.typing.ArrayLike | None = None,
    momentum_dtype: jax.typing.DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Kronecker symplectic gradient descent: PSGD's fading friction, with a learnt mass.

    At step t, from 1, with K the energy of `symoptax.kinetic.kronecker`, and s each leaf's step
    size from `symoptax.with_step_sizes`:

        g ← normalize_by_running_norm(g)
        β = max(0, 1 - alpha/√t)
        m ← βm + (1 - β)g
        d = m + min(1, alpha/2)·(1 - β)(g - m)
        θ ← θ - rate·(s·∇K(d) + weight_decay·θ)

    A step costs two matrix products per weight, and about eight more when the mass is fitted.
    To log, read `optax.tree.get(state, "rate")` and `symoptax.step_sizes(state)`.

    Args:
        learning_rate: The step as a share of the weights' scale. Useful values lie between 0.01
            and 0.3. By default it fades from 0.08, so that the run may stop at any step.
        total_steps: The step at which the rate reaches zero, where it stays. A number given as
            `learning_rate` rises linearly over the first 5% of them, and then falls linearly.
        cooldown_steps: Keeps the rate that there would be without `total_steps`, and takes it
            linearly to zero over this many last steps. It can be added to a running state.
        alpha: The friction. About 0.5 suits full batches, and 2 to 8 minibatches.
        weight_decay: Decoupled, as in `optax.adamw`.
        mask: Which leaves decay: a tree of booleans, or a function from parameters to one.
        rate_factors: Factors on the rate of the leaves whose names match a pattern, as in
            `{"encoder/*": 0.1}`.
        decay_factors: The same for `weight_decay`, as in `{"*/bias": 0}`.
        routing: Overrides of how leaves are viewed as matrices. See `symoptax.kinetic.routes`.
        fit_every: The mean number of steps between fits of the mass. By default it grows to 32.
        momentum_dtype: The dtype that the momentum is stored in. By default, at least float32.

    Examples:
        >>> import jax, jax.numpy as jnp, optax, symoptax
        >>> loss = lambda w: jnp.sum((jnp.array([[1.0, 9.0], [0.0, 0.1]]) @ (w - 1)) ** 2)
        >>> optimizer = symoptax.ksgd(total_steps=1000)
        >>> @jax.jit
        ... def step(params, state):
        ...     updates, state = optimizer.update(jax.grad(loss)(params), state, params)
        ...     return optax.apply_updates(params, updates), state
        >>> params = jnp.zeros((2, 2))
        >>> state = optimizer.init(params)
        >>> for _ in range(1000):
        ...     params, state = step(params, state)
        >>> print(f"from {loss(0 * params):.1f} to {loss(params):.1f}")
        from 200.0 to 0.0
    """
    if decay_factors is not None and weight_decay is None:
        raise ValueError("`decay_factors` multiply `weight_decay`, so pass that too.")

    def at_unit_speed(params: Tree) -> dict[str, Route]:
        return {name: r._replace(speed=None) for name, r in routes(params, routing).items()}

    def overrides(params: Tree) -> Overrides:
        """A joined bias shares its kernel's step size, or their mass would not be symmetric."""
        chosen, names = routes(params, routing), trees.by_name(params)
        return Overrides(
            leaders={str(bias_of(name, names)): name for name, r in chosen.items() if r.bias},
            fixed={name: r.speed for name, r in chosen.items() if r.speed is not None},
        )

    friction = arguments.number("alpha", alpha, low=0.01)
    beta = schedules.friction(friction, schedules.sqrt_decay(1.0))
    momentum = symplectic_momentum(
        lambda count: 1 - beta(count),
        beta,
        kinetic=routed_energy(at_unit_speed, fit_every),
        # The look-ahead damps too, so it goes with the friction.
        nesterov=(min if isinstance(friction, float) else jnp.minimum)(1, friction / 2),
        momentum_dtype=momentum_dtype,
    )
    direction = optax.chain(normalize_by_running_norm(), sized(momentum, overrides))
    decay = weight_decay_piece(weight_decay, mask)
    schedule = _schedule(learning_rate, total_steps, cooldown_steps)
    chain = descend(
        direction,
        with_factors("decay_factors", decay_factors, decay, on_params=True),
        with_factors("rate_factors", rate_factors, scale_by_rate(schedule), on_params=False),
    )

    def update(grads: optax.Updates, state: Any, params: optax.Params | None = None) -> tuple:
        count, old_rate = state[-1]
        absorb = functools.partial(absorb_jump, old_rate=old_rate, rate=schedule(count))
        return chain.update(grads, trees.replace(StepSizeState, absorb, state), params)

    return guarded(optax.GradientTransformation(chain.init, update))

"""Gives each leaf a step size: the scale of its weights, raised while its gradients agree."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from symoptax._core import arguments, norms, sharding, trees
from symoptax._core.arguments import Scalar
from symoptax._core.guard import guarded
from symoptax._core.trees import Tree
from symoptax._dynamics.schedules import step_number
from symoptax._dynamics.weight_scales import log_growth, mean_squares, weight_scales

_WARM_UP = 30  # Steps.
_TRAINED_SHARE = 1 / 6  # Of the usual step, for weights that have something to lose.
# Of the running means: the heading spans about 10 steps, and the usual agreement about 20.
_HEADING_RATE, _AGREEMENT_RATE = 0.1, 0.05
# The log of the boost moves by _PACE·(z - _DOUBT·its height above the floor), for an agreement z of
# typical size 1. So a large boost takes strong agreement to keep, and faint agreement gives little.
_PACE, _DOUBT, _LARGEST_AGREEMENT = 0.1, 0.18, 3
_LARGEST_LOG_BOOST = 6  # A factor of 400 carries a leaf to targets that nobody has scaled.
_LARGEST_RISE = 2  # Of the rate in one step. A linear warm-up rises no faster.


class StepSizeState(NamedTuple):
    """The state of `with_step_sizes`. Each vector has an entry for each leaf.

    Attributes:
        age: The steps since the warm-up began.
        scales: The scales of the weights at the first step.
        trained: Whether they showed earlier training.
        log_boosts: The logs of the factors on the scales.
        usual_agreement: The running mean of |⟨gradient, heading⟩|.
        sizes: The step sizes that were used last.
        heading: The running mean of the directions, a tree like the parameters.
        inner: The state of the transformation that gives the directions.
    """

    age: jax.Array
    scales: jax.Array
    trained: jax.Array
    log_boosts: jax.Array
    usual_agreement: jax.Array
    sizes: jax.Array
    heading: Tree
    inner: optax.OptState


class Overrides(NamedTuple):
    """By name: the leaves that take another's step size, and those whose step size is given."""

    leaders: dict[str, str]
    fixed: dict[str, Any]


def _leader_indices(names: list[str], overrides: Overrides) -> np.ndarray:
    index = {name: place for place, name in enumerate(names)}
    return np.array([index[overrides.leaders.get(name, name)] for name in names], np.int32)


def _overridden(sizes: jax.Array, names: list[str], overrides: Overrides) -> jax.Array:
    if overrides.fixed:
        places = np.array([names.index(name) for name in overrides.fixed])
        sizes = sizes.at[places].set(jnp.array(list(overrides.fixed.values()), sizes.dtype))
    return sizes[_leader_indices(names, overrides)]


def _floor_sizes(state: StepSizeState) -> jax.Array:
    return jnp.where(state.trained, _TRAINED_SHARE * state.scales, state.scales)


@jax.jit
def _measured(state: StepSizeState, params: Tree) -> tuple[StepSizeState, jax.Array]:
    """The state with its scales, and the log of how far the weights have outgrown them.

    The scales are measured again at the first step, since weights are often loaded after `init`.
    """
    old, first = (state.scales, state.trained), state.age == 0
    leaves = jax.tree.leaves(params)
    squares = mean_squares(leaves)

    def measure() -> tuple[jax.Array, jax.Array]:
        fixed = jax.lax.stop_gradient((leaves, squares))
        new = trees.overlay(
            sharding.with_auto_axes(weight_scales, sharding.specs_of(old), *fixed), old
        )
        return optax.tree.where(first, new, old)

    scales, trained = jax.lax.cond(trees.in_any_lane(first), measure, lambda: old)
    return state._replace(scales=scales, trained=trained), log_growth(leaves, squares, scales)


def _agreement(
    state: StepSizeState, grads: Tree, leaders: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Each leaf's z = ⟨gradient, heading⟩/usual, summed into its leader, and the new usual."""
    gradients, headings = map(jax.tree.leaves, (trees.pad(grads, state.heading), state.heading))
    agreement = norms.leafwise_inner(gradients, headings).astype(state.sizes.dtype)
    agreement = jnp.zeros_like(agreement).at[leaders].add(agreement)
    rate = jnp.maximum(1 / step_number(state.age), _AGREEMENT_RATE).astype(agreement.dtype)
    usual = state.usual_agreement + rate * (jnp.abs(agreement) - state.usual_agreement)
    known = usual > jnp.finfo(usual.dtype).tiny ** 0.5
    return jnp.where(known, agreement / jnp.where(known, usual, 1), 0), usual


@jax.jit
def _step(
    state: StepSizeState, grads: Tree, directions: Tree, leaders: jax.Array, growth: Scalar
) -> tuple[Tree, StepSizeState]:
    """Scales the directions by `state.sizes`, and moves the boosts and the heading."""
    z, usual = _agreement(state, grads, leaders)
    doubt = _DOUBT * jnp.maximum(state.log_boosts - growth, 0)
    rise = _PACE * (jnp.clip(z, -_LARGEST_AGREEMENT, _LARGEST_AGREEMENT) - doubt)
    # There is a floor because agreement is short-sighted: it asks for steps that are too small.
    warm_up = jnp.log(jnp.minimum((step_number(state.age) + 1) / _WARM_UP, 1))
    floor = warm_up.astype(rise.dtype) + growth

    moving = trees.after(rise.sum(), trees.restrict(state.heading, directions))
    turned = trees.add_scaled(trees.scale(1 - _HEADING_RATE, moving), _HEADING_RATE, directions)
    structure = jax.tree.structure(state.heading)
    sizes = trees.restrict(jax.tree.unflatten(structure, state.sizes), directions)
    return jax.tree.map(trees.scale, sizes, directions), state._replace(
        age=optax.safe_increment(state.age),
        log_boosts=jnp.clip(state.log_boosts + rise, floor, _LARGEST_LOG_BOOST),
        usual_agreement=usual,
        heading=trees.overlay(turned, state.heading),
    )


def absorb_jump(state: StepSizeState, old_rate: jax.Array, rate: Scalar) -> StepSizeState:
    """A boost that made up for a low rate must not outlast it, as it would at a warm restart."""
    jumps = rate > _LARGEST_RISE * old_rate
    share = jnp.where(jumps, _LARGEST_RISE * old_rate, 1) / jnp.where(jumps, rate, 1)
    lowered = state.log_boosts + jnp.log(jax.lax.stop_gradient(share)).astype(state.sizes.dtype)
    return state._replace(log_boosts=jnp.maximum(lowered, jnp.minimum(state.log_boosts, 0)))


def sized(
    inner: optax.GradientTransformation,
    overrides_of: Callable[[Tree], Overrides],
    heading_dtype: jax.typing.DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`with_step_sizes`, with overrides."""
    inner = optax.with_extra_args_support(inner)
    stored_dtype = arguments.floating_dtype("heading_dtype", heading_dtype)

    def init(params: optax.Params) -> StepSizeState:
        leaves = trees.by_name(params)
        zeros = jnp.zeros(len(leaves), trees.real_dtype(params))
        state = StepSizeState(
            age=jnp.zeros((), jnp.int32),
            scales=zeros,
            trained=zeros > 0,
            log_boosts=zeros - float(np.log(_WARM_UP)),
            usual_agreement=zeros,
            sizes=zeros,
            heading=None,
            inner=None,
        )
        if leaves:
            state, _ = _measured(state, params)
            sizes = _overridden(_floor_sizes(state), list(leaves), overrides_of(params))
            state = state._replace(sizes=sizes)
        heading = trees.zeros_to_store(params, stored_dtype)
        if stored_dtype is None:  # It serves only to tell agreement from disagreement.
            heading = jax.tree.map(
                lambda x: x.astype(jnp.bfloat16) if x.dtype == np.float32 else x, heading
            )
        return state._replace(heading=heading, inner=inner.init(params))

    def update(
        grads: optax.Updates, state: StepSizeState, params: optax.Params | None = None, **extra: Any
    ) -> tuple[optax.Updates, StepSizeState]:
        directions, inner_state = inner.update(grads, state.inner, params, **extra)
        if not (names := list(trees.by_name(state.heading))):
            return directions, state._replace(inner=inner_state)
        own, overrides = state._replace(inner=None), overrides_of(state.heading)
        complete = len(jax.tree.leaves(params)) == len(names)
        own, growth = _measured(own, params) if complete else (own, 0.0)
        boosted = _floor_sizes(own) * jnp.exp(own.log_boosts)
        own = own._replace(sizes=_overridden(boosted, names, overrides))
        steps, own = _step(own, grads, directions, _leader_indices(names, overrides), growth)
        return steps, own._replace(inner=inner_state)

    return guarded(optax.GradientTransformationExtraArgs(init, update))


def with_step_sizes(
    inner: optax.GradientTransformation, *, heading_dtype: jax.typing.DTypeLike | None = None
) -> optax.GradientTransformationExtraArgs:
    """Multiplies each leaf of `inner`'s direction by a step size that suits its weights.

    The step size is the scale of the weights at the first step, times a boost. The boost rises
    while the gradient keeps agreeing with the recent directions, and falls back to a floor when it
    does not. The floor reaches 1 over the first 30 steps, and rises further as weights that started
    small grow. Weights that show earlier training start at a sixth of their scale. No name or axis
    order plays a part.

    Args:
        inner: Gives directions that have the gradient's sign and a root mean square of about 1.
        heading_dtype: The dtype in which the mean of the recent directions is stored. By default,
            bfloat16, unless the parameters are float64 or complex.

    Examples:
        >>> import jax.numpy as jnp, optax, symoptax
        >>> sized = symoptax.with_step_sizes(optax.scale_by_adam())
        >>> optimizer = optax.chain(sized, optax.scale_by_learning_rate(0.03))
        >>> state = optimizer.init({"kernel": jnp.full((8, 8), 0.25), "bias": jnp.zeros(8)})
        >>> print(f"{symoptax.step_sizes(state)['bias']:.2f}")
        0.25
    """
    return sized(inner, lambda _: Overrides({}, {}), heading_dtype)


def step_sizes(state: optax.OptState) -> dict[str, jax.Array]:
    """The step size that each leaf used last, by name; before any step, its scale.

    Times the rate, it bounds the root mean square of a matrix's step. It works under `jit`.

    Args:
        state: Any state that holds that of `ksgd` or `with_step_sizes`, at any depth.

    Examples:
        >>> import jax.numpy as jnp, symoptax
        >>> state = symoptax.ksgd().init({"layer": {"w": jnp.full((8, 8), 0.25)}})
        >>> print(f"{symoptax.step_sizes(state)['layer/w']:.2f}")
        0.25
    """
    if not (found := trees.find(StepSizeState, state)):
        raise ValueError("This state has no step sizes. Pass that of `ksgd` or `with_step_sizes`.")
    return {
        name: size
        for part in found
        for name, size in zip(trees.by_name(part.heading), part.sizes, strict=True)
    }

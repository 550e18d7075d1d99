"""When the Kronecker factors are fitted, and how far."""

import jax
import jax.numpy as jnp

from symoptax._core import trees
from symoptax._core.arguments import Scalar
from symoptax._dynamics.schedules import step_number
from symoptax._kronecker.masses import KroneckerMass

_LONGEST_GAP = 32
_TOP_RATE = 0.2
_SMALL_STACK = 2**22
_GOLDEN_FRACTION = 2654435769  # 2³²/φ


def _usual_gap(masses: list[KroneckerMass], count: jax.Array) -> jax.Array:
    """A fit costs in proportion to a matrix's side, and matters less as the mass settles."""
    sides = [factor.shape[-1] for factor in jax.tree.leaves([mass[:2] for mass in masses])]
    return jnp.minimum(jnp.sqrt(step_number(count) * max(sides, default=1)) / 45, _LONGEST_GAP)


def _rate(count: jax.Array, gap: Scalar) -> jax.Array:
    """The first fits go further, and so do rare ones. The others would only add noise."""
    return jnp.clip(0.07 * jnp.sqrt(jnp.maximum(gap, 1)), step_number(count) ** -0.5, _TOP_RATE)


def _is_due(count: jax.Array, gap: Scalar) -> jax.Array:
    """The golden rotation spaces fits evenly, but never in step with a period of the gradients."""
    phase = (count.astype(jnp.uint32) * jnp.uint32(_GOLDEN_FRACTION)).astype(jnp.float32) / 2.0**32
    return phase * gap <= 1


def _awaits_first_fit(masses: KroneckerMass, grads: jax.Array) -> jax.Array:
    """A layer cannot move before it is fitted, so its first gradient cannot wait for a turn."""
    least = jnp.finfo(masses.rest.dtype).tiny ** 0.4  # Well clear of what a fit takes for zero.
    return (masses.rest == 0) & (jnp.abs(grads).max((1, 2)) > least)


def _fit_stack(
    masses: KroneckerMass, grads: jax.Array, momentum: jax.Array, rates: jax.Array
) -> KroneckerMass:
    """Fits small layers at once, to save time, and large ones in turn and in place."""
    if grads.size <= _SMALL_STACK:
        return jax.vmap(KroneckerMass.fit)(masses, grads, momentum, rates)

    def fit_layer(index: jax.Array, masses: KroneckerMass) -> KroneckerMass:
        mass = jax.tree.map(lambda leaf: leaf[index], masses)
        fitted = mass.fit(grads[index], momentum[index], rates[index])
        return jax.tree.map(lambda old, new: old.at[index].set(new), masses, fitted)

    return jax.lax.fori_loop(0, len(grads), fit_layer, masses)


def fit_if_due(
    masses: list[KroneckerMass],
    grads: list[jax.Array],
    momenta: list[jax.Array],
    count: jax.Array,
    fit_every: Scalar | None,
) -> list[KroneckerMass]:
    """The masses of each stack after this step."""
    gap = _usual_gap(masses, count) if fit_every is None else fit_every
    due, rate = _is_due(count, gap), _rate(count, gap)
    first = list(map(_awaits_first_fit, masses, grads))
    rates = [jnp.where(layers, _TOP_RATE, due * rate) for layers in first]
    return jax.lax.cond(
        trees.in_any_lane(jnp.concatenate([due[None], *first]).any()),
        lambda: list(map(_fit_stack, masses, grads, momenta, rates)),
        lambda: masses,
    )

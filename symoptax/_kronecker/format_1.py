"""Carries masses of state format 1 over to today's stacks.

A format-1 stack held whole matrices of one shape. It is named after its first kernel, and does not
list the others. They followed in the order of their names, so they are found here from those names
and the number of layers.
"""

import math
import re
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from symoptax._kronecker.energy import Masses
from symoptax._kronecker.masses import DiagonalMass, KroneckerMass
from symoptax._kronecker.stacks import Placement, read_label

Saved = dict[str, dict[str, Any]]
_SIDES = ("left", "right")


class _Kernel(NamedTuple):
    """A kernel as it is today: the key of its stack, the sides of that one's factors, its place."""

    stack: str
    sides: list[int | None]
    placement: Placement

    @property
    def layers(self) -> int:
        return self.placement.layers

    def saved_factors(self, old: dict[str, Any]) -> list[Any]:
        """A saved stack's factors, for today's rows and columns."""
        return [old.get(side) for side in _SIDES][:: -1 if self.placement.transposed else 1]

    def fits(self, old: dict[str, Any]) -> bool:
        """Whether the sides that had a factor, and still have one, are as long as they were."""
        place = self.placement
        lengths = place.rows + place.bias_row, place.columns + place.bias_column
        agree = [
            factor.shape[-1] == lengths[axis]
            for axis, factor in enumerate(self.saved_factors(old))
            if factor is not None and self.sides[axis]
        ]
        return any(agree) and all(agree)


def _kernels(masses: Masses) -> dict[str, _Kernel]:
    found: dict[str, _Kernel] = {}
    for key, mass in masses.items():
        if isinstance(mass, KroneckerMass):
            sides = [f if f is None else math.isqrt(f.shape[1]) for f in mass.factors]
            found |= {name: _Kernel(key, sides, at) for name, at in map(read_label, mass.members)}
    return {key: found[key] for key in sorted(found, key=lambda key: key.replace(":", "/"))}


def _old_stacks(kernels: dict[str, _Kernel], saved: Saved) -> dict[str, list[str]]:
    """The members of each usable old stack, where the names and the counts leave no doubt."""
    members = {key: [key] for key in kernels if key in saved and kernels[key].fits(saved[key])}

    def room(key: str) -> int:
        return len(saved[key]["rest"]) - sum(kernels[name].layers for name in members[key])

    def role(name: str) -> str:
        return re.sub(r"\d+", "", name)

    for by_role in (True, False):
        for name, kernel in kernels.items():
            if name not in saved and not any(name in found for found in members.values()):
                homes = [k for k in members if room(k) >= kernel.layers and kernel.fits(saved[k])]
                homes = [key for key in homes if not by_role or role(key) == role(name)]
                if len(homes) == 1:
                    members[homes[0]].append(name)
    return {key: [n for n in kernels if n in members[key]] for key in members if room(key) == 0}


def _tile_factors(kernel: _Kernel, factors: np.ndarray, axis: int) -> np.ndarray:
    """Each tile takes the block of its matrix's factor that lies on its own rows, or columns."""
    side, blocks = kernel.sides[axis] or 0, []
    for layer, slices, has_bias in kernel.placement.slices(axis):
        old, new = [*slices, *[-1] * has_bias], [*range(len(slices)), *[-1] * has_bias]
        blocks.append(np.zeros((side, side), factors.dtype))
        blocks[-1][np.ix_(new, new)] = factors[layer][np.ix_(old, old)]
    return np.reshape(blocks, (len(blocks), -1))


def _carried_over(mass: KroneckerMass, kernel: _Kernel, old: dict[str, Any]) -> KroneckerMass:
    factors, dense = kernel.saved_factors(old), [side is not None for side in kernel.sides]
    values = {
        side: _tile_factors(kernel, factors[axis], axis)
        for axis, side in enumerate(_SIDES)
        if factors[axis] is not None and dense[axis]
    }
    is_whole = len(kernel.placement.slices(0)) == kernel.layers
    if is_whole and dense == [factor is not None for factor in factors]:
        values |= {field: old[field] for field in ("spread", "rest")}  # Otherwise found anew.
    for field, value in values.items():
        now, slots = getattr(mass, field), kernel.placement.first_slot + np.arange(len(value))
        mass = mass._replace(**{field: now.at[slots].set(jnp.asarray(value, now.dtype))})
    return mass


def upgraded_masses(fresh: Masses, saved: Saved) -> Masses:
    """`fresh`, with what was learnt of every leaf that is viewed as it was."""
    masses, kernels = dict(fresh), _kernels(fresh)
    for key, mass in fresh.items():
        if isinstance(mass, DiagonalMass) and "variance" in saved.get(key, {}):
            variance = jnp.asarray(saved[key]["variance"], mass.variance.dtype)
            masses[key] = DiagonalMass(mass.variance + variance)
    for key, names in _old_stacks(kernels, saved).items():
        start = 0
        for kernel in (kernels[name] for name in names):
            layers, start = slice(start, start + kernel.layers), start + kernel.layers
            old = {field: np.asarray(x)[layers] for field, x in saved[key].items() if x is not None}
            masses[kernel.stack] = _carried_over(masses[kernel.stack], kernel, old)
    return masses

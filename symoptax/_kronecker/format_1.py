"""Carries masses of state format 1 over to today's stacks.

A format-1 stack is named after its first kernel, and does not list the others. They followed in the
order of their names, so they are found here from those names and the number of layers.
"""

import re
from typing import Any

import jax.numpy as jnp
import numpy as np

from symoptax._kronecker.energy import Masses
from symoptax._kronecker.masses import DiagonalMass, KroneckerMass
from symoptax._kronecker.routing import bias_of
from symoptax._kronecker.stacks import Leaves, state_key

Saved = dict[str, dict[str, Any]]
_SIDES = ("left", "right")


def _layers(mass: KroneckerMass, leaves: Leaves, masses: Masses) -> dict[str, int]:
    """The number of matrices in each member, in the order of the stack."""

    def entries(name: str) -> int:
        bias = bias_of(name, leaves)
        return leaves[name].size + (
            leaves[bias].size if bias and state_key(bias) not in masses else 0
        )

    sizes = {name: entries(name) for name in sorted(leaves) if state_key(name) in mass.members}
    return {state_key(n): round(len(mass.rest) * s / sum(sizes.values())) for n, s in sizes.items()}


def _same_sides(old: dict[str, Any], mass: KroneckerMass) -> bool:
    pairs = [(old.get(side), getattr(mass, side)) for side in _SIDES]
    agree = [a.shape[1:] == b.shape[1:] for a, b in pairs if a is not None and b is not None]
    return any(agree) and all(agree)


def _old_stacks(layers: dict[str, int], saved: Saved, usable: list[str]) -> dict[str, list[str]]:
    """The members of each usable old stack, where the names and the counts leave no doubt."""
    members = {key: [key] for key in usable}

    def room(key: str) -> int:
        return len(saved[key]["rest"]) - sum(layers[name] for name in members[key])

    def role(name: str) -> str:
        return re.sub(r"\d+", "", name)

    for by_role in (True, False):
        for name in layers:
            if name not in saved and not any(name in found for found in members.values()):
                homes = [key for key in usable if room(key) >= layers[name]]
                homes = [key for key in homes if not by_role or role(key) == role(name)]
                if len(homes) == 1:
                    members[homes[0]].append(name)
    return {key: [n for n in layers if n in members[key]] for key in usable if room(key) == 0}


def _carried_over(mass: KroneckerMass, layers: dict[str, int], saved: Saved) -> KroneckerMass:
    usable = [key for key in layers if key in saved and _same_sides(saved[key], mass)]
    owners = np.repeat(list(layers), list(layers.values()))
    for key, names in _old_stacks(layers, saved, usable).items():
        old, places = saved[key], np.flatnonzero(np.isin(owners, names))
        sides = [(old.get(side) is not None, getattr(mass, side) is not None) for side in _SIDES]
        fields = [side for side, has in zip(_SIDES, sides, strict=True) if all(has)]
        if all(before == now for before, now in sides):  # Otherwise the next step finds them anew.
            fields += ["spread", "rest"]
        for field in fields:
            new = getattr(mass, field)
            mass = mass._replace(**{field: new.at[places].set(jnp.asarray(old[field], new.dtype))})
    return mass


def upgraded_masses(fresh: Masses, leaves: Leaves, saved: Saved) -> Masses:
    """`fresh`, with what was learnt of every leaf that is viewed as it was."""

    def upgraded(key: str, mass: DiagonalMass | KroneckerMass) -> DiagonalMass | KroneckerMass:
        if isinstance(mass, KroneckerMass):
            return _carried_over(mass, _layers(mass, leaves, fresh), saved)
        variance = saved.get(key, {}).get("variance", mass.variance)
        return DiagonalMass(mass.variance + jnp.asarray(variance, mass.variance.dtype))

    return {key: upgraded(key, mass) for key, mass in fresh.items()}

"""Loads a state that an earlier release saved."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from symoptax._core import trees
from symoptax._core.trees import Tree
from symoptax._dynamics.momentum import MomentumState
from symoptax._dynamics.rates import RateState
from symoptax._dynamics.step_sizes import StepSizeState
from symoptax._kronecker.format_1 import upgraded_masses


def _one_level(node: Any) -> tuple[dict[str, Any], Any]:
    """A node's children by name, whether they are fields, keys or positions, and its structure."""
    pairs, structure = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    return {jax.tree_util.keystr(p, simple=True): child for p, child in pairs if p}, structure


def _children(node: Any) -> dict[str, Any]:
    return _one_level(node)[0]


def _mismatch(path: str, problem: str) -> ValueError:
    return ValueError(
        f"The saved state does not fit at `state{path}`: {problem}. Pass the optimizer's state "
        "alone, with the same optimizer, wrappers and parameters as when it was saved."
    )


def _in_mid_run(fresh: StepSizeState) -> StepSizeState:
    """The weights show training, but that is this run's own, and no reason to go gently."""
    return fresh._replace(age=fresh.age + 1, trained=jnp.zeros_like(fresh.trained))


def _filled(fresh: Any, saved: Any, path: str) -> Any:
    """`fresh` with the values of `saved`. Each change of format is a case here."""
    if not jax.tree.leaves(fresh):
        if jax.tree.leaves(saved):
            raise _mismatch(path, "it has values that this optimizer does not keep")
        return fresh
    wanted, structure = _one_level(fresh)
    found = _children(saved)
    if not wanted:
        if saved is None or found or np.shape(saved) != np.shape(fresh):
            raise _mismatch(path, f"an array of shape {np.shape(fresh)} is needed")
        value = jnp.asarray(saved, jnp.result_type(fresh))
        return jax.device_put(value, fresh.sharding) if getattr(fresh, "committed", 0) else value
    if wanted.keys() == {"value"} and not found:  # NNX can save its variables as bare arrays.
        found = {"value": saved}

    if isinstance(fresh, StepSizeState) and "inner" not in found:
        return _in_mid_run(fresh)._replace(inner=_filled(fresh.inner, saved, path))
    if isinstance(fresh, MomentumState):
        masses = {key: _children(mass) for key, mass in _children(found.get("mass")).items()}
        if isinstance(fresh.mass, dict) and any("speed" in mass for mass in masses.values()):
            found |= {"mass": upgraded_masses(fresh.mass, masses)}

    extra = [key for key in found if key not in wanted and jax.tree.leaves(found[key])]
    if extra:
        raise _mismatch(path, f"it has {extra}, where this optimizer keeps {list(wanted)}")
    children: list[Any] = []
    for key, child in wanted.items():
        if isinstance(child, RateState) and "rate" not in _children(found.get(key)):
            # A constant rate had no count of its own.
            children.append(child._replace(count=trees.find(MomentumState, children)[0].count + 0))
        else:
            children.append(_filled(child, found.get(key), f"{path}.{key}"))
    return structure.unflatten(children)


def upgrade_state(
    saved: Tree, optimizer: optax.GradientTransformation, params: optax.Params
) -> optax.OptState:
    """Brings a saved state to today's format. One that is current already comes back as it is.

    For `ksgd` it keeps the momentum, the counts, and the factors of every layer that is viewed as
    it was. The other factors are fitted afresh, and the step sizes warm up again.

    Args:
        saved: The optimizer's state as restored with no template, by
            `flax.serialization.msgpack_restore` or by Orbax.
        optimizer: The optimizer that it belongs to, with any wrappers.
        params: The parameters that were saved with it.

    Examples:
        >>> import flax.serialization, jax.numpy as jnp, symoptax
        >>> optimizer, params = symoptax.ksgd(), {"kernel": jnp.eye(3)}
        >>> _, state = optimizer.update(params, optimizer.init(params), params)
        >>> saved = flax.serialization.msgpack_restore(flax.serialization.to_bytes(state))
        >>> print(symoptax.upgrade_state(saved, optimizer, params)[-1].count)
        1
    """
    return _filled(optimizer.init(params), saved, "")

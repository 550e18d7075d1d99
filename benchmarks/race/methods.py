"""The contestants, each built from the same three tuned numbers and the same schedule."""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import symoptax
from benchmarks.harness.search import Setting
from benchmarks.race.soap import scale_by_soap
from symoptax._core.trees import by_name, leaf_name
from symoptax._dynamics.schedules import rise_and_fall
from symoptax._kronecker.routing import axes_of

B2 = 0.99  # Runs are a few thousand steps at most, too short for Adam's 0.999.


UNTUNED = Setting(0.0, 0.0, 0.0)


def _schedule(rate: Any, steps: Any) -> optax.Schedule:
    return rise_and_fall(optax.constant_schedule(rate), steps)


def _matrix_axes(params: optax.Params) -> dict[str, Any]:
    """The stack, row and column axes of each weight as KSGD views it, and None for other leaves."""
    found = symoptax.kinetic.routes(params)
    weights = [name for name, route in found.items() if route.rows and "scale" not in name]
    return {
        name: axes_of(found[name], leaf.ndim) if name in weights else None
        for name, leaf in by_name(params).items()
    }


def _muon_axes(params: optax.Params, adam_outputs: bool) -> Callable[[optax.Params], Any]:
    """Adam takes the tables, and perhaps the output layer: the head, or else the last weight."""
    weights = {name: axes for name, axes in _matrix_axes(params).items() if axes}
    outputs = [name for name in weights if "head" in name] or list(weights)[-1:]
    numbers = {
        name: optax.contrib.MuonDimensionNumbers(*axes[1:])
        for name, axes in weights.items()
        if not re.search("embed|wte|wpe|token", name) and not (adam_outputs and name in outputs)
    }
    return lambda part: jax.tree.map_with_path(lambda path, _: numbers.get(leaf_name(path)), part)


def _adamw(s: Setting, steps: Any) -> optax.GradientTransformation:
    return optax.adamw(_schedule(s.rate, steps), s.beta, B2, weight_decay=s.decay)


def _muon(s: Setting, steps: Any, adam_outputs: bool = True) -> optax.GradientTransformation:
    def for_model(params: optax.Params) -> optax.GradientTransformation:
        return optax.contrib.muon(
            _schedule(s.rate, steps),
            beta=s.beta,
            weight_decay=s.decay,
            adam_b1=s.beta,
            adam_b2=B2,
            consistent_rms=0.2,
            muon_weight_dimension_numbers=_muon_axes(params, adam_outputs),
        )

    return optax.GradientTransformation(
        lambda params: for_model(params).init(params),
        lambda grads, state, params: for_model(params).update(grads, state, params),
    )


def _schedule_free(_: Setting, steps: Any) -> optax.GradientTransformation:
    def rate(count: Any) -> jax.Array:  # The same warm-up. Averaging takes the place of the decay.
        return 0.0025 * jnp.minimum((count + 1) / (0.05 * steps), 1)

    rms = optax.scale_by_rms(0.999, eps_in_sqrt=False, bias_correction=True)
    return optax.contrib.schedule_free(optax.chain(rms, optax.scale_by_learning_rate(rate)), rate)


def _prodigy(_: Setting, steps: Any) -> optax.GradientTransformation:
    return optax.contrib.prodigy(_schedule(1.0, steps), safeguard_warmup=True)


def _soap(s: Setting, steps: Any, refresh_every: int = 10) -> optax.GradientTransformation:
    return optax.chain(
        scale_by_soap(s.beta, B2, lambda tree: [*_matrix_axes(tree).values()], refresh_every),
        optax.add_decayed_weights(s.decay),
        optax.scale_by_learning_rate(_schedule(s.rate, steps)),
    )


def _psgd(s: Setting, steps: Any) -> optax.GradientTransformation:
    return symoptax.psgd(_schedule(s.rate, steps), alpha=5 * s.friction, weight_decay=s.decay)


def _ksgd(s: Setting, steps: Any) -> optax.GradientTransformation:
    return symoptax.ksgd(_schedule(s.rate, steps), alpha=20 * s.friction, weight_decay=s.decay)


def _sgd(s: Setting, steps: Any) -> optax.GradientTransformation:
    return optax.sgd(_schedule(s.rate, steps), s.beta)


def _esgd(s: Setting, steps: Any) -> optax.GradientTransformation:
    # Its step goes as ε², so the root of the schedule gives it the others' warm-up and decay.
    rate = _schedule(s.rate, steps)
    return symoptax.esgd(lambda t: jnp.sqrt(rate(t)), gamma=s.friction / (2 * jnp.sqrt(s.rate)))


def _as_in_the_paper(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    return optax.chain(symoptax.clip_by_norm(5.0, scope="leaf"), optimizer)


class Method(NamedTuple):
    """`rate` and `decay` start the search; a method with no rate is not tuned.

    `variants` names other forms of the method, which are tried once it is tuned. `options` are
    further numbers for `build`.
    """

    build: Callable[..., optax.GradientTransformation]
    rate: float | None = None
    decay: float = 1.0
    variants: tuple[str, ...] = ()
    options: dict[str, Any] | None = None
    final_params: Callable[[Any, Any], Any] = lambda state, params: params


CONTESTANTS = {
    "adamw": Method(_adamw, 0.01),
    "muon": Method(_muon, 0.01, variants=("muon on outputs too",)),
    "soap": Method(_soap, 0.01, 1.0, ("soap every 2", "soap every 40"), {"refresh_every": 10}),
    "schedule-free": Method(_schedule_free, final_params=optax.contrib.schedule_free_eval_params),
    "prodigy": Method(_prodigy),
    "ksgd": Method(_ksgd, 0.05, decay=0.2),
    "ksgd-default": Method(lambda _, steps: symoptax.ksgd(total_steps=steps)),
}
VARIANTS = {
    "muon on outputs too": Method(functools.partial(_muon, adam_outputs=False)),
    "soap every 2": Method(_soap, options={"refresh_every": 2}),
    "soap every 40": Method(_soap, options={"refresh_every": 40}),
}

# For the PSGD paper's tasks. Its own methods have no schedule, and its PSGD reads the three numbers
# of a setting as eta0, alpha and clip. Its SGD multiplies by the rate twice.
PAPER_METHODS = {
    "psgd": Method(_psgd, 0.4, decay=0.01),
    "sgd": Method(_sgd, 0.4),
    "svrg_cm": Method(lambda s, n: symoptax.svrg_cm(_schedule(s.rate, n), momentum=s.beta), 0.4),
    "esgd": Method(_esgd, 0.4),
    "paper-adam": Method(lambda s, _: _as_in_the_paper(optax.adam(s.rate))),
    "paper-sgd": Method(lambda s, _: _as_in_the_paper(optax.sgd(s.rate**2, 0.9))),
    "paper-psgd": Method(
        lambda s, _: symoptax.psgd(eta0=s.rate, alpha=s.friction, clip=s.decay, clip_scope="leaf")
    ),
}
METHODS = CONTESTANTS | VARIANTS | PAPER_METHODS

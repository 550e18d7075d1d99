"""The contestants, each built from the same three tuned numbers and the same schedule."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import symoptax
from benchmarks.race.soap import scale_by_soap

B2 = 0.99  # Runs are a few thousand steps at most, too short for Adam's 0.999.


class Setting(NamedTuple):
    """`friction` is (1 - β)/β for momentum β, so that every axis is a positive scale."""

    rate: Any
    friction: Any
    decay: Any

    @property
    def beta(self) -> Any:
        """The momentum."""
        return 1 / (1 + self.friction)


def _schedule(rate: Any, steps: Any, final: float = 0.0) -> optax.Schedule:
    """5% linear warm-up, then a line to `final` times the rate. `steps` may be traced."""

    def schedule(count: Any) -> jax.Array:
        rising = (count + 1) / (0.05 * steps)
        falling = (steps - count) / (0.95 * steps)
        return rate * jnp.minimum(jnp.minimum(rising, 1), final + (1 - final) * falling)

    return schedule


def _input_axes(path: Any, leaf: jax.Array) -> int:
    """How many leading axes of a weight are its input, or 0 for a bias or scale."""
    name = jax.tree_util.keystr(path)
    if "bias" in name or "scale" in name:
        return 0
    return 1 if any(key in name for key in ("query", "key'", "value")) else leaf.ndim - 1


def _dimension_numbers(make: Callable[..., Any]) -> Callable[[optax.Params], Any]:
    """Muon's routing: hidden weights as matrices; embeddings and the token head to Adam."""

    def numbers(path: Any, leaf: jax.Array) -> Any:
        inputs, name = _input_axes(path, leaf), jax.tree_util.keystr(path)
        if not inputs or "embedding" in name or "head" in name:
            return None
        return make(tuple(range(inputs)), tuple(range(inputs, leaf.ndim)))

    return lambda params: jax.tree.map_with_path(numbers, params)


def _adamw(s: Setting, steps: Any) -> optax.GradientTransformation:
    return optax.adamw(_schedule(s.rate, steps), s.beta, B2, weight_decay=s.decay)


def _muon(s: Setting, steps: Any) -> optax.GradientTransformation:
    return optax.contrib.muon(
        _schedule(s.rate, steps),
        beta=s.beta,
        weight_decay=s.decay,
        adam_b1=s.beta,
        adam_b2=B2,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=_dimension_numbers(optax.contrib.MuonDimensionNumbers),
    )


def _normuon(s: Setting, steps: Any) -> optax.GradientTransformation:
    import rollfast

    return rollfast.normuon(
        _schedule(s.rate, steps),
        beta1=s.beta,
        weight_decay=s.decay,
        adam_b1=s.beta,
        adam_b2=B2,
        normalization_axis="column",  # One statistic per neuron, in Flax's (in, out) layout.
        consistent_rms=0.2,
        normuon_weight_dimension_numbers=_dimension_numbers(rollfast.MatrixDimensionNumbers),
    )


def _kron(s: Setting, steps: Any) -> optax.GradientTransformation:
    import rollfast

    kron = rollfast.kron(_schedule(s.rate, steps), b1=s.beta, weight_decay=s.decay)
    return optax.GradientTransformation(*kron)  # It rejects keywords that it does not know.


def _schedule_free(s: Setting, steps: Any) -> optax.GradientTransformation:
    rate = _schedule(s.rate, steps, final=1.0)  # Its averaging takes the place of the decay.
    return optax.contrib.schedule_free(
        optax.chain(
            optax.scale_by_rms(B2, eps_in_sqrt=False, bias_correction=True),
            optax.add_decayed_weights(s.decay),
            optax.scale_by_learning_rate(rate),
        ),
        rate,
        b1=s.beta,
    )


def _soap(s: Setting, steps: Any) -> optax.GradientTransformation:
    def rows(path: Any, leaf: jax.Array) -> int:
        inputs = _input_axes(path, leaf)
        return inputs and math.prod(leaf.shape[:inputs])

    return optax.chain(
        scale_by_soap(s.beta, B2, lambda params: jax.tree.map_with_path(rows, params)),
        optax.add_decayed_weights(s.decay),
        optax.scale_by_learning_rate(_schedule(s.rate, steps)),
    )


def _psgd(s: Setting, steps: Any) -> optax.GradientTransformation:
    return symoptax.psgd(_schedule(s.rate, steps), alpha=5 * s.friction, weight_decay=s.decay)


def _ksgd(s: Setting, steps: Any) -> optax.GradientTransformation:
    return symoptax.ksgd(_schedule(s.rate, steps), alpha=20 * s.friction, weight_decay=s.decay)


def _ablated(
    s: Setting,
    steps: Any,
    *,
    normalize: bool = True,
    nesterov: bool = True,
    fading: bool = True,
    sees_momentum: bool = True,
    fit_every: int | None = None,
    **route: Any,
) -> optax.GradientTransformation:
    """KSGD built again from the public pieces, so that any one can be left out."""

    def kick(count: Any) -> jax.Array:
        return jnp.minimum(1, 20 * s.friction / jnp.sqrt(count + 1 if fading else steps / 2))

    kinetic = symoptax.kinetic.kronecker(
        routing=lambda name, shape, old: old._replace(**route) if old.rows else old,
        fit_every=fit_every,
    )
    if not sees_momentum:
        adapt = kinetic.adapt
        kinetic = kinetic._replace(adapt=lambda mass, g, m, count: adapt(mass, g, g, count))
    share = nesterov * jnp.minimum(1, 10 * s.friction)
    return optax.chain(
        symoptax.normalize_by_running_norm() if normalize else optax.identity(),
        symoptax.symplectic_momentum(kick, lambda t: 1 - kick(t), kinetic=kinetic, nesterov=share),
        optax.add_decayed_weights(s.decay),
        optax.scale_by_learning_rate(_schedule(s.rate, steps)),
    )


def _sgd(s: Setting, steps: Any) -> optax.GradientTransformation:
    return optax.sgd(_schedule(s.rate, steps), s.beta)


def _esgd(s: Setting, steps: Any) -> optax.GradientTransformation:
    # Its step goes as ε², so the root of the schedule gives it the others' warm-up and decay.
    rate = _schedule(s.rate, steps)
    return symoptax.esgd(lambda t: jnp.sqrt(rate(t)), gamma=s.friction / (2 * jnp.sqrt(s.rate)))


def _as_in_the_paper(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    return optax.chain(symoptax.clip_by_norm(5.0, scope="leaf"), optimizer)


class Method(NamedTuple):
    """`rate` and `decay` start the search; a method with no rate is not tuned."""

    build: Callable[[Setting, Any], optax.GradientTransformation]
    rate: float | None = None
    decay: float = 1.0
    final_params: Callable[[Any, Any], Any] = lambda state, params: params
    traces_friction: bool = True


CONTESTANTS = {
    "adamw": Method(_adamw, 0.01),
    "muon": Method(_muon, 0.02),
    "soap": Method(_soap, 0.01),
    "normuon": Method(_normuon, 0.02),
    "kron": Method(_kron, 0.005, traces_friction=False),
    "schedule-free": Method(
        _schedule_free, 0.01, final_params=optax.contrib.schedule_free_eval_params
    ),
    "lbfgs": Method(lambda setting, steps: optax.lbfgs()),
    "psgd": Method(_psgd, 0.4, decay=0.01),
    "ksgd": Method(_ksgd, 0.08, decay=0.4),
    "ksgd-default": Method(lambda setting, steps: symoptax.ksgd(total_steps=steps)),
}

# For the PSGD paper's tasks. Its own methods have no schedule, and its PSGD reads the three numbers
# of a setting as eta0, alpha and clip. Its SGD multiplies by the rate twice.
PAPER_METHODS = {
    "sgd": Method(_sgd, 0.4),
    "svrg_cm": Method(lambda s, n: symoptax.svrg_cm(_schedule(s.rate, n), momentum=s.beta), 0.4),
    "esgd": Method(_esgd, 0.4),
    "paper-adam": Method(lambda s, _: _as_in_the_paper(optax.adam(s.rate))),
    "paper-sgd": Method(lambda s, _: _as_in_the_paper(optax.sgd(s.rate**2, 0.9))),
    "paper-psgd": Method(
        lambda s, _: symoptax.psgd(eta0=s.rate, alpha=s.friction, clip=s.decay, clip_scope="leaf")
    ),
}
ABLATIONS = {
    name: Method(functools.partial(_ablated, **change), 0.08)
    for name, change in {
        "no factors": {"dense": (False, False)},
        "biases apart": {"bias": False},
        "a fit blind to the momentum": {"sees_momentum": False},
        "one speed for all matrices": {"speed": 0.125},
        "constant friction": {"fading": False},
        "no look-ahead": {"nesterov": False},
        "no normalising": {"normalize": False},
        "a fit at every step": {"fit_every": 1},
    }.items()
}
METHODS = CONTESTANTS | PAPER_METHODS | ABLATIONS

"""Proximal policy optimisation (Schulman et al., 2017) on the cart and pole of Barto et al."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from benchmarks import tasks
from benchmarks.training import Task

_CARTS, _ROLLOUT, _LONGEST = 16, 32, 1000
_DISCOUNT, _TRACE_DECAY, _CLIP = 0.99, 0.95, 0.2


class _Agent(nn.Module):
    @nn.compact
    def __call__(self, state: jax.Array) -> tuple[jax.Array, jax.Array]:
        def tower(outputs: int, gain: float, name: str) -> jax.Array:
            x = state
            for _ in range(2):
                x = nn.tanh(nn.Dense(64, kernel_init=nn.initializers.orthogonal(2**0.5))(x))
            return nn.Dense(outputs, kernel_init=nn.initializers.orthogonal(gain), name=name)(x)

        return nn.log_softmax(tower(2, 0.01, "policy_head")), tower(1, 1, "value_head")[..., 0]


def _upright(key: jax.Array, carts: int) -> jax.Array:
    return jax.random.uniform(key, (carts, 4), minval=-0.05, maxval=0.05)


def _push(state: jax.Array, action: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The state 0.02 s later, and whether the episode goes on."""
    _, speed, angle, spin = state.T
    sin, cos = jnp.sin(angle), jnp.cos(angle)
    force = (20 * action - 10 + 0.05 * spin**2 * sin) / 1.1
    torque = (9.8 * sin - cos * force) / (2 / 3 - cos**2 / 22)
    state += 0.02 * jnp.stack([speed, force - torque * cos / 22, spin, torque], 1)
    return state, (jnp.abs(state[:, 0]) < 2.4) & (jnp.abs(state[:, 2]) < 0.2095)


def ppo() -> Task:
    """Sixteen steps on each rollout. The score is 1,000 over the mean length of an episode."""
    init, agent = tasks.linen(_Agent(), jnp.zeros(4))

    def act(params: optax.Params, state: jax.Array, key: jax.Array) -> tuple[jax.Array, dict]:
        first, second = jax.random.split(key)
        log_odds, value = agent(params, state)
        action = jax.random.categorical(first, log_odds)
        after, alive = _push(state, action)
        seen = {"state": state, "action": action, "log_odds": log_odds, "value": value}
        return jnp.where(alive[:, None], after, _upright(second, len(state))), seen | {
            "alive": alive
        }

    def play(params: optax.Params, state: jax.Array, key: jax.Array, steps: int) -> tuple:
        return jax.lax.scan(lambda s, k: act(params, s, k), state, jax.random.split(key, steps))

    def collect(params: optax.Params, data: tuple, key: jax.Array) -> tuple:
        state, seen = play(params, data[0], key, _ROLLOUT)

        def look_back(later: tuple, now: dict) -> tuple:
            future = _DISCOUNT * now["alive"] * (later[1] + _TRACE_DECAY * later[0])
            advantage = 1 + future - now["value"]
            return (advantage, now["value"]), advantage

        last = jnp.zeros(_CARTS), agent(params, state)[1]
        seen["advantage"] = jax.lax.scan(look_back, last, seen, reverse=True)[1]
        return state, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), seen)

    def loss(params: optax.Params, seen: dict) -> jax.Array:
        log_odds, value = agent(params, seen["state"])
        change = jnp.take_along_axis(log_odds - seen["log_odds"], seen["action"][:, None], 1)
        ratio, advantage = jnp.exp(change[:, 0]), jax.nn.standardize(seen["advantage"])
        gain = jnp.minimum(ratio * advantage, ratio.clip(1 - _CLIP, 1 + _CLIP) * advantage)
        entropy = -jnp.sum(jnp.exp(log_odds) * log_odds, 1)
        error = value - seen["value"] - seen["advantage"]
        return jnp.mean(error**2 / 4 - gain - 0.01 * entropy)

    def score(params: optax.Params, start: jax.Array) -> jax.Array:
        alive = play(params, start, jax.random.key(0), _LONGEST)[1]["alive"]
        return 1 / jnp.cumprod(alive, 0).mean()

    key = jax.random.key(0)
    first = collect(init(key), (_upright(key, _CARTS),), key)
    return Task(
        first,
        _upright(key, 64),
        init,
        loss,
        score,
        steps=640,
        sample=lambda data, key: tasks.rows(128, data[1], key),
        collect=collect,
        collect_every=16,
    )

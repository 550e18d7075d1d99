"""Models of distributions. A batch carries the noise that its loss needs."""

from collections.abc import Callable

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn import datasets

from benchmarks import data, models, tasks
from benchmarks.tasks import Batch
from benchmarks.training import Task
from benchmarks.zoo.modules import from_equinox


def variational_inference() -> Task:
    """A mean-field Gaussian goes from zero to a distant posterior. The score is the excess KL."""
    rng, size = np.random.default_rng(0), 50
    scales, mixing = 10 ** rng.uniform(-1, 0.5, size), rng.normal(size=(size, 2 * size))
    precision = mixing @ mixing.T / (2 * size) / scales / scales[:, None]
    posterior = jax.device_put((20 * rng.normal(size=size), precision))

    def loss(params: optax.Params, batch: tuple[Batch, jax.Array]) -> jax.Array:
        (mean, precision), noise = batch
        error = params["loc"] + jnp.exp(params["log_scale"]) * noise - mean
        return jnp.sum(error @ precision * error, 1).mean() / 2 - params["log_scale"].sum()

    def score(params: optax.Params, posterior: Batch) -> jax.Array:
        error, precision = params["loc"] - posterior[0], posterior[1]
        log_ratio = 2 * params["log_scale"] + jnp.log(jnp.diag(precision))
        return (error @ precision @ error + jnp.sum(jnp.expm1(log_ratio) - log_ratio)) / 2

    def sample(posterior: Batch, key: jax.Array) -> tuple[Batch, jax.Array]:
        return posterior, jax.random.normal(key, (8, size))

    start = {"loc": jnp.zeros(size), "log_scale": jnp.zeros(size)}
    return Task(posterior, posterior, lambda _: start, loss, score, 2000, sample)


def _with_noise(
    init: Callable, loss: Callable, x: np.ndarray, width: int, batch_size: int, steps: int
) -> Task:
    """A task whose batches are rows of x, each with `width` normal numbers."""

    def sample(x: jax.Array, key: jax.Array, size: int = batch_size) -> Batch:
        first, second = jax.random.split(key)
        return x[jax.random.randint(first, size, 0, len(x))], jax.random.normal(
            second, (size, width)
        )

    held_out = sample(jnp.asarray(x[:2000]), jax.random.key(0), 8000)
    return Task(jnp.asarray(x[2000:]), held_out, init, loss, loss, steps, sample)


class _Vae(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, noise: jax.Array) -> jax.Array:
        mean, log_variance = jnp.split(models.MLP((64, 2 * noise.shape[1]))(x), 2, -1)
        logits = models.MLP((64, x.shape[1]))(mean + jnp.exp(log_variance / 2) * noise)
        divergence = jnp.sum(mean**2 + jnp.expm1(log_variance) - log_variance, 1) / 2
        return jnp.mean(optax.sigmoid_binary_cross_entropy(logits, x).sum(1) + divergence)


def vae() -> Task:
    """A variational autoencoder of digits, scored by its negative evidence bound."""
    x = data.shifted_mnist()[0][:, 2:14, 2:14].reshape(-1, 144)
    init, apply = tasks.linen(_Vae(), x[:1], np.zeros((1, 8)))
    return _with_noise(init, lambda params, batch: apply(params, *batch), x, 8, 64, 1200)


def flow_matching() -> Task:
    """An Equinox MLP learns the velocity that carries noise to a Swiss roll."""
    x = datasets.make_swiss_roll(50_000, noise=0.2, random_state=0)[0][:, ::2] / 5
    init, apply = from_equinox(lambda key: eqx.nn.MLP(10, 2, 64, 3, jax.nn.silu, key=key))

    def loss(params: optax.Params, batch: Batch) -> jax.Array:
        x, noise = batch
        noise, t = noise[:, :2], jax.nn.sigmoid(1 + 1.5 * noise[:, 2:])
        angles = t * jnp.pi / 2 * 2.0 ** jnp.arange(4)
        inputs = jnp.concatenate([t * x + (1 - t) * noise, jnp.sin(angles), jnp.cos(angles)], 1)
        return tasks.squared_error(apply, params, (inputs, x - noise))

    return _with_noise(init, loss, x, 3, 128, 2000)


class _Couplings(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        (kept, moved), log_volume = jnp.split(x, 2, 1), 0
        for layer in range(4):
            hidden = nn.gelu(models.MLP((32, 32), nn.gelu)(kept))
            head = nn.Dense(2, kernel_init=nn.initializers.zeros, name=f"head_{layer}")
            shift, log_scale = jnp.split(head(hidden), 2, 1)
            log_scale = 2 * jnp.tanh(log_scale)
            kept, moved = (moved + shift) * jnp.exp(log_scale), kept
            log_volume += log_scale
        return jnp.mean((kept**2 + moved**2) / 2 - log_volume) + jnp.log(2 * jnp.pi)


def coupling_flow() -> Task:
    """Dinh et al.'s RealNVP on two moons, scored by its negative log-likelihood."""
    x = 2 * datasets.make_moons(50_000, noise=0.1, random_state=0)[0]
    init, apply = tasks.linen(_Couplings(), x[:1])
    return tasks.minibatched(init, lambda p, batch: apply(p, *batch), (x,), 5000, 64, 1000)

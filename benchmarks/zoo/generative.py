"""Models of distributions. A batch carries the noise that its loss needs."""

import functools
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


class _UNet(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, level: jax.Array) -> jax.Array:
        convolution = functools.partial(
            nn.Conv, kernel_size=(3, 3), conv_general_dilated=models.unfolded_convolution
        )
        condition = nn.silu(nn.Dense(16)(level))

        def block(x: jax.Array, width: int, stride: int = 1) -> jax.Array:
            x = nn.GroupNorm(2)(convolution(width, strides=stride)(x))
            return nn.silu(x + nn.Dense(width)(condition)[:, None, None])

        fine = block(x, 8)
        coarse = block(block(fine, 16, 2), 16).repeat(2, 1).repeat(2, 2)
        joined = block(jnp.concatenate([fine, coarse], -1), 8)
        return convolution(1, kernel_init=nn.initializers.zeros, name="head")(joined)


def diffusion() -> Task:
    """A U-Net with group norms, and a head that starts at zero, finds the noise in 8×8 digits."""
    images = 2 * data.shifted_mnist()[0].reshape(-1, 8, 2, 8, 2, 1).mean((2, 4)) - 1
    init, apply = tasks.linen(_UNet(), images[:1], np.zeros((1, 1)))

    def loss(params: optax.Params, batch: Batch) -> jax.Array:
        x, (level, noise) = batch[0], jnp.split(batch[1], [1], 1)
        angle, noise = jnp.arctan(jnp.exp(level - 1))[:, None, None], noise.reshape(x.shape)
        noisy = jnp.cos(angle) * x + jnp.sin(angle) * noise
        return jnp.mean((apply(params, noisy, level) - noise) ** 2)

    return _with_noise(init, loss, images, 65, 8, 600)


def mixture_density() -> Task:
    """Bishop's network, in Equinox, gives the angles of an arm that reach a point."""
    rng = np.random.default_rng(0)
    angles = rng.uniform(-2, 2, (60_000, 2))
    hands = np.exp(1j * angles.cumsum(1)) @ [0.8, 0.5]
    points = np.c_[hands.real, hands.imag] + 0.08 * rng.normal(size=angles.shape)
    init, apply = from_equinox(lambda key: eqx.nn.MLP(2, 25, 48, 2, jnp.tanh, key=key))

    def loss(params: optax.Params, batch: Batch) -> jax.Array:
        logits, means, log_scales = jnp.split(apply(params, batch[0]).reshape(-1, 5, 5), [1, 3], 2)
        each = jax.scipy.stats.norm.logpdf(batch[1][:, None], means, jnp.exp(log_scales)).sum(2)
        return -jax.nn.logsumexp(each + jax.nn.log_softmax(logits[..., 0]), 1).mean()

    def score(params: optax.Params, batch: Batch) -> jax.Array:  # A density's log may be negative.
        return jnp.exp(loss(params, batch))

    return tasks.minibatched(init, loss, (points, angles), 5000, 64, 1500, score)

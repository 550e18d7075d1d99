"""Models of images."""

import functools
import itertools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from sklearn import datasets

from benchmarks import data, models, tasks
from benchmarks.training import Task
from benchmarks.zoo.modules import from_equinox


def _photograph() -> tuple[np.ndarray, np.ndarray]:
    """The places and the greys of 40×40 pixels, all within [-1, 1]."""
    image = datasets.load_sample_image("china.jpg")[50:370, 50:370].mean(-1) / 127.5 - 1
    points = np.stack(np.meshgrid(*[np.linspace(-1, 1, 40)] * 2), -1).reshape(-1, 2)
    return points, image.reshape(40, 8, 40, 8).mean((1, 3)).reshape(-1, 1)


def siren() -> Task:
    """Sitzmann et al.'s sine network fits a photograph, and is scored on all its pixels."""
    frequency, widths = 30, (2, 48, 48, 48, 1)

    def init(key: jax.Array) -> optax.Params:
        layers = []
        for index, shape in enumerate(itertools.pairwise(widths)):
            key, first, second = jax.random.split(key, 3)
            limit = (6 / shape[0]) ** 0.5 / frequency if index else 1 / shape[0]
            w = jax.random.uniform(first, shape, minval=-limit, maxval=limit)
            layers.append((w, jax.random.uniform(second, shape[1:], minval=-1) / shape[0] ** 0.5))
        return layers

    def apply(layers: optax.Params, x: jax.Array) -> jax.Array:
        for w, b in layers[:-1]:
            x = jnp.sin(frequency * (x @ w + b))
        return x @ layers[-1][0] + layers[-1][1]

    loss = functools.partial(tasks.squared_error, apply)
    examples = jax.device_put(_photograph())
    return Task(examples, examples, init, loss, loss, 1000, functools.partial(tasks.rows, 256))


class _ResNet(nn.Module):
    """Its batch normalisation uses the statistics of the batch, on held-out data too."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def layer(x: jax.Array, width: int, stride: int = 1) -> jax.Array:
            convolution = nn.Conv(
                width,
                (3, 3),
                stride,
                use_bias=False,
                kernel_init=nn.initializers.he_normal(),
                conv_general_dilated=models.unfolded_convolution,
            )
            return nn.BatchNorm(use_running_average=False)(convolution(x))

        x = nn.relu(layer(nn.relu(layer(x, 12, 2)), 24, 2))
        x = nn.relu(x + layer(nn.relu(layer(x, 24)), 24))
        return nn.Dense(10, name="head")(x.mean((1, 2)))


def resnet() -> Task:
    """A residual convolutional net with batch normalisation."""
    model, examples = _ResNet(), data.shifted_mnist()
    variables = model.init(jax.random.key(0), examples[0][:1])

    def apply(params: optax.Params, x: jax.Array) -> jax.Array:
        return model.apply({**variables, "params": params}, x, mutable="batch_stats")[0]

    init, loss = (
        tasks.linen(model, examples[0][:1])[0],
        functools.partial(tasks.cross_entropy, apply),
    )
    return tasks.minibatched(init, loss, examples, 2000, 24, 500)


class _VisionTransformer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs, width: int = 32) -> None:
        self.patches = nnx.Linear(16, width, rngs=rngs)
        self.token = nnx.Param(jnp.zeros((1, 1, width)))
        self.position_embedding = nnx.Param(0.02 * jax.random.normal(rngs(), (1, 17, width)))
        self.blocks = nnx.List([_Block(rngs, width) for _ in range(2)])
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.head = nnx.Linear(width, 10, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.patches(x.reshape(-1, 4, 4, 4, 4).swapaxes(2, 3).reshape(-1, 16, 16))
        x = jnp.concatenate([jnp.tile(self.token[...], (len(x), 1, 1)), x], 1)
        x += self.position_embedding[...]
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x[:, 0]))


class _Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs, width: int) -> None:
        self.norms = nnx.List([nnx.LayerNorm(width, rngs=rngs) for _ in range(2)])
        self.attention = nnx.MultiHeadAttention(2, width, decode=False, keep_rngs=False, rngs=rngs)
        self.up = nnx.Linear(width, 2 * width, rngs=rngs)
        self.down = nnx.Linear(2 * width, width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention(self.norms[0](x))
        return x + self.down(nnx.gelu(self.up(self.norms[1](x))))


def vision_transformer() -> Task:
    """Two layers in NNX, with a class token and a head that start at zero."""

    def split(key: jax.Array) -> tuple:
        return nnx.split(_VisionTransformer(nnx.Rngs(key)))

    graph, _ = split(jax.random.key(0))
    loss = functools.partial(tasks.cross_entropy, lambda params, x: nnx.merge(graph, params)(x))
    return tasks.minibatched(lambda key: split(key)[1], loss, data.shifted_mnist(), 2000, 16, 700)


class _Mixer(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.Dense(32)(x.reshape(-1, 4, 4, 4, 4).swapaxes(2, 3).reshape(-1, 16, 16))
        x += models.MLP((32, 16), nn.gelu)(nn.LayerNorm()(x).mT).mT
        x += models.MLP((64, 32), nn.gelu)(nn.LayerNorm()(x))
        return nn.Dense(10, kernel_init=nn.initializers.zeros, name="head")(
            nn.LayerNorm()(x).mean(1)
        )


def mixer() -> Task:
    """One block of Tolstikhin et al.'s MLP-Mixer."""
    return tasks.classifier(_Mixer(), data.shifted_mnist(), 2000, 16, 800)


def wide_classifier() -> Task:
    """One hidden layer of 640 in Equinox, which is long enough to be cut into tiles."""
    images, labels = data.shifted_mnist()
    init, apply = from_equinox(lambda key: eqx.nn.MLP(64, 10, 640, 1, key=key))
    examples = images.reshape(-1, 8, 2, 8, 2).mean((2, 4)).reshape(-1, 64), labels
    return tasks.minibatched(
        init, functools.partial(tasks.cross_entropy, apply), examples, 2000, 64, 400
    )


class _Towers(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        halves = x.reshape(-1, 50, 2, 128)
        upper, lower = (models.MLP((64, 16), nn.gelu)(halves[:, :, side]) for side in (0, 1))
        cosines = optax.cosine_similarity(upper[:, :, None], lower[:, None], epsilon=1e-12)
        logits = jnp.exp(self.param("log_scale", nn.initializers.constant(2.66), ())) * cosines
        matches = nn.log_softmax(logits, 1) + nn.log_softmax(logits, 2)
        return -jnp.diagonal(matches, axis1=1, axis2=2).mean() / 2


def two_towers() -> Task:
    """CLIP's loss, with a learnt temperature, pairs the upper and lower halves of digits."""
    images = data.shifted_mnist()[0]
    init, apply = tasks.linen(_Towers(), images[:50])
    return tasks.minibatched(init, lambda p, batch: apply(p, *batch), (images,), 2000, 50, 800)


class _Grids(nn.Module):
    @nn.compact
    def __call__(self, points: jax.Array) -> jax.Array:
        features = []
        for side in (8, 24):
            grid = self.param(f"embedding_{side}", nn.initializers.uniform(1e-4), (side, side, 2))
            read = functools.partial(
                jax.scipy.ndimage.map_coordinates,
                coordinates=(points.T + 1) * (side - 1) / 2,
                order=1,
            )
            features.append(jax.vmap(read, 2, 1)(grid))
        return models.MLP((32, 32, 1))(jnp.concatenate(features, 1))


def feature_grid() -> Task:
    """Interpolated grids that start near zero, as in Instant NGP, and an MLP fit the photograph."""
    examples = jax.device_put(_photograph())
    init, apply = tasks.linen(_Grids(), examples[0][:1])
    loss = functools.partial(tasks.squared_error, apply)
    return Task(examples, examples, init, loss, loss, 1000, functools.partial(tasks.rows, 256))


def splats() -> Task:
    """The places, widths and greys of 128 Gaussians, with no network, fit the photograph."""

    def init(key: jax.Array) -> optax.Params:
        centres = jax.random.uniform(key, (128, 2), minval=-1)
        return {"centres": centres, "log_widths": jnp.full((128, 2), -2.0), "greys": jnp.zeros(128)}

    def apply(params: optax.Params, points: jax.Array) -> jax.Array:
        offsets = (points[:, None] - params["centres"]) / jnp.exp(params["log_widths"])
        return jnp.exp(-jnp.sum(offsets**2, -1) / 2) @ params["greys"][:, None]

    loss = functools.partial(tasks.squared_error, apply)
    examples = jax.device_put(_photograph())
    return Task(examples, examples, init, loss, loss, 1000, functools.partial(tasks.rows, 128))

"""The Flax models that every experiment trains."""

from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp


class MLP(nn.Module):
    """Dense layers of the given widths, the last one linear."""

    widths: Sequence[int]
    activation: Callable[[jax.Array], jax.Array] = nn.relu
    pytorch_init: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for index, width in enumerate(self.widths):
            if index:
                x = self.activation(x)
            layer = _pytorch_dense(x.shape[-1], width) if self.pytorch_init else nn.Dense(width)
            x = layer(x)
        return x


def _pytorch_dense(fan_in: int, width: int) -> nn.Dense:
    def uniform(key: jax.Array, shape: Sequence[int], dtype: type) -> jax.Array:
        return jax.random.uniform(key, shape, dtype, -1, 1) / fan_in**0.5

    return nn.Dense(width, kernel_init=uniform, bias_init=uniform)


def _unfolded_convolution(
    x: jax.Array, kernel: jax.Array, strides: Sequence[int], *args: object, **kwargs: object
) -> jax.Array:
    """A one-dimensional convolution as a product: XLA's own is far slower on a CPU."""
    size, length = len(kernel), x.shape[1]
    x = jnp.pad(x, ((0, 0), (size // 2, size // 2), (0, 0)))
    patches = jnp.concatenate([x[:, i : i + length : strides[0]] for i in range(size)], -1)
    return patches @ kernel.reshape(patches.shape[-1], -1)


class CNN(nn.Module):
    """Three strided one-dimensional convolutions and a linear classifier."""

    width: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x[..., None]
        for kernel_size in (5, 3, 3):
            conv = nn.Conv(self.width, kernel_size, 2, conv_general_dilated=_unfolded_convolution)
            x = nn.relu(conv(x))
        return nn.Dense(10)(x.reshape(len(x), -1))


class Transformer(nn.Module):
    """A pre-norm causal transformer on Flax's own attention."""

    vocabulary: int
    width: int
    layers: int
    heads: int
    tie_head: bool = False

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        embed = nn.Embed(self.vocabulary, self.width)
        x = embed(tokens) + nn.Embed(tokens.shape[-1], self.width).embedding
        mask = nn.make_causal_mask(tokens)
        for _ in range(self.layers):
            x += nn.MultiHeadDotProductAttention(self.heads)(nn.LayerNorm()(x), mask=mask)
            x += MLP((4 * self.width, self.width))(nn.LayerNorm()(x))
        x = nn.LayerNorm()(x)
        return embed.attend(x) if self.tie_head else nn.Dense(self.vocabulary, name="head")(x)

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


def unfolded_convolution(
    x: jax.Array, kernel: jax.Array, strides: Sequence[int], *args: object, **kwargs: object
) -> jax.Array:
    """A padded 3×3 convolution as a product: in a loop, XLA's own is far slower on a CPU."""
    (_, height, width, _), padded = x.shape, jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    shifts = [
        padded[:, i : i + height : strides[0], j : j + width : strides[1]]
        for i in range(3)
        for j in range(3)
    ]
    return jnp.concatenate(shifts, -1) @ kernel.reshape(-1, kernel.shape[-1])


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

"""The last two layers of all-MiniLM-L6-v2 (Wang et al.; Reimers et al.) learn the mood of words.

The held-out words are new, so only what the model knew before can help with them.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from benchmarks import data, tasks
from benchmarks.training import Task

_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_WIDTH, _HEADS, _TOKENS = 384, 12, 4
_FROZEN, _TRAINED = range(4), range(4, 6)
Weights = dict[str, jax.Array]


def _norm(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    scale, bias = (weights[f"{name}.LayerNorm.{part}"] for part in ("weight", "bias"))
    return scale * jax.nn.standardize(x, epsilon=1e-12) + bias


def _encode(weights: Weights, layers: range, x: jax.Array, present: jax.Array) -> jax.Array:
    def linear(name: str, x: jax.Array) -> jax.Array:
        y = x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]
        if f"{name}.lora_A" in weights:
            y += 2 * (x @ weights[f"{name}.lora_A"].T) @ weights[f"{name}.lora_B"].T
        return y

    for at in (f"encoder.layer.{layer}" for layer in layers):
        q, k, v = (
            linear(f"{at}.attention.self.{part}", x).reshape(len(x), _TOKENS, _HEADS, -1)
            for part in ("query", "key", "value")
        )
        mixed = jax.nn.dot_product_attention(q, k, v, mask=present[:, None, None]).reshape(x.shape)
        x += linear(f"{at}.attention.output.dense", mixed)
        x = _norm(weights, f"{at}.attention.output", x)
        hidden = jax.nn.gelu(linear(f"{at}.intermediate.dense", x), approximate=False)
        x = _norm(weights, f"{at}.output", x + linear(f"{at}.output.dense", hidden))
    return x


@functools.cache
def _weights_and_examples() -> tuple[Weights, tuple]:
    """The layers that train, and for each short word their input and its mood."""
    weights = load_file(hf_hub_download(_MODEL, "model.safetensors"))
    tokenizer = Tokenizer.from_file(hf_hub_download(_MODEL, "tokenizer.json"))
    words, moods = data.word_moods()
    ids = np.array([[*tokenizer.encode(word).ids, 0, 0][: _TOKENS + 1] for word in words])
    ids, moods = ids[ids[:, -1] == 0, :-1], moods[ids[:, -1] == 0]
    word, position, kind = (
        weights[f"embeddings.{table}_embeddings.weight"]
        for table in ("word", "position", "token_type")
    )
    x = _norm(weights, "embeddings", word[ids] + position[:_TOKENS] + kind[0])
    prefixes = tuple(f"encoder.layer.{layer}." for layer in _TRAINED)
    trained = {name: w for name, w in weights.items() if name.startswith(prefixes)}
    return trained, (_encode(weights, _FROZEN, x, ids > 0), ids > 0, moods)


def _task(trainable: Callable[[Weights, jax.Array], Weights], steps: int) -> Task:
    weights, examples = _weights_and_examples()

    def init(key: jax.Array) -> Weights:
        head = {
            "head.weight": 0.02 * jax.random.normal(key, (1, _WIDTH)),
            "head.bias": jnp.zeros(1),
        }
        return trainable(weights, key) | head

    def loss(params: optax.Params, batch: tuple) -> jax.Array:
        x, present, moods = batch
        pooled = _encode(weights | params, _TRAINED, x, present).mean(1, where=present[..., None])
        return jnp.mean((pooled @ params["head.weight"][0] + params["head.bias"] - moods) ** 2)

    return tasks.minibatched(init, loss, examples, 800, 16, steps)


def fine_tuning() -> Task:
    """Every weight of the two layers trains, and a new head."""
    return _task(lambda weights, _: jax.tree.map(jnp.asarray, weights), 100)


def lora() -> Task:
    """Adapters of rank 8 on the queries and values (Hu et al., 2021), and a new head."""

    def adapters(_: Weights, key: jax.Array) -> Weights:
        names = [
            f"encoder.layer.{n}.attention.self.{p}" for n in _TRAINED for p in ("query", "value")
        ]
        firsts = jax.random.uniform(key, (len(names), 8, _WIDTH), minval=-1) / _WIDTH**0.5
        return {f"{name}.lora_A": a for name, a in zip(names, firsts, strict=True)} | {
            f"{name}.lora_B": jnp.zeros((_WIDTH, 8)) for name in names
        }

    return _task(adapters, 200)

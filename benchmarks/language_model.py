"""A transformer that reads Python's own library, so that a run of real size needs no download."""

import collections
import re
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks import models
from benchmarks.race.methods import UNTUNED, Setting
from benchmarks.training import Task

_BYTES = 256
_RATE_FACTOR, _MOST_RATES = 2.5, 5
_HELD_OUT_TOKENS = 32_768
_TOKEN = re.compile(rb"\n *| ?[A-Za-z]+|[^\n]")
_NOT_THE_LIBRARY = {"test", "tests", "site-packages", "dist-packages", "encodings"}

# The momentum and weight decay that each method's authors advise, and the rate to search from.
PEERS = {"adamw": Setting(0.003, 1 / 9, 0.1), "muon": Setting(0.01, 1 / 19, 0.1)}


class Size(NamedTuple):
    """A model and its budget."""

    vocabulary: int
    width: int
    layers: int
    context: int
    batch_size: int
    steps: int


def _tokens(vocabulary: int, files: int | None) -> np.ndarray:
    """The commonest words are tokens, and the rest are spelt in bytes."""
    root = Path(sysconfig.get_path("stdlib"))
    paths = [
        path
        for path in sorted(root.rglob("*.py"))
        if not _NOT_THE_LIBRARY & set(path.relative_to(root).parts)
    ]
    words = _TOKEN.findall(b"".join(path.read_bytes() for path in paths[:files]))
    common = collections.Counter(w for w in words if len(w) > 1).most_common(vocabulary - _BYTES)
    index = {word: (_BYTES + place,) for place, (word, _) in enumerate(common)}
    return np.fromiter((token for word in words for token in index.get(word, word)), np.int32)


def task(size: Size, files: int | None = None) -> Task:
    """Predicts each next token, and is scored on windows that training never draws."""
    text, length = _tokens(size.vocabulary, files), size.context + 1
    windows = text[: len(text) // length * length].reshape(-1, length)
    windows = np.random.default_rng(0).permutation(windows)
    held_out = min(_HELD_OUT_TOKENS // size.context, len(windows) // 10)
    model = models.Transformer(size.vocabulary, size.width, size.layers, max(size.width // 64, 1))

    def init(key: jax.Array) -> optax.Params:
        return model.init(key, jnp.zeros((1, size.context), int))["params"]

    def loss(params: optax.Params, batch: jax.Array) -> jax.Array:
        logits = model.apply({"params": params}, batch[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    def sample(windows: jax.Array, key: jax.Array) -> jax.Array:
        return windows[jax.random.randint(key, size.batch_size, 0, len(windows))]

    parts = jax.device_put((windows[held_out:], windows[:held_out]))
    return Task(*parts, init, loss, loss, size.steps, sample)


Score = Callable[[str, Setting, int], float]


def bracket(score: Score, method: str, steps: int) -> dict[float, float]:
    """A peer's loss by its rate, for as many rates as it takes to pass the best on both sides."""
    start, losses = PEERS[method], {}
    wanted = [0]
    while wanted and len(losses) < _MOST_RATES:
        setting = start._replace(rate=start.rate * _RATE_FACTOR ** wanted[0])
        losses[wanted[0]] = score(method, setting, steps)
        best = min(losses, key=losses.__getitem__)
        wanted = [power for power in (best + 1, best - 1) if power not in losses]
    return {start.rate * _RATE_FACTOR**power: losses[power] for power in sorted(losses)}


def race(score: Score, steps: int) -> list[dict[str, str]]:
    """Each peer at a few rates, and untuned KSGD with the same steps and with half."""
    found = [
        (method, f"{rate:.2g}", steps, loss)
        for method in PEERS
        for rate, loss in bracket(score, method, steps).items()
    ]
    for budget in (steps, steps // 2):
        found.append(("ksgd", "untuned", budget, score("ksgd-default", UNTUNED, budget)))
    return [
        {"optimizer": method, "rate": rate, "steps": f"{budget:,}", "held-out loss": f"{loss:.3f}"}
        for method, rate, budget, loss in found
    ]

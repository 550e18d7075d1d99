"""A transformer that reads Python's own library, so that a run of real size needs no download."""

import collections
import functools
import re
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import models, tasks
from benchmarks.harness import search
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
    examples = windows[:, :-1], windows[:, 1:]
    return tasks.classifier(model, examples, held_out, size.batch_size, size.steps)


Score = Callable[[str, Setting, int], float]


def race(score: Score, steps: int) -> list[dict[str, str]]:
    """Each peer at a few rates, and untuned KSGD with the same steps and with half."""
    found = []
    for method, start in PEERS.items():
        loss_at = functools.partial(score, method, steps=steps)
        losses = search.bracket_rate(loss_at, start, _RATE_FACTOR, _MOST_RATES)
        found += [(method, f"{rate:.2g}", steps, loss) for rate, loss in losses.items()]
    for budget in (steps, steps // 2):
        found.append(("ksgd", "untuned", budget, score("ksgd-default", UNTUNED, budget)))
    return [
        {"optimizer": method, "rate": rate, "steps": f"{budget:,}", "held-out loss": f"{loss:.3f}"}
        for method, rate, budget, loss in found
    ]

"""Untuned KSGD on a language model of five million parameters.

Each run takes about 15 minutes of one core.
"""

import functools

from benchmarks import language_model
from benchmarks.harness import tables
from benchmarks.harness.store import Store
from benchmarks.race import runs
from benchmarks.race.methods import Setting

STORE = Store("real_size", ("method", "rate", "steps"))
SIZE = language_model.Size(5248, width=256, layers=3, context=64, batch_size=64, steps=500)
_task = functools.cache(functools.partial(language_model.task, SIZE))


def score(method: str, setting: Setting, steps: int) -> float:
    """The held-out loss of one run."""
    key = method, f"{setting.rate:.2g}", steps
    return STORE.score(key, lambda: runs.train_and_score(_task(), method, setting, steps, seed=1))


if __name__ == "__main__":
    STORE.forget_if_asked(__doc__)
    tables.publish("race.md", "real size", tables.table(language_model.race(score, SIZE.steps)))

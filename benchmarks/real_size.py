"""`python -m benchmarks.real_size`: untuned KSGD on a language model of five million parameters.

It makes the runs that `benchmarks/results` lacks. Each takes about 15 minutes of one core.
"""

import functools
import json
from pathlib import Path

from benchmarks import language_model, measuring
from benchmarks.race import runs
from benchmarks.race.methods import Setting

FILE = Path(__file__).parent / "results" / "real_size.json"
SIZE = language_model.Size(5248, width=256, layers=3, context=64, batch_size=64, steps=500)
_task = functools.cache(functools.partial(language_model.task, SIZE))


def _saved() -> dict[str, float]:
    return json.loads(FILE.read_text()) if FILE.exists() else {}


def score(method: str, setting: Setting, steps: int) -> float:
    """The held-out loss of one run, from the file if it is there."""
    key = f"{method}, {setting.rate:.2g}, {steps}"
    if key not in _saved():
        loss = round(runs.train_and_score(_task(), method, setting, steps, seed=1), 4)
        FILE.write_text(json.dumps(_saved() | {key: loss}, indent=1, sort_keys=True) + "\n")
    return _saved()[key]


if __name__ == "__main__":
    rows = language_model.race(score, SIZE.steps)
    measuring.publish("race.md", "real size", measuring.table(rows))

"""Two Flax models, trained with symoptax and with tuned Adam. `make demo` runs this."""

import functools

import jax
import matplotlib.pyplot as plt
import numpy as np
from tqdm import tqdm

from benchmarks import tasks, training
from benchmarks.harness import search, tables
from benchmarks.race.methods import METHODS, Setting

LABELS = {
    "adamw": "Adam, tuned",
    "psgd": "PSGD, tuned",
    "esgd": "ESGD, tuned",
    "ksgd": "KSGD, tuned",
    "ksgd-default": "KSGD, untuned",
}


@functools.partial(jax.jit, static_argnums=1)
def train(task: training.Task, method: str, setting: Setting, seed: int) -> tuple[jax.Array, ...]:
    """The loss at each step, and then on all the training data and on the held-out data."""
    optimizer = METHODS[method].build(setting, task.steps)
    params, losses, _ = training.train_with_curves(task, optimizer, jax.random.key(seed))
    return losses, task.loss(params, task.data), task.score(params, task.held_out)


def best_run(task: training.Task, method: str) -> tuple[Setting, tuple[jax.Array, ...]]:
    """Every tuned method gets the same search of its rate, and is then run on a fresh seed."""
    setting = Setting(METHODS[method].rate or 0.0, 0.1, 0.0)
    if setting.rate:
        setting = search.tune(lambda s: train(task, method, s, 0)[2], setting, 8, axes=1).setting
    return setting, train(task, method, setting, 1)


def main() -> None:
    """Prints the table and saves the plot."""
    problems = {"digits": tasks.digits(), "moons": tasks.paper(size=2000, steps=100)}
    figure, axes = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    panels, rows = dict(zip(problems, axes, strict=True)), []
    for name, method in tqdm([(n, m) for n in problems for m in LABELS], "training"):
        setting, (losses, final, held_out) = best_run(problems[name], method)
        window = 1 if problems[name].full_batch else 10
        smooth = np.convolve(losses, np.ones(window) / window, "valid")
        panels[name].semilogy(np.arange(window, len(losses) + 1), smooth, label=LABELS[method])
        panels[name].set(title=name, xlabel="step", ylabel="training loss")
        rows.append(
            {
                "task": name,
                "optimizer": LABELS[method],
                "rate": f"{setting.rate:g}" if setting.rate else None,
                "training loss": f"{final:.4f}",
                "held-out loss": None if problems[name].full_batch else f"{held_out:.4f}",
            }
        )
    axes[0].legend()
    figure.savefig("demo.png", dpi=120)
    print(tables.table(rows), "\nThe loss curves are in demo.png.", sep="\n")


if __name__ == "__main__":
    main()

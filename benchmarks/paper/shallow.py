"""Sections 4.2 and 4.5 and appendix B.3: sweeps of a two-layer net, each one compiled program."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import tqdm

import symoptax
from benchmarks import tasks, training
from benchmarks.harness import search, tables
from benchmarks.race import protocol
from benchmarks.race.methods import METHODS, Setting

SEEDS = np.array(protocol.PAPER_SEEDS)
TUNED = ("adamw", "sgd", "psgd", "esgd", "svrg_cm", "ksgd")
METRICS = ("loss", "accuracy", "improvement", "gradient std / mean")
GRID = list(itertools.product((0.5, 1.0, 1.5, 2.0), (0.3, 0.5, 0.7, 1.0), (2.0, 3.0, 5.0, 10.0)))

Build = Callable[[Setting, int], optax.GradientTransformation]


@functools.partial(jax.jit, static_argnames="build")
def sweep(task: training.Task, build: Build, setting: Setting, seeds: jax.Array) -> jax.Array:
    """The paper's four metrics for each seed. On a CPU `vmap` is no quicker than this loop."""

    def metrics(seed: jax.Array) -> jax.Array:
        optimizer, key = build(setting, task.steps), jax.random.key(seed)
        params, losses, norms = training.train_with_curves(task, optimizer, key)
        x, y = task.data
        accuracy = jnp.mean(tasks.paper_model(2).apply({"params": params}, x).argmax(1) == y)
        return jnp.array(
            [losses[-1], accuracy, 1 - losses[-1] / losses[0], norms.std() / norms.mean()]
        )

    return jax.lax.map(metrics, seeds)


def tuned(task: training.Task, build: Build, rate: float) -> np.ndarray:
    """The metrics at the best rate that a search from `rate` finds."""

    def score(setting: Setting) -> float:
        return sweep(task, build, setting, np.zeros(1, int))[0, 0]

    start = Setting(rate, 0.1, 0.0)
    return np.asarray(sweep(task, build, search.tune(score, start, 10, axes=1).setting, SEEDS))


def spread(values: Any) -> str:
    """The mean and the standard deviation over seeds."""
    if not np.isfinite(values).all():
        return f"diverged on {np.sum(~np.isfinite(values))} of {len(values)}"
    return f"{np.mean(values):.4f} ± {np.std(values, ddof=1):.4f}"


def _row(name: str, source: str, metrics: np.ndarray) -> dict[str, str]:
    cells = map(spread, metrics.T) if metrics.ndim == 2 else map(str, metrics)
    return {"method": name, "source": source} | dict(zip(METRICS, cells, strict=True))


def section_4_2() -> str:
    """PSGD, Adam and SGD on moons."""
    task, rows = tasks.paper(size=2000, steps=100), []
    for name, setting, printed in (
        ("psgd", Setting(1.0, 0.5, 5.0), (0.2054, 0.9220, 0.690, 1.843)),
        ("adam", Setting(0.001, 0.0, 0.0), (0.3237, 0.8685, 0.511, 0.685)),
        ("sgd", Setting(0.1, 0.0, 0.0), (0.3166, 0.8650, 0.522, 1.677)),
    ):
        ours = np.asarray(sweep(task, METHODS[f"paper-{name}"].build, setting, SEEDS))
        rows += [_row(name, "the paper", np.array(printed)), _row(name, "its conditions", ours)]
    rows += [
        _row(method, "tuned", tuned(task, *METHODS[method][:2])) for method in tqdm(TUNED, "4.2")
    ]
    return tables.table(rows)


def section_4_5() -> str:
    """The variants of SG-Symp, as defined and at a tuned rate."""
    task, rows = tasks.paper(size=2000, steps=100), []
    variants = {"sg_symp": (0.1, 0.3236), "sg_symp_adapt": (1.0, 0.3036)}
    variants |= {"sg_symp_adv": (1.0, 0.3077), "sg_symp_warm": (0.1, 0.4460)}
    losses = {}
    for name, (rate, _) in tqdm(variants.items(), "4.5"):

        def build(s: Setting, steps: int, name: str = name) -> optax.GradientTransformation:
            return getattr(symoptax, name)(s.rate)

        start = Setting(rate, 0.0, 0.0)
        losses[name] = sweep(task, build, start, SEEDS)[:, 0], tuned(task, build, rate)[:, 0]
    ranking = sorted(losses, key=lambda name: losses[name][0].mean())
    for name, (ours, best) in losses.items():
        gains = 1 - variants[name][1] / 0.3236, 1 - ours.mean() / losses["sg_symp"][0].mean()
        rows.append(
            {
                "variant": name,
                "the paper": f"{variants[name][1]:.4f}",
                "its conditions": spread(ours),
                "gain on the original: paper, ours": "{:+.1%}, {:+.1%}".format(*gains),
                "our rank": str(ranking.index(name) + 1),
                "tuned rate": spread(best),
            }
        )
    return tables.table(rows)


def sensitivity(seeds: np.ndarray = SEEDS, progress: bool = True) -> np.ndarray:
    """The metrics at each point of `GRID` and each seed."""
    task, build = tasks.paper("appendix", size=2000), METHODS["paper-psgd"].build
    return np.array(
        [
            sweep(task, build, Setting(*point), seeds)
            for point in tqdm(GRID, "B.3", disable=not progress)
        ]
    )


def appendix_b_3() -> str:
    """Where the defaults rank among the 64 settings. The paper prints no result for this grid."""
    results, task = sensitivity(), tasks.paper("appendix", size=2000)
    order = list(np.argsort(results[..., 0].mean(1)))
    shown = {"best": order[0], "default": GRID.index((1.0, 0.5, 5.0)), "worst": order[-1]}
    rows = [
        _row(f"psgd {GRID[i]}", f"{name}: rank {order.index(i) + 1} of 64", results[i])
        for name, i in shown.items()
    ]
    return tables.table(
        rows + [_row(method, "tuned", tuned(task, *METHODS[method][:2])) for method in TUNED]
    )

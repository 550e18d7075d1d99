"""The race's tables and plot, made from the saved results."""

import math
from collections.abc import Callable, Iterable
from statistics import geometric_mean

import matplotlib.pyplot as plt
import numpy as np

from benchmarks import zoo
from benchmarks.harness import tables
from benchmarks.race import clock, protocol, runs
from benchmarks.race.methods import CONTESTANTS

PARTS = {"set aside": zoo.SET_ASIDE, "development": zoo.DEVELOPMENT}
_PEERS = ("adamw", "muon", "soap")
_LABELS = {"adamw": "AdamW", "muon": "Muon", "soap": "SOAP", "ksgd": "KSGD"}
_LABELS |= {"ksgd-default": "KSGD, untuned", "schedule-free": "schedule-free", "prodigy": "Prodigy"}


def _steps(workload: str, method: str) -> float:
    """A method that never reaches the target counts as needing twice the largest budget."""
    steps = protocol.entry(workload, method).steps
    return steps if math.isfinite(steps) else 2 * protocol.largest_budget(workload)


def _is_behind(workload: str) -> bool:
    return protocol.final_score(workload, "ksgd-default") > protocol.final_score(workload, "adamw")


def _mean_lead(cost: Callable, workloads: Iterable[str], ours: str, peers: tuple) -> str:
    leads = [min(cost(w, peer) for peer in peers) / cost(w, ours) for w in workloads]
    return f"{geometric_mean(leads):.2f}×"


def headline(part: str) -> str:
    """KSGD's leads in steps and in time, as geometric means."""
    rows = []
    for ours, label in {"ksgd-default": "untuned", "ksgd": "tuned"}.items():
        row = {"KSGD": label}
        for against, peers in {"AdamW": _PEERS[:1], "the best peer": _PEERS}.items():
            row[f"fewer steps than {against}"] = _mean_lead(_steps, PARTS[part], ours, peers)
        # There is a time only where the target was reached.
        reached = [workload for workload in PARTS[part] if ours in clock.times(workload)]
        for against, peers in {"AdamW": _PEERS[:1], "the best peer": _PEERS}.items():
            row[f"sooner than {against}"] = _mean_lead(
                lambda w, method: clock.times(w).get(method, math.inf), reached, ours, peers
            )
        rows.append(row | {"reaches the target on": f"{len(reached)} of {len(PARTS[part])}"})
    return tables.table(rows)


def scores(part: str) -> str:
    """Untuned KSGD beside tuned AdamW, with the full budget."""
    return tables.table(
        [
            {
                "workload": workload,
                "steps": f"{runs.task(workload).steps:,}",
                "tuned AdamW": f"{protocol.final_score(workload, 'adamw'):.4g}",
                "untuned KSGD": f"{protocol.final_score(workload, 'ksgd-default'):.4g}"
                + " (behind)" * _is_behind(workload),
            }
            for workload in PARTS[part]
        ]
    )


def details(part: str) -> str:
    """Every method's steps and seconds to the target."""

    def cell(workload: str, method: str) -> str:
        entry = protocol.entry(workload, method)
        text = "never"
        if math.isfinite(entry.steps):
            text = f"{math.ceil(entry.steps):,}"
        if method in clock.times(workload):
            text += f" / {clock.times(workload)[method]:.2g} s"
        return (
            text
            + "\\*" * (not entry.tuned.bracketed)
            + f" ({entry.failures} failed)" * bool(entry.failures)
        )

    rows = [{"workload": w} | {_LABELS[m]: cell(w, m) for m in CONTESTANTS} for w in PARTS[part]]
    return f"{tables.table(rows)}\n\n{clock.STORE.machines()}"


def plot() -> None:
    """Each method's lead in steps over AdamW, on the workloads that were set aside."""
    figure, axis = plt.subplots(figsize=(8, 4), layout="constrained")
    names = list(zoo.SET_ASIDE)
    styles = {"muon": "s0.7", "soap": "^0.45", "ksgd": "oC9", "ksgd-default": "oC0"}
    for index, (method, style) in enumerate(styles.items()):
        leads = [_steps(workload, "adamw") / _steps(workload, method) for workload in names]
        places = np.arange(len(names)) + 0.14 * (index - 1.5)
        axis.scatter(leads, places, marker=style[0], color=style[1:], label=_LABELS[method])
    axis.axvline(1, color="k", linewidth=0.8)
    axis.set_xscale("log", base=2)
    axis.xaxis.set_major_formatter("{x:g}×")
    axis.set_yticks(range(len(names)), names)
    axis.set(xlabel="fewer steps than tuned AdamW", title="Workloads that were set aside")
    axis.invert_yaxis()
    axis.grid(axis="y", color="0.92")
    axis.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(styles), frameon=False)
    figure.savefig(tables.DOCS / "race.png", dpi=110)

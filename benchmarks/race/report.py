"""The race's tables and plot, made from the saved results."""

import math
from statistics import geometric_mean
from typing import Any

import matplotlib.pyplot as plt

from benchmarks import measuring
from benchmarks.race import protocol
from benchmarks.race.methods import ABLATIONS
from benchmarks.race.protocol import WORKLOADS

_OURS = ("ksgd", "ksgd-default")


def headline(times: dict[str, Any]) -> str:
    """KSGD's speed-ups in wall time."""
    rows, leads = [], []
    for workload in WORKLOADS:
        seconds = {method: result["seconds"] for method, result in times[workload].items()}
        peer = min((method for method in seconds if method not in _OURS), key=seconds.get)
        leads.append([seconds[other] / seconds["ksgd"] for other in ("adamw", peer)])
        rows.append((workload, *leads[-1], peer))
    rows.append(("geometric mean", *map(geometric_mean, zip(*leads, strict=True)), ""))
    return measuring.table(
        [
            {
                "workload": w,
                "sooner than AdamW": f"{a:.2f}×",
                "than the best peer": f"{p:.2f}×",
                "which is": name,
            }
            for w, a, p, name in rows
        ]
    )


def details(times: dict[str, Any]) -> str:
    """Every method's steps, time and setting."""
    parts = []
    for workload in WORKLOADS:
        rows = []
        for method in protocol.entrants(workload):
            entry, timed = protocol.entry(workload, method), times[workload].get(method)
            rate, friction, decay = entry.tuned.setting
            missed = f"never: {min(entry.curve.values()):.3g}"
            rows.append(
                {
                    "method": method,
                    "steps": f"{math.ceil(entry.steps):,}" if timed else missed,
                    "seconds": timed and f"{timed['seconds']:.2f}",
                    "compile, s": timed and f"{timed['compile']:.1f}",
                    "rate, friction, decay": f"{rate:g}, {friction:g}, {decay:g}" if rate else None,
                    "on an edge": "" if entry.tuned.bracketed else "yes",
                }
            )
        parts += [f"**{workload}**, target {protocol.target(workload):.4g}", measuring.table(rows)]
    return "\n\n".join([*parts, times["machine"]])


def defaults() -> str:
    """Untuned KSGD beside tuned AdamW."""

    def cell(workload: str, scale: float) -> str:
        ours, theirs = protocol.defaults_and_adamw(workload, scale)
        return f"{ours:.4g} / {theirs:.4g}" + ("" if ours < theirs else " (loses)")

    return measuring.table(
        [
            {"KSGD / AdamW": w} | {f"width ×{s:g}": cell(w, s) for s in (0.5, 1, 4)}
            for w in WORKLOADS
        ]
    )


def ablations() -> str:
    """The score with each part left out, on the workloads that guided the design."""
    return measuring.table(
        [
            {"variant": method} | {w: f"{protocol.ablation(w, method):.4g}" for w in WORKLOADS[:3]}
            for method in ("ksgd", *ABLATIONS)
        ]
    )


def plot(times: dict[str, Any]) -> None:
    """One panel of bars for each workload."""
    figure, axes = plt.subplots(1, len(WORKLOADS), figsize=(12, 3.2), layout="constrained")
    for axis, workload in zip(axes, WORKLOADS, strict=True):
        ranked = sorted(((r["seconds"], m) for m, r in times[workload].items()), reverse=True)
        seconds, methods = zip(*ranked, strict=True)
        bars = axis.barh(methods, seconds, color=["C0" if m in _OURS else "0.7" for m in methods])
        axis.bar_label(bars, fmt="%.2f", padding=2)
        axis.set(title=workload, xlabel="seconds", xlim=(0, 1.25 * seconds[0]))
        axis.spines[["top", "right"]].set_visible(False)
    figure.suptitle(
        "Training time to the score of tuned AdamW, on two CPU cores, without compilation"
    )
    figure.savefig(measuring.DOCS / "race.png", dpi=110)

"""The manual's one kind of plot: a row for each problem, and a dot for each method's ratio."""

from collections.abc import Mapping

import matplotlib.pyplot as plt
import numpy as np
from matplotlib import ticker

from benchmarks.harness.tables import DOCS

Ratios = Mapping[str, Mapping[str, float]]
# Okabe and Ito's colours, which the colour-blind can tell apart, and then greys for the peers.
_STYLES = [("o", "#0072b2"), ("D", "#e69f00"), ("s", "#009e73"), ("^", "#cc79a7")]
_STYLES += [("v", "0.35"), ("P", "0.65"), ("X", "#d55e00"), ("*", "#56b4e9")]


def _panel(axis: plt.Axes, ratios: Ratios, methods: list[str], failure: str) -> None:
    known = [1, *(x for row in ratios.values() for x in row.values() if 0 < x < np.inf)]
    low, high = min(known) / 1.15, max(known) * 1.15
    margin = (high / low) ** 0.08
    for index, method in enumerate(methods):
        values = np.array([row.get(method, np.nan) for row in ratios.values()], float)
        places = np.arange(len(ratios)) + 0.6 * ((index + 0.5) / len(methods) - 0.5)
        marker, colour = _STYLES[index]
        shown = values.clip(low / margin, high * margin)
        axis.scatter(shown, places, 24, colour, marker=marker, label=method, zorder=3)
    limits = [low, high]
    for side, (failed, edge, power) in enumerate([(0, low, -1), (np.inf, high, 1)]):
        if any(failed in row.values() for row in ratios.values()):
            limits[side] = edge * margin ** (2 * power)
            axis.axvspan(edge, limits[side], color="0.9", linewidth=0)
            axis.text(edge * margin**power, -0.55, failure, ha="center", va="bottom", size=8)
    axis.axvline(1, color="k", linewidth=0.8)
    axis.set_xscale("log", base=2)
    axis.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:.3g}×"))
    axis.set_yticks(range(len(ratios)), list(ratios))
    axis.set_yticks(np.arange(len(ratios) - 1) + 0.5, minor=True)
    axis.set(xlim=limits, ylim=(len(ratios) - 0.5, -0.5))
    axis.grid(axis="y", which="minor", color="0.9")
    axis.tick_params(axis="y", which="both", length=0)
    axis.spines[["top", "right", "left"]].set_visible(False)


def dots(file: str, label: str, panels: Mapping[str, Ratios], failure: str = "never") -> None:
    """Saves `docs/<file>`, with `panels[title][row][method]` on a logarithmic axis.

    The panels stand side by side. A ratio of zero or infinity goes in a band named `failure`.
    """
    methods = list({m: None for ratios in panels.values() for row in ratios.values() for m in row})
    size = 9, 1.4 + 0.33 * max(map(len, panels.values()))
    figure, axes = plt.subplots(1, len(panels), figsize=size, layout="constrained", squeeze=False)
    for axis, (title, ratios) in zip(axes[0], panels.items(), strict=True):
        _panel(axis, ratios, methods, failure)
        axis.set_xlabel(label)
        axis.set_title(title, size=11, pad=14)
    legend = axes[0, 0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=len(methods), frameon=False)
    figure.savefig(DOCS / file, dpi=100)
    plt.close(figure)

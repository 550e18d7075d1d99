"""The manual's one kind of plot: a row for each problem, and a dot for each method's ratio."""

from collections.abc import Mapping
from fractions import Fraction

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.harness.tables import DOCS

Ratios = Mapping[str, Mapping[str, float]]
# Okabe and Ito's colours, which the colour-blind can tell apart.
_STYLES = [("o", "#0072b2"), ("D", "#e69f00"), ("s", "#009e73"), ("^", "#cc79a7")]
_STYLES += [("v", "#d55e00"), ("P", "0.5")]


def _mark_ratios(axis: plt.Axes, values: np.ndarray) -> float:
    """Draws a logarithmic axis, and returns where on it a ratio of zero goes."""
    low, high = values[values > 0].min(initial=0.8), values[values > 0].max(initial=2)
    powers = np.arange(np.ceil(np.log2(low)), np.log2(high) + 0.4)
    powers = powers[powers % 2 == 0] if len(powers) > 7 else powers
    axis.set_xscale("log", base=2)
    axis.set_xticks(2**powers, [f"{Fraction(2**power)}×" for power in powers])
    axis.axvline(1, color="k", linewidth=0.8)
    margin = (high / low) ** 0.05
    axis.set_xlim(low / margin, high * margin)
    if (values == 0).any():
        axis.set_xlim(left=low / margin**3)
        axis.axvspan(low / margin**3, low / margin, color="0.9", linewidth=0)
        axis.text(low / margin**2, -0.55, "never", ha="center", va="bottom", size=9)
    return low / margin**2


def dots(file: str, label: str, panels: Mapping[str, Ratios]) -> None:
    """Saves `docs/<file>`, with a dot at `panels[title][row][method]`. Zero means never."""
    rows = list({row: None for ratios in panels.values() for row in ratios})
    methods = list({m: None for ratios in panels.values() for row in ratios.values() for m in row})
    figure = plt.figure(figsize=(9, 1.4 + 0.33 * len(rows)), layout="constrained")
    axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axis, (title, ratios) in zip(axes, panels.items(), strict=True):
        values = np.array([[ratios.get(r, {}).get(m, np.nan) for r in rows] for m in methods])
        for index, found in enumerate(values.clip(_mark_ratios(axis, values))):
            places = np.arange(len(rows)) + 0.6 * ((index + 0.5) / len(methods) - 0.5)
            marker, colour = _STYLES[index % len(_STYLES)]
            axis.scatter(found, places, 24, colour, marker=marker, label=methods[index], zorder=3)
        axis.set(title=title, xlabel=label, yticks=range(len(rows)), yticklabels=rows)
        axis.set_ylim(len(rows) - 0.5, -0.5)
        axis.set_yticks(np.arange(len(rows) - 1) + 0.5, minor=True)
        axis.grid(axis="y", which="minor", color="0.9")
        axis.tick_params(axis="y", which="both", length=0)
        axis.spines[["top", "right", "left"]].set_visible(False)
    legend = axes[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=len(methods), frameon=False)
    figure.savefig(DOCS / file, dpi=100)
    plt.close(figure)

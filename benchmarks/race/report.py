"""The race's tables and plots, made from the saved results."""

import math
from statistics import geometric_mean

import pandas as pd

from benchmarks import zoo
from benchmarks.harness import plots, store, tables
from benchmarks.race import clock, protocol
from benchmarks.race.methods import CONTESTANTS

PARTS = {"set aside": zoo.SET_ASIDE, "development": zoo.DEVELOPMENT}
_LABELS = {"ksgd-default": "untuned KSGD", "ksgd": "tuned KSGD"}
_LABELS |= {"muon": "tuned Muon", "soap": "tuned SOAP"}
_PEERS = {"tuned AdamW": ["adamw"], "the best tuned peer": ["adamw", "muon", "soap"]}


def _result(part: str, workload: str, method: str) -> store.Row:
    variant, (setting, bracketed), steps, failures = protocol.entry(workload, method)
    row = {"part": part, "workload": workload, "method": method, "variant": variant}
    row |= setting._asdict() | {"bracketed": bracketed, "failures": failures, "steps": steps}
    row["seconds"] = clock.times(workload).get(method, math.inf) if method in clock.TIMED else None
    if method in ("adamw", "ksgd-default"):
        row["final_score"] = protocol.final_score(workload, method)
    return row


def summary() -> pd.DataFrame:
    """Each method's best setting, and its steps and seconds to the target. It is also saved."""
    rows = pd.DataFrame(_result(p, w, m) for p in PARTS for w in PARTS[p] for m in CONTESTANTS)
    rows.to_csv(store.RESULTS / "race_summary.csv", index=False, float_format="%.5g")
    return rows.set_index(["part", "workload", "method"]).unstack(sort=False)


def _in_words(leads: pd.Series, better: str, worse: str) -> str:
    lead = geometric_mean(leads)
    if round(lead, 2) == 1:
        return "the same"
    return f"{lead:.2f}× {better}" if lead >= 1 else f"{1 / lead:.2f}× {worse}"


def headline(results: pd.DataFrame, contestants: tuple = ("ksgd-default", "ksgd")) -> str:
    """KSGD's leads, as geometric means.

    Missing the target counts as twice the largest budget. Such a run has no time, and is left out.
    """
    steps, seconds, rows = results["steps"], results["seconds"], []
    steps = steps.clip(upper=2 * steps.index.to_series().map(protocol.largest_budget), axis=0)
    for ours in contestants:
        for against, peers in _PEERS.items():
            sooner = (seconds[peers].min(axis=1) / seconds[ours])[seconds[ours] < math.inf]
            row = {"optimizer": _LABELS[ours], "against": against}
            row["steps"] = _in_words(steps[peers].min(axis=1) / steps[ours], "fewer", "more")
            row["time"] = _in_words(sooner, "shorter", "longer")
            rows.append(row | {"reaches the target on": f"{len(sooner)} of {len(steps)}"})
    return tables.table(rows)


def losses(results: pd.DataFrame) -> str:
    """Where untuned KSGD ends behind, and how the other untuned methods do."""
    excess = results["final_score", "ksgd-default"] / results["final_score", "adamw"] - 1
    behind = [f"{name} (by {x:.1%})" for name, x in excess.items() if x > 0]
    reached = (results["steps"] < math.inf).sum()
    return (
        f"Given the same steps, untuned KSGD ends with a worse score than tuned AdamW on "
        f"{len(behind)} of {len(excess)}{': ' * bool(behind)}{', '.join(behind)}.\n"
        f"Two other methods need no tuning: Prodigy reaches the target on {reached['prodigy']}, "
        f"and schedule-free AdamW on {reached['schedule-free']}."
    )


def plot(results: pd.DataFrame, file: str) -> None:
    """Each method's lead over AdamW."""
    panels = {}
    for title, cost in {"In steps": results["steps"], "In time": results["seconds"]}.items():
        leads = cost[list(_LABELS)].rdiv(cost["adamw"], axis=0)
        panels[title] = leads.rename(columns=_LABELS).to_dict("index")
    plots.dots(file, "speed-up over tuned AdamW (right is better)", panels)

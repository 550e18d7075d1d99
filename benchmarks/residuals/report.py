"""The study's tables and plot."""

import math
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks.harness import plots, tables
from benchmarks.residuals import problems, protocol

PARTS = {"set aside": problems.SET_ASIDE, "development": problems.DEVELOPMENT}
_IN_FLOAT64 = (*problems.SET_ASIDE, "poisson", "inverse")
_STATED_ERROR = 1e-2
_LABELS = {"soap": "SOAP", "lbfgs": "L-BFGS", "ssbroyden": "SSBroyden", "levenberg-marquardt": "LM"}


class Result(NamedTuple):
    """For "spring", "ksgd" and "peer": the final errors, and the seconds to the peer's."""

    problem: str
    peer: str
    errors: dict[str, float]
    seconds: dict[str, float]
    seconds_to_stated: dict[str, float]

    def lead(self, method: str, over: str = "peer") -> float:
        """How many times sooner. A rival that never gets there is given twice the budget."""
        return min(self.seconds[over], 2 * protocol.SECONDS) / self.seconds[method]


def _best_peer(problem: str, dtype: str) -> str:
    return min(protocol.PEERS, key=lambda peer: protocol.median_error(problem, dtype, peer))


def _result(problem: str) -> Result:
    methods = {"spring": "spring", "peer": _best_peer(problem, "float32"), "ksgd": "ksgd"}
    errors = {key: protocol.median_error(problem, "float32", m) for key, m in methods.items()}
    seconds = (
        {key: protocol.seconds_to(goal, problem, method) for key, method in methods.items()}
        for goal in (errors["peer"], _STATED_ERROR)
    )
    return Result(problem, _LABELS[methods["peer"]], errors, *seconds)


def summary() -> dict[str, list[Result]]:
    """By part."""
    return {part: [_result(problem) for problem in names] for part, names in PARTS.items()}


def headline(results: list[Result]) -> str:
    """SPRING's leads, as geometric means."""
    reached = [result for result in results if result.seconds["spring"] < math.inf]
    peer, ksgd = (geometric_mean(r.lead("spring", m) for r in reached) for m in ("peer", "ksgd"))
    return (
        f"Untuned `spring` reaches the final error of the best tuned outside peer on "
        f"{len(reached)} of {len(results)} equations.\nThere it is **{peer:.1f}×** as fast as that "
        f"peer, and **{ksgd:.1f}×** as fast as tuned `ksgd`."
    )


def table(results: list[Result]) -> str:
    """The errors at the end, and the seconds to a stated error."""
    rows = []
    for result in results:
        row = {"equation": result.problem, "parameters": f"{protocol.size(result.problem):,}"}
        for key, title in {"spring": "`spring`", "ksgd": "`ksgd`", "peer": "best peer"}.items():
            seconds = result.seconds_to_stated[key]
            row[title] = f"{result.errors[key]:.1e}" + f" ({seconds:.2g} s)" * (seconds < math.inf)
        rows.append(row | {"which is": result.peer})
    return tables.table(rows)


def in_float64() -> str:
    """The errors in equal time."""
    rows = []
    for problem in _IN_FLOAT64:
        peer = _best_peer(problem, "float64")
        ours, theirs = (protocol.median_error(problem, "float64", m) for m in ("spring", peer))
        row = {"equation": problem, "`spring`": f"{ours:.1e}", "best peer": f"{theirs:.1e}"}
        rows.append(row | {"which is": _LABELS[peer], "ratio": f"{theirs / ours:,.0f}×"})
    return tables.table(rows)


def plot(results: dict[str, list[Result]]) -> None:
    """Saves `docs/spring.png`."""
    panels = {
        part: {
            r.problem: {"untuned SPRING": r.lead("spring"), "tuned KSGD": r.lead("ksgd")}
            for r in rows
        }
        for part, rows in results.items()
    }
    plots.dots("spring.png", "speed-up over the best outside peer", panels)

"""`python -m benchmarks.finite_sum [problem ...]` measures what the results lack, and reports.

Naming a problem times it again. The peers' searches are kept until their entry is deleted.
"""

import collections
import json
import sys
import warnings
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from benchmarks import measuring
from benchmarks.finite_sum import protocol
from benchmarks.finite_sum.problems import DEVELOPMENT, PROBLEMS, SET_ASIDE
from benchmarks.finite_sum.solvers import OURS, PEERS

FILE = Path(__file__).parents[1] / "results" / "finite_sum.json"


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1e3 * seconds:.{int(seconds < 0.01)}f} ms"


def report(entries: dict[str, Any]) -> str:
    """A row for each problem, with the leads over its best peer, and their geometric means."""
    rows, leads = [], collections.defaultdict(list)
    for name, entry in entries.items():
        seconds = entry["seconds"]
        best = min((solver for solver in seconds if solver in PEERS), key=seconds.get)
        row = {"problem": name, "size": "{:,}×{:,}".format(*entry["shape"])}
        row["best peer"] = f"{best}, {_duration(seconds[best])}"
        for column, ours in zip(("default", "at the target", "under `jit`"), OURS, strict=True):
            row[column] = f"{seconds[best] / seconds[ours]:.2f}×" if ours in seconds else None
            leads[column] += [seconds[best] / seconds[ours]] if ours in seconds else []
        first = entry["first_call"]
        lead = min(first[solver] for solver in first if solver in PEERS) / first["minimize"]
        large = entry["numbers"] >= 1e8
        row["first call"] = _duration(first["minimize"]) + (f" ({lead:.2f}×)" if large else "")
        rows.append(row)
    means = {column: f"**{geometric_mean(values):.2f}×**" for column, values in leads.items()}
    return measuring.table([*rows, {"problem": "geometric mean"} | means])


def _save(results: dict[str, Any]) -> None:
    FILE.write_text(json.dumps(results, indent=1) + "\n")


def main(again: list[str]) -> None:
    """Measures and publishes."""
    warnings.simplefilter("ignore")  # Peers warn whenever a limit stops them.
    results = json.loads(FILE.read_text()) if FILE.exists() else {}
    for name, make in PROBLEMS.items():
        entry = results.setdefault(name, {})
        if "seconds" in entry and name not in again:
            continue
        print(f"== {name}", flush=True)
        problem = make()
        if "peers" not in entry:
            entry |= {"shape": problem.x.shape, "peers": protocol.search(problem, PEERS)}
            _save(results)
        entry["numbers"] = problem.x.size
        entry["ours"] = protocol.search(problem, OURS)
        entry |= protocol.time_all(name, problem, entry["ours"] | entry["peers"])
        entry["machine"] = measuring.machine()
        _save(results)
    for marker, names in {"set aside": SET_ASIDE, "development": DEVELOPMENT}.items():
        table = report({name: results[name] for name in names})
        machines = " ".join(sorted({results[name]["machine"] for name in names}))
        measuring.publish("minimize-speed.md", marker, f"{table}\n\n{machines}")


if __name__ == "__main__":
    main(sys.argv[1:])

"""`python -m benchmarks.finite_sum [problem ...]` measures what the results lack, and reports.

Naming a problem times it again. The peers' searches are kept until their entry is deleted.
"""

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
    rows, leads = [], []
    for name, entry in entries.items():
        seconds, first = entry["seconds"], entry["first_call"]
        peers = [peer for peer in seconds if peer in PEERS]
        best = min(peers, key=seconds.get)
        leads.append([seconds[best] / seconds[ours] for ours in OURS])
        rows.append(
            {
                "problem": name,
                "size": "{:,} × {:,}".format(*entry["shape"]),
                "best peer": best,
                "its time": _duration(seconds[best]),
                "`minimize`": _duration(seconds["minimize"]),
                "lead": f"{leads[-1][0]:.2f}×",
                "lead at the target": f"{leads[-1][1]:.2f}×",
                "first call": _duration(first["minimize"]),
            }
        )
    means = [f"**{geometric_mean(column):.2f}×**" for column in zip(*leads, strict=True)]
    rows.append({"problem": "geometric mean", "lead": means[0], "lead at the target": means[1]})
    return measuring.table(rows)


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

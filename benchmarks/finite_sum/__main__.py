"""`minimize` beside specialised solvers, each at its best.

`--again` searches and times `minimize` again, and only times the peers.
"""

import functools
import warnings
from statistics import geometric_mean

from benchmarks.finite_sum import protocol
from benchmarks.finite_sum.problems import DEVELOPMENT, PROBLEMS, SET_ASIDE
from benchmarks.finite_sum.solvers import OURS, PEERS
from benchmarks.harness import tables
from benchmarks.harness.store import Row, Store

SEARCHES = Store("finite_sum_peers", ("problem",))
TIMES = Store("finite_sum", ("problem",), timed=True)
_LARGE = 1e8  # Numbers. From here a first call is compared with the peers'.
_COLUMNS = dict(zip(OURS, ("default", "at the target", "under `jit`"), strict=True))


def measure(name: str) -> list[Row]:
    """Times every solver that meets the target."""
    problem = PROBLEMS[name]()
    peers = SEARCHES.rows([name], functools.partial(protocol.search, problem, PEERS))
    return protocol.time_all(name, problem, protocol.search(problem, OURS) + peers)


def _times(name: str) -> dict[str, Row]:
    return {row["solver"]: row for row in TIMES.rows([name], functools.partial(measure, name))}


def _best_peer(name: str, cost: str = "seconds") -> Row:
    return min(
        (row for row in _times(name).values() if row["solver"] in PEERS), key=lambda row: row[cost]
    )


def _lead(name: str, ours: str, cost: str = "seconds") -> float:
    return _best_peer(name, cost)[cost] / _times(name)[ours][cost]


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1e3 * seconds:.{int(seconds < 0.01)}f} ms"


def _cells(name: str) -> dict[str, str]:
    default, best = _times(name)["minimize"], _best_peer(name)
    cells = {"problem": name, "size": "{rows:,}×{columns:,}".format(**default)}
    cells["best peer"] = f"{best['solver']}, {_duration(best['seconds'])}"
    cells |= {_COLUMNS[ours]: f"{_lead(name, ours):.2f}×" for ours in OURS if ours in _times(name)}
    cells["first call"] = _duration(default["first_call"])
    if default["numbers"] >= _LARGE:
        cells["first call"] += f" ({_lead(name, 'minimize', 'first_call'):.2f}×)"
    return cells


def report(names: list[str]) -> str:
    """A row for each problem, with the leads over its best peer, and their geometric means."""
    means = {
        column: f"**{geometric_mean(_lead(n, ours) for n in names if ours in _times(n)):.2f}×**"
        for ours, column in _COLUMNS.items()
    }
    return tables.table([*map(_cells, names), {"problem": "geometric mean"} | means])


if __name__ == "__main__":
    TIMES.forget_if_asked(__doc__)
    warnings.simplefilter("ignore")  # Peers warn whenever a limit stops them.
    for marker, names in {"set aside": SET_ASIDE, "development": DEVELOPMENT}.items():
        tables.publish("minimize-speed.md", marker, report(list(names)), TIMES.machines())

"""`minimize` beside specialised solvers, each at its best.

`--again` searches and times `minimize` again, and only times the peers.
"""

import functools
import warnings
from statistics import geometric_mean

from benchmarks.finite_sum import protocol
from benchmarks.finite_sum.problems import DEVELOPMENT, PROBLEMS, SET_ASIDE
from benchmarks.finite_sum.solvers import OURS, PEERS
from benchmarks.harness import plots, tables
from benchmarks.harness.store import Row, Store

SEARCHES = Store("finite_sum_peers", ("problem",))
TIMES = Store("finite_sum", ("problem",), timed=True)
_CALLS = dict(zip(OURS, ("a plain call", "stopped at the target", "under jit"), strict=True))


def measure(name: str) -> list[Row]:
    """Times every solver that meets the target."""
    problem = PROBLEMS[name]()
    peers = SEARCHES.rows([name], functools.partial(protocol.search, problem, PEERS))
    return protocol.time_all(name, problem, protocol.search(problem, OURS) + peers)


def report(names: list[str], file: str) -> str:
    """Plots the leads over each problem's best peer, and returns their geometric means."""
    saved = {name: TIMES.rows([name], functools.partial(measure, name)) for name in names}
    leads, first_calls = {}, []
    for name, rows in sorted(saved.items(), key=lambda item: item[1][0]["numbers"]):
        best = min((row for row in rows if row["solver"] in PEERS), key=lambda row: row["seconds"])
        label = "{0}, {rows:,}×{columns:,} ({solver}, {seconds:.2g} s)".format(name, **best)
        ours = {_CALLS[row["solver"]]: row for row in rows if row["solver"] in OURS}
        leads[label] = {call: best["seconds"] / row["seconds"] for call, row in ours.items()}
        first_calls.append(ours["a plain call"]["first_call"])
    plots.dots(file, "speed-up of minimize over the best peer (right is better)", {"": leads})
    means = [
        f"{call} **{geometric_mean(x[call] for x in leads.values() if call in x):.2f}×**"
        for call in _CALLS.values()
    ]
    first = f"A first call takes {min(first_calls):.1f} to {max(first_calls):.1f} seconds."
    return f"The speed-up, as a geometric mean: {', '.join(means)}.\n{first}"


if __name__ == "__main__":
    TIMES.forget_if_asked(__doc__)
    warnings.simplefilter("ignore")  # Peers warn whenever a limit stops them.
    for part, names in {"set aside": SET_ASIDE, "development": DEVELOPMENT}.items():
        file = f"minimize-{part.replace(' ', '-')}.png"
        tables.publish("minimize-speed.md", part, report(list(names), file))
    tables.publish("minimize-speed.md", "machine", TIMES.machines())

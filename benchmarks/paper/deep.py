"""Sections 4.3 and 4.4, whose runs are slow enough to be saved."""

import numpy as np

from benchmarks.harness import tables
from benchmarks.paper.shallow import spread
from benchmarks.race.methods import Setting
from benchmarks.race.protocol import PAPER_TASKS, paper_scores

_DEFAULT = Setting(1.0, 0.5, 5.0)
_PRINTED_PSGD = (0.2065, 0.2030, 0.2014, 0.4429, 0.4408, 0.4422, 0.0856, 0.0536, 0.0518)
_PRINTED_ADAM = (0.2094, 0.2051, 0.1978, 0.4641, 0.4419, 0.4350, 0.1900, 0.0665, 0.0515)
_PRINTED_4_4 = {
    _DEFAULT: 0.051111,
    _DEFAULT._replace(rate=1.5): 0.051719,
    _DEFAULT._replace(rate=2.0): 0.051809,
    _DEFAULT._replace(friction=0.7): 0.053086,
    _DEFAULT._replace(friction=1.0): 0.052998,
    _DEFAULT._replace(decay=2.0): 0.052102,
}


def _papers_adam(task: str) -> list[float]:
    scores = (paper_scores(task, "paper-adam", Setting(rate, 0.0, 0.0)) for rate in (0.001, 0.005))
    return min(scores, key=np.mean)


def section_4_3() -> str:
    """Nine tasks under the paper's conditions, and with the rates tuned."""
    return tables.table(
        [
            {
                "task": task,
                "PSGD, paper": f"{psgd:.4f}",
                "PSGD, ours": spread(paper_scores(task, "paper-psgd", _DEFAULT)),
                "Adam, paper": f"{adam:.4f}",
                "its Adam, ours": spread(_papers_adam(task)),
                "tuned PSGD": spread(paper_scores(task, "psgd")),
                "tuned Adam": spread(paper_scores(task, "adamw")),
            }
            for task, psgd, adam in zip(PAPER_TASKS, _PRINTED_PSGD, _PRINTED_ADAM, strict=True)
        ]
    )


def section_4_4() -> str:
    """PSGD's settings on the deepest classifier."""
    task = "classification-6"
    entries = [
        (f"psgd {tuple(setting)}", printed, paper_scores(task, "paper-psgd", setting))
        for setting, printed in _PRINTED_4_4.items()
    ]
    entries.append(("the paper's Adam", 0.051491, _papers_adam(task)))
    entries.append(("tuned Adam", None, paper_scores(task, "adamw")))
    return tables.table(
        [
            {
                "method (eta0, alpha, clip)": name,
                "the paper": printed and f"{printed:.4f}",
                "ours": spread(ours),
                "our median": f"{np.median(ours):.4f}",
            }
            for name, printed, ours in entries
        ]
    )

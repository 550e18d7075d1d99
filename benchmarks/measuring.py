"""Side-by-side timing, and the tables that report it."""

import importlib.metadata
import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

DOCS = Path(__file__).parents[1] / "docs"


def seconds(call: Callable[[], Any]) -> float:
    """The wall time of one call, until its result is ready."""
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def interleaved(
    calls: Mapping[str, Callable[[], Any]],
    rounds: int = 9,
    at_least: float = 0.05,
    pause: float = 0.0,
) -> dict[str, float]:
    """Median seconds per call. Contestants take turns, so that a slow spell hits them all.

    `pause` is a wait before each turn, in which another library's idle threads stop spinning.
    """
    repeats = {}
    for name, call in calls.items():
        once = seconds(call)
        repeats[name] = max(1, round(at_least / (seconds(call) if once < 1 else once)))

    def turn(name: str) -> float:
        time.sleep(pause)
        return sum(seconds(calls[name]) for _ in range(repeats[name]))

    samples = [{n: turn(n) for n in calls} for _ in range(rounds)]
    return {n: statistics.median(sample[n] for sample in samples) / repeats[n] for n in calls}


class Stepper:
    """Calls `step(*carry, *fixed)` again and again, feeding back what it returns."""

    def __init__(self, step: Callable[..., tuple], carry: tuple, *fixed: Any) -> None:
        self.step, self.carry, self.fixed = step, carry, fixed

    def __call__(self) -> Any:
        self.carry = self.step(*self.carry, *self.fixed)
        return self.carry

    def repeat(self, steps: int) -> Any:
        """Queues some steps."""
        for _ in range(steps):
            self()
        return self.carry

    def compile(self) -> float:
        """Compiles the step, with the carry donated, and returns the seconds that took."""
        start = time.perf_counter()
        donating = jax.jit(self.step, donate_argnums=range(len(self.carry)))
        self.step = donating.lower(*self.carry, *self.fixed).compile()
        return time.perf_counter() - start


def machine() -> str:
    """What a measurement ran on."""
    versions = ", ".join(f"{n} {importlib.metadata.version(n)}" for n in ("jax", "optax"))
    device = jax.devices()[0].device_kind
    return f"Measured on {device} ({platform.machine()}, {os.cpu_count()} cores); {versions}."


def table(rows: Sequence[Mapping[str, Any]]) -> str:
    """A Markdown table."""
    from tabulate import tabulate  # The accelerator's benchmark must run without it.

    return tabulate(rows, "keys", "github", disable_numparse=True, missingval="-")


def publish(page: str, name: str, text: str) -> None:
    """Prints a result, and writes it between the page's two `<!-- name -->` markers."""
    print(text, end="\n\n", flush=True)
    file, marker = DOCS / page, f"<!-- {name} -->"
    before, _, after = re.split(re.escape(marker), file.read_text())
    file.write_text(f"{before}{marker}\n\n{text}\n\n{marker}{after}")

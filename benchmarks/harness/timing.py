"""Side-by-side timing."""

import importlib.metadata
import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

_SHORTEST_TURN = 0.05  # Seconds. A quicker call is repeated, to average out the clock's jitter.


def seconds(call: Callable[[], Any]) -> float:
    """The wall time of one call, until its result is ready."""
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def interleaved(
    calls: Mapping[Any, Callable[[], Any]], rounds: int, pause: float = 0.0, warm_up: bool = True
) -> dict[Any, float]:
    """Median seconds per call. Contestants take turns, so that a slow spell hits them all.

    `pause` is a wait before each turn, in which another library's idle threads stop spinning.
    """

    def turn(call: Callable[[], Any]) -> float:
        time.sleep(pause)
        total, count = 0.0, 0
        while total < _SHORTEST_TURN:
            total, count = total + seconds(call), count + 1
        return total / count

    for call in calls.values() if warm_up else ():
        seconds(call)
    samples = [{name: turn(call) for name, call in calls.items()} for _ in range(rounds)]
    return {name: statistics.median(sample[name] for sample in samples) for name in calls}


def machine() -> str:
    """What a measurement runs on."""
    versions = ", ".join(f"{n} {importlib.metadata.version(n)}" for n in ("jax", "optax"))
    device = jax.devices()[0].device_kind
    return f"{device} ({platform.machine()}, {os.cpu_count()} cores); {versions}"

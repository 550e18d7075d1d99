"""Results, update times and a race, on a GPU or TPU.

It needs only JAX, Optax and Flax, downloads nothing, and writes to `benchmarks/results`.
"""

import argparse
import functools
import json
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks import language_model, updates
from benchmarks.harness import store, timing
from benchmarks.language_model import Size
from benchmarks.race import methods, runs

_STEPS_COMPARED = 10


class Plan(NamedTuple):
    """The optimizers to check and time, the model to time them on, and the race."""

    optimizers: tuple[str, ...]
    timed_model: str
    race: Size
    files: int | None = None


FULL = Plan(
    ("psgd", "esgd", "sg_symp", "rgd", "svrg_cm", "ksgd"),
    "GPT-2",
    Size(vocabulary=4096, width=384, layers=4, context=128, batch_size=32, steps=1000),
)
TINY = Plan(("psgd",), "small", Size(272, 16, layers=0, context=8, batch_size=16, steps=60), 3)


def difference_from_the_cpu(name: str) -> float:
    """The distance between the two devices' parameters after a few steps, over the way gone."""
    start = jax.device_get(updates.random_tree(updates.transformer("small")))

    def way(device: jax.Device) -> np.ndarray:
        with jax.default_device(device):
            params = jax.tree.map(lambda leaf: jnp.array(leaf / 100), start)
            optimizer = updates.factory(name)(1e-3)
            step = jax.jit(functools.partial(updates.apply, optimizer))
            carry = params, optimizer.init(params)
            for index in range(_STEPS_COMPARED):
                carry = step(*carry, jax.tree.map(lambda leaf, k=index: np.sin(leaf + k), start))
            return np.asarray(jax.flatten_util.ravel_pytree(optax.tree.sub(carry[0], params))[0])

    ways = {device: way(device) for device in {jax.devices()[0], jax.devices("cpu")[0]}}
    here, there = ways[jax.devices()[0]], ways[jax.devices("cpu")[0]]
    return float(np.linalg.norm(here - there) / np.linalg.norm(there))


def update_milliseconds(name: str, model: str) -> float:
    """The mean over steps that are queued one after another, as in training."""
    stepper = updates.stepper(name, updates.random_tree(updates.transformer(model)))
    stepper.period = updates.FIT_PERIOD
    return round(1e3 * updates.costs({name: stepper}, rounds=3, queued=True)[0]["step_s"], 3)


def race(plan: Plan) -> list[dict[str, str]]:
    """The held-out losses, and the seconds that each run took once it was compiled."""
    task, seconds = language_model.task(plan.race, plan.files), {}

    def score(method: str, setting: methods.Setting, steps: int) -> float:
        run = functools.cache(
            functools.partial(runs.train_and_score, task, method, setting, seed=1)
        )
        run(0)
        seconds[method.removesuffix("-default"), f"{steps:,}"] = timing.seconds(lambda: run(steps))
        return run(steps)

    rows = language_model.race(score, plan.race.steps)
    return [row | {"seconds": f"{seconds[row['optimizer'], row['steps']]:.3g}"} for row in rows]


def run(plan: Plan) -> dict[str, Any]:
    """All three parts."""
    timed = dict.fromkeys(n for ours in plan.optimizers for n in (ours, updates.NEAREST[ours]))
    return {
        "machine": timing.machine(),
        "difference from the CPU": {n: difference_from_the_cpu(n) for n in plan.optimizers},
        "milliseconds for an update": {n: update_milliseconds(n, plan.timed_model) for n in timed},
        "race": race(plan),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only check that it runs")
    tiny = parser.parse_args().tiny
    print(text := json.dumps(run(TINY if tiny else FULL), indent=1))
    if not tiny:
        device = re.sub(r"\W+", "_", jax.devices()[0].device_kind.lower())
        (store.RESULTS / f"accelerator_{device}.json").write_text(text + "\n")

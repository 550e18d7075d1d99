"""The loss curves that the PSGD paper's own program gives for its section 4.2."""

import dataclasses
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import symoptax
from benchmarks import tasks, training

REFERENCE = json.loads((Path(__file__).parents[1] / "fixtures" / "table_4_2.json").read_text())


def losses(optimizer):
    params = {
        f"Dense_{index}": {name: jnp.array(value) for name, value in layer.items()}
        for index, layer in enumerate(REFERENCE["layers"])
    }
    task = dataclasses.replace(tasks.paper(size=2000, steps=100), init=lambda key: params)
    return training.train_with_curves(task, optimizer, jax.random.key(0))[1]


@pytest.mark.parametrize(
    ("name", "optimizer", "final"),
    [
        ("psgd", symoptax.psgd(clip_scope="leaf"), 0.2054),
        ("psgd", symoptax.psgd(), 0.2054),
        ("sg_symp", symoptax.sg_symp(), 0.3236),
        ("sg_symp_adapt", symoptax.sg_symp_adapt(), 0.3036),
        (None, symoptax.sg_symp_adv(), 0.3048),
        (None, symoptax.sg_symp_warm(), 0.3240),
    ],
)
def test_section_4_2(name, optimizer, final):
    curve = losses(optimizer)
    assert curve[-1] == pytest.approx(final, abs=5e-5)
    if name:
        np.testing.assert_allclose(curve, REFERENCE["losses"][name], atol=1e-4)

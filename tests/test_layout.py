"""Imports between the private packages point one way."""

import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "symoptax"
LAYERS = ["_optimizers", "_minimize", "_kronecker", "_gradients", "_dynamics", "_core"]


@pytest.mark.parametrize("layer", LAYERS)
def test_a_package_imports_only_from_itself_and_those_below(layer):
    source = "".join(file.read_text(encoding="utf-8") for file in (PACKAGE / layer).glob("*.py"))
    imported = set(re.findall(r"^from symoptax\.?(\w*)", source, re.MULTILINE))
    assert imported
    assert imported <= set(LAYERS[LAYERS.index(layer) :])

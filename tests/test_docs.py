"""Runs the examples in the README and the manual. Those in docstrings run as doctests."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    page.name: "\n".join(blocks)
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_the_examples_run(page):
    assert "assert " in EXAMPLES[page]
    exec(compile(EXAMPLES[page], page, "exec"), {"__name__": __name__})

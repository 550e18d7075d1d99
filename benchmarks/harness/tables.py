"""Tables, and their places in the manual."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

DOCS = Path(__file__).parents[2] / "docs"


def table(rows: Sequence[Mapping[str, Any]]) -> str:
    """A Markdown table."""
    from tabulate import tabulate  # The accelerator's study must run without it.

    return tabulate(rows, "keys", "github", disable_numparse=True, missingval="-")


def publish(page: str, name: str, *paragraphs: str) -> None:
    """Prints a result, and writes it between the page's two `<!-- name -->` markers."""
    print(text := "\n\n".join(paragraphs), end="\n\n", flush=True)
    file, marker = DOCS / page, f"<!-- {name} -->"
    before, _, after = file.read_text("utf-8").split(marker)
    file.write_text(f"{before}{marker}\n\n{text}\n\n{marker}{after}", "utf-8")

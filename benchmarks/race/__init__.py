"""How soon each tuned optimizer reaches the score of tuned AdamW."""

from benchmarks.harness import search

__all__ = ["search"]

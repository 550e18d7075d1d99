"""Results that are measured once and kept in a CSV file, so that a study resumes.

Several processes may add to one file. To measure a result again, delete its rows.
"""

import argparse
import contextlib
import csv
import io
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.harness import timing

RESULTS = Path(__file__).parents[1] / "results"
Row = dict[str, Any]


def _text(value: Any) -> str:
    return "" if value is None else f"{value:.5g}" if isinstance(value, float) else str(value)


def _value(text: str) -> Any:
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(text)
    return text or None


def _as_csv(lines: Iterable[Sequence[str]]) -> str:
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(lines)
    return text.getvalue()


class Store:
    """`results/<name>.csv`: the columns of `keys`, and then what was measured.

    Floats keep five digits. A `timed` store also records the machine in each row.
    """

    def __init__(self, name: str, keys: Sequence[str], timed: bool = False) -> None:
        self.file, self.keys, self.timed = RESULTS / f"{name}.csv", tuple(keys), timed
        self._saved: dict[tuple[str, ...], list[Row]] = {}

    def rows(self, key: Sequence[Any], measure: Callable[[], Iterable[Row]]) -> list[Row]:
        """The rows under a key. If there are none, `measure` makes them."""
        key = tuple(map(_text, key))
        if key not in self._saved and key not in self._read():
            machine = {"machine": timing.machine()} if self.timed else {}
            rows = [row | machine for row in measure()]
            if key not in self._read():  # Another process may have been quicker.
                self._append(key, rows)
        return self._saved[key]

    def score(self, key: Sequence[Any], measure: Callable[[], float]) -> float:
        """The same, for a result that is one number."""
        return float(self.rows(key, lambda: [{"score": float(measure())}])[0]["score"])

    def machines(self) -> str:
        """A sentence that says what the rows were measured on."""
        found = {row["machine"] for rows in self._read().values() for row in rows}
        return f"Measured on {' and on '.join(sorted(found))}."

    def forget(self, names: Sequence[str] = ()) -> None:
        """Deletes the rows whose first key is among `names`, or with no names all of them."""
        if names:
            self.file.write_text(_as_csv(x for x in self._lines() if x[0] not in names), "utf-8")
        else:
            self.file.unlink(missing_ok=True)
        self._read()

    def forget_if_asked(self, description: str, *aliases: str) -> None:
        """Reads a study's command line, whose one option is `--again`."""
        parser = argparse.ArgumentParser(description=description)
        explanation = f"measure again what {self.file.name} holds: all, or those named"
        parser.add_argument("--again", *aliases, nargs="*", metavar=self.keys[0], help=explanation)
        if (names := parser.parse_args().again) is not None:
            if unknown := set(names) - {key[0] for key in self._read()}:
                parser.error(f"{self.file.name} has no {self.keys[0]} named {unknown.pop()!r}")
            self.forget(names)

    def _lines(self) -> list[list[str]]:
        text = self.file.read_text("utf-8") if self.file.exists() else ""
        return [line for line in csv.reader(text.splitlines()) if line]

    def _read(self) -> dict[tuple[str, ...], list[Row]]:
        lines, split, self._saved = self._lines(), len(self.keys), {}
        for line in lines:
            if line == lines[0]:  # Two processes that start a file may both write the header.
                continue
            row = dict(zip(lines[0][split:], map(_value, line[split:]), strict=True))
            self._saved.setdefault(tuple(line[:split]), []).append(row)
        return self._saved

    def _append(self, key: tuple[str, ...], rows: list[Row]) -> None:
        header, saved = [*self.keys, *rows[0]], self._lines()
        if saved and saved[0] != header:
            raise ValueError(f"{self.file} has other columns. Delete it to start again.")
        text = _as_csv([*key, *(_text(row[name]) for name in rows[0])] for row in rows)
        with self.file.open("ab", buffering=0) as file:  # One write, so that rows stay whole.
            file.write((text if saved else _as_csv([header]) + text).encode())
        print(text, end="", flush=True)
        self._read()

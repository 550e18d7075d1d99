"""`python -m benchmarks` lists the studies, and `python -m benchmarks STUDY` runs one."""

import ast
import runpy
import sys
from pathlib import Path


def studies() -> dict[str, str]:
    """Each program in this folder, with the first line of its docstring. None is imported."""
    folder, found = Path(__file__).parent, {}
    for file in [*folder.glob("[!_]*.py"), *folder.glob("*/__main__.py")]:
        source = file.read_text(encoding="utf-8")
        if file.stem == "__main__" or '__name__ == "__main__"' in source:
            name = file.relative_to(folder).parts[0].removesuffix(".py")
            found[name] = ast.get_docstring(ast.parse(source)).splitlines()[0]
    return dict(sorted(found.items()))


if __name__ == "__main__":
    known = studies()
    if len(sys.argv) > 1 and sys.argv[1] in known:
        runpy.run_module(f"benchmarks.{sys.argv.pop(1)}", run_name="__main__", alter_sys=True)
    else:
        print("usage: python -m benchmarks STUDY [--help]\n")
        print(*(f"  {name:14}{summary}" for name, summary in known.items()), sep="\n")
        if sys.argv[1:] not in ([], ["-h"], ["--help"]):
            sys.exit(f"\nThere is no study named {sys.argv[1]!r}.")

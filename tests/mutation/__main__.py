"""Puts faults into a copy of the package, one at a time, and lists those that no test catches."""

import argparse
import collections
import hashlib
import importlib.util
import json
import os
import shutil
import sys
from pathlib import Path

from tests.mutation import mutants, trials

ROOT = Path(__file__).parents[2]
WORK = ROOT / "build" / "mutants"


def enter_a_copy():
    copy = WORK / "copy"
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "build", "site", "__pycache__"))
    os.chdir(copy)
    sys.path.insert(0, str(copy))
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(WORK / "programs")
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"


def write(path, source):
    Path(path).write_text(source, encoding="utf-8")
    # Python would trust the bytecode of a file of the same size that changed in the same second.
    Path(importlib.util.cache_from_source(os.path.abspath(path))).unlink(missing_ok=True)


def likeliest_first(mutant, profile, killers):
    """The tests that reach the mutant, by their seconds over a guess at their odds."""
    kills = collections.Counter()
    for name, test in killers.items():
        kills[trials.function_of(test)] += 5 if name.startswith(mutant.path) else 1
    lines = {test: set(found["lines"].get(mutant.path, ())) for test, found in profile.items()}
    lines = {test: ran for test, ran in lines.items() if ran & mutant.lines}
    nearby = mutant.lines.union(range(mutant.line - 5, mutant.line + 6))
    visitors = collections.Counter(line for ran in lines.values() for line in ran & nearby)
    cases, costs = collections.Counter(), {}
    for test, ran in lines.items():
        function = trials.function_of(test)
        cases[function] += 1  # Another case of one test seldom finds what the first missed.
        rivals = min(visitors[line] for line in ran & nearby)  # Few, if it was written for here.
        costs[test] = profile[test]["seconds"] * cases[function] * rivals / (1 + kills[function])
    return sorted(costs, key=costs.get)


def killer_of(mutant, tests, seconds):
    original = Path(mutant.path).read_text(encoding="utf-8")
    write(mutant.path, mutant.source())
    try:
        return trials.first_failure(tests, seconds)
    finally:
        write(mutant.path, original)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", default=["symoptax"], help="what to mutate")
    parser.add_argument("--tests", nargs="+", default=["tests", "symoptax"], help="what to run")
    parser.add_argument("--sample", type=int, default=200, help="how many mutants")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=int, default=30, help="of CPU time for each mutant")
    options = parser.parse_args()

    enter_a_copy()
    package = sorted(Path("symoptax").rglob("*.py"))
    version = hashlib.sha256(b"".join(path.read_bytes() for path in package)).hexdigest()
    file = WORK / f"{version[:12]}.json"
    notes = json.loads(file.read_text()) if file.exists() else {"killers": {}, "survived": {}}
    profile = notes["profile"] = trials.profile(options.tests, notes.get("profile", {}))
    file.write_text(json.dumps(notes))

    chosen = [path for path in package if any(map(path.is_relative_to, options.paths))]
    everything = mutants.shuffled(chosen, options.seed)
    sample, killed = everything[: options.sample], 0
    for mutant in sample:
        if (name := str(mutant)) not in notes["killers"]:
            survived = notes["survived"].setdefault(name, [])
            tests = likeliest_first(mutant, profile, notes["killers"])
            tests = [test for test in tests if profile[test]["digest"] not in survived]
            if tests and (killer := killer_of(mutant, tests, options.seconds)):
                notes["killers"][name] = killer
            else:
                survived += [profile[test]["digest"] for test in tests]
                print(f"Survived: {name}", flush=True)
            file.write_text(json.dumps(notes))
        killed += name in notes["killers"]
    print(f"Killed {killed} in a sample of {len(sample)}, from {len(everything)} places.")


if __name__ == "__main__":
    main()

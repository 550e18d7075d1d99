"""`python -m benchmarks.race` makes the runs that `benchmarks/results` lacks, and reports."""

import argparse

from benchmarks import measuring
from benchmarks.race import clock, report

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="run and time the best settings again")
times = clock.times(again=parser.parse_args().quick)
report.plot()
measuring.publish("../README.md", "race", report.headline(times, "set aside"))
for part in report.PARTS:
    tables = report.headline(times, part), report.scores(part), report.details(times, part)
    measuring.publish("race.md", part, "\n\n".join(tables))

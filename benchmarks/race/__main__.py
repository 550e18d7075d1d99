"""`python -m benchmarks.race` makes the runs that `benchmarks/results` lacks, and reports."""

import argparse

from benchmarks import measuring
from benchmarks.race import clock, report

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="run and time the best settings again")
times = clock.times(again=parser.parse_args().quick)
report.plot(times)
for page in ("ksgd.md", "../README.md"):
    measuring.publish(page, "race", report.headline(times))
measuring.publish("ksgd.md", "defaults", report.defaults())
measuring.publish("ksgd.md", "ablations", report.ablations())
measuring.publish("race.md", "details", report.details(times))

"""How soon KSGD and its tuned peers reach the score of tuned AdamW."""

from benchmarks.harness import tables
from benchmarks.race import clock, report

clock.STORE.forget_if_asked(__doc__, "--quick")
report.plot()
tables.publish("../README.md", "race", report.headline("set aside"))
for part in report.PARTS:
    tables.publish(
        "race.md", part, report.headline(part), report.scores(part), report.details(part)
    )

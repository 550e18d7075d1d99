"""How soon KSGD and its tuned peers reach the score of tuned AdamW."""

from benchmarks.harness import tables
from benchmarks.race import clock, report

clock.STORE.forget_if_asked(__doc__, "--quick")
results = report.summary()
for part, file in {"set aside": "race.png", "development": "race-development.png"}.items():
    report.plot(own := results.loc[part], file)
    tables.publish("race.md", part, report.headline(own), report.losses(own))
tables.publish("race.md", "machine", clock.STORE.machines())
tables.publish("../README.md", "race", report.headline(results.loc["set aside"], ("ksgd-default",)))

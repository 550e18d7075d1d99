"""How soon SPRING solves differential equations, against tuned peers."""

from benchmarks.harness import tables
from benchmarks.residuals import protocol, report

protocol.COSTS.forget_if_asked(__doc__)
results = report.summary()
report.plot(results)
tables.publish("../README.md", "equations", report.headline(results["set aside"]))
for part, rows in results.items():
    tables.publish("spring-speed.md", part, report.headline(rows), report.table(rows))
tables.publish("spring-speed.md", "float64", report.in_float64(), protocol.COSTS.machines())

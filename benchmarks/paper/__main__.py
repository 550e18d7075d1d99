"""`python -m benchmarks.paper` makes every table of docs/paper.md; name some to make only those."""

import sys

from benchmarks import measuring
from benchmarks.paper import deep, shallow

TABLES = {
    "4.2": shallow.section_4_2,
    "4.3": deep.section_4_3,
    "nine": deep.nine_tasks,
    "4.4": deep.section_4_4,
    "4.5": shallow.section_4_5,
    "B.3": shallow.appendix_b_3,
    "sweeps": shallow.scan_against_vmap,
}

for name in sys.argv[1:] or TABLES:
    measuring.publish("paper.md", name, TABLES[name]())

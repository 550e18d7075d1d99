"""The PSGD paper's experiments, with tuned baselines and five seeds."""

import argparse

from benchmarks.harness import tables
from benchmarks.paper import deep, shallow

TABLES = {
    "4.2": shallow.section_4_2,
    "4.3": deep.section_4_3,
    "4.4": deep.section_4_4,
    "4.5": shallow.section_4_5,
    "B.3": shallow.appendix_b_3,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", help=f"make only these of {', '.join(TABLES)}")
names = parser.parse_args().names or list(TABLES)
if not set(names) <= set(TABLES):
    parser.error(f"choose from {', '.join(TABLES)}")
for name in names:
    tables.publish("paper.md", name, TABLES[name]())

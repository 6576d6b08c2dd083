"""Run many seeds: python -m tests.simulator --seeds 100000"""

import argparse
import logging
from collections import Counter

from tests.simulator.world import simulate

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--first", type=int, default=0)
parser.add_argument("--seeds", type=int, default=1000)
arguments = parser.parse_args()
logging.getLogger("baton").setLevel(logging.DEBUG if arguments.seeds == 1 else logging.CRITICAL)
seen = Counter()
for seed in range(arguments.first, arguments.first + arguments.seeds):
    seen.update(simulate(seed))
print(f"{arguments.seeds:,} seeds kept every promise")
for name, count in sorted(seen.items()):
    print(f"{count:>12,}  {name}")

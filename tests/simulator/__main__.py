"""Run many seeds: python -m tests.simulator --seeds 100000"""

import argparse
import gc
import logging
import multiprocessing
import os
import signal
from collections import Counter

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--first", type=int, default=0)
parser.add_argument("--seeds", type=int, default=1000)
parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="processes; one a core by default")
parser.add_argument("--orderings", action="store_true", help="run the asyncio code too, in seeded orders")
parser.add_argument("--tiers", action="store_true", help="put host memory and a folder behind the pools")
parser.add_argument("--trainer", action="store_true", help="with tiers, pause and change the weights in place")
arguments = parser.parse_args()
if arguments.orderings:
    from tests.simulator.orderings import simulate
elif arguments.trainer:
    from tests.simulator.trainer import simulate
elif arguments.tiers:
    from tests.simulator.tiers import simulate
else:
    from tests.simulator.world import simulate

SECONDS_FOR_A_SEED = 20  # of processor time, which is hundreds of times the usual


def give_up(*_):
    raise TimeoutError("a state machine spins without end")


def simulate_in_time(seed):
    signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS_FOR_A_SEED)
    return simulate(seed)


signal.signal(signal.SIGVTALRM, give_up)
logging.getLogger("baton").setLevel(logging.DEBUG if arguments.seeds == 1 else logging.CRITICAL)
gc.freeze()
gc.set_threshold(50_000)  # about once in a few seeds
seeds = range(arguments.first, arguments.first + arguments.seeds)
seen = Counter()
with multiprocessing.get_context("fork").Pool(arguments.jobs) as pool:
    for counts in pool.imap(simulate_in_time, seeds, chunksize=25):
        seen.update(counts)
print(f"{arguments.seeds:,} seeds kept every promise")
for name, count in sorted(seen.items()):
    print(f"{count:>12,}  {name}")

"""Measures one GPU against each of Baton's targets, most valuable first, within ten minutes.

python -m benchmarks.gpu

Weights are random, in the shapes of Llama 3 8B and Qwen3-30B-A3B, and nothing is downloaded. Each row of the table is
printed and saved as soon as it is known. A job that fails or hangs loses only its own rows, and the exit status is
then 1. Kernels stay compiled, so a second run gets further. TRITON_INTERPRET=1 rehearses it on a CPU, with tiny shapes.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu.jobs import Settings, run_jobs
from benchmarks.gpu.table import Table
from benchmarks.gpu.targets import JOBS, with_needs

BUDGET_SECONDS = 600


def main() -> int:
    began, names = time.monotonic(), [job.name for job in JOBS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="JOB", help=", ".join(names))
    parser.add_argument("--layers", type=int, default=32, choices=range(1, 33), metavar="N", help="8 for under 48 GB")
    parser.add_argument("--seconds", type=int, default=BUDGET_SECONDS, help="the most that the whole may take")
    parser.add_argument("--output", type=Path, default=Path("gpu.md"), help="is added to; default: %(default)s")
    arguments = parser.parse_args()
    try:
        output = arguments.output.open("a")
    except OSError as error:
        parser.error(f"cannot write {arguments.output}: {error.strerror}")

    import torch  # noqa: F401  # once for all the jobs, which are forks. This process never starts CUDA.

    with output, tempfile.TemporaryDirectory(prefix="baton-gpu-") as scratch:
        if arguments.output.stat().st_size:
            print(file=output)  # which ends an earlier run's table
        settings = Settings(arguments.layers, Path(scratch))
        table = Table([sys.stdout, output], rehearsal=settings.is_rehearsal)
        run_jobs(with_needs(arguments.only), settings, table, deadline=began + arguments.seconds)
    return int(table.has_failures)


if __name__ == "__main__":
    sys.exit(main())

"""A quantized copy of a model beside its 16-bit original: the memory of its linear layers, and the speed of one stream.

The copy is rounded to the nearest level. It has a calibrated model's size and speed, not its quality.

python -m benchmarks.quantization --model HuggingFaceTB/SmolLM2-1.7B-Instruct --format fp8-block --group 128
"""

import argparse
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median

from baton.common.checkpoints.config import read_config
from baton.common.checkpoints.formats.quantized import GROUPS
from baton.common.checkpoints.source import locate
from baton.common.checkpoints.tensors import checked_tensors
from baton.common.checkpoints.weights import load_weights
from baton.common.errors import UserError
from baton.common.models.dense import Dense
from baton.common.models.shard import model_shard
from baton.deploy.bench.client import Client
from baton.deploy.bench.runner import run
from baton.deploy.bench.workloads import Workloads
from baton.kernels.cpu.kernels import NativeKernels
from benchmarks import servers
from benchmarks.harness.quantized import schemes, write_quantized

FLAGS = ["--kernels", "native", "--max-total-tokens", "1024"]  # small pools, since two servers share the memory
# Of the original's memory at most, and of its speed at least.
FP8_TARGETS = 0.55, 1.4
INT4_TARGETS = 0.3, 1.3


def linear_bytes(folder: Path) -> int:
    """What the native kernels hold for the layers' matrices once they are loaded, padding included."""
    config = read_config(folder)
    shard = model_shard(config, (0, config.layers))
    weights = load_weights(shard, checked_tensors(folder, config), NativeKernels(1), config.dtype)
    return sum(weights.by_name[matrix.name].nbytes for matrix in shard.matrices())


def stream_speeds(folders: list[Path], rounds: int, tokens: int) -> list[list[float]]:
    """Tokens a second, by folder and round. The servers take turns, so a drift of the machine falls on both."""
    make = Workloads(read_config(folders[0]).vocab_size, repeats=1)
    speeds: list[list[float]] = [[] for _ in folders]
    with ExitStack() as stack:
        launches = [servers.baton(str(folder), FLAGS) for folder in folders]
        urls = [stack.enter_context(servers.serving(launch)).url for launch in launches]
        for _ in range(rounds):
            for url, measured in zip(urls, speeds, strict=True):
                workload = make.fixed("single")
                requests = [replace(request, output_tokens=tokens) for request in workload.requests]
                result = run(Client(url), replace(workload, requests=requests), make.warm_up())
                if error := result.requests[0].error:
                    raise UserError(f"A request failed: {error}.")
                measured.append(result.figures["tokens_per_s"])
    return speeds


def measure() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=servers.DEFAULT_MODEL, help="hub id or folder, with one weights file")
    parser.add_argument("--format", default="fp8-block", choices=schemes(), help="(default: %(default)s)")
    parser.add_argument("--group", type=int, default=64, choices=GROUPS, help="inputs a scale (default: 64)")
    parser.add_argument("--rounds", type=int, default=5, help="requests to each server (default: 5)")
    parser.add_argument("--tokens", type=int, default=128, help="new tokens a request (default: 128)")
    parser.add_argument("--copy", type=Path, help="keep the copy in this folder, or use the one that is there")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or arguments.tokens < 2:
        parser.error("--rounds must be above 0, and --tokens above 1")
    original = locate(arguments.model)
    config = read_config(original)
    if config.format != Dense() or not (original / "model.safetensors").is_file():
        parser.error("--model must be unquantized and in one file")
    fp8 = "fp8" in arguments.format
    if not fp8 and (config.hidden_size % arguments.group or config.intermediate_size % arguments.group):
        parser.error(f"--group must divide the model's widths, {config.hidden_size} and {config.intermediate_size}")

    with tempfile.TemporaryDirectory(prefix="baton-quantized-") as scratch:
        copy = arguments.copy or Path(scratch)
        if not (copy / "model.safetensors").exists():
            write_quantized(original, copy, arguments.format, arguments.group)
        folders = [original, copy]
        names = [config.dtype, read_config(copy).format.describe(config.dtype)]
        sizes = [linear_bytes(folder) for folder in folders]
        speeds = stream_speeds(folders, arguments.rounds, arguments.tokens)

    print(servers.machine())
    for name, size, measured in zip(names, sizes, speeds, strict=True):
        spread = f"{min(measured):.1f} to {max(measured):.1f}"
        print(f"{name}: linear layers {size / 2**20:.1f} MiB, one stream {median(measured):.1f} tokens/s ({spread})")
    memory, speed = sizes[1] / sizes[0], median(speeds[1]) / median(speeds[0])
    most, least = FP8_TARGETS if fp8 else INT4_TARGETS
    print(f"memory: ratio {memory:.3f}, target ≤ {most}: {'met' if memory <= most else 'MISSED'}")
    print(f"speed: ratio {speed:.2f}, target ≥ {least}: {'met' if speed >= least else 'MISSED'}")


def main() -> None:
    try:
        measure()
    except UserError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()

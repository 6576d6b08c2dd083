"""How long a checkpoint of several GiB takes to load from a cold disk, beside a plain read of the same files.

python -m benchmarks.loading [--gib 4] [--folder PARENT] [--profile]

It writes a random bfloat16 mixture into a temporary folder, on the disk that is to be timed, and deletes it again.
A start is the check, which reads the files once, and then the stages' loads, which find them in the page cache if the
host's memory holds them. It needs free memory of twice the size.
"""

import argparse
import cProfile
import json
import math
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch

from baton.common.checkpoints.config import read_config
from baton.common.checkpoints.files import INDEX
from baton.common.checkpoints.pinned import PinnedCheckpoint, pin_checkpoint
from baton.common.checkpoints.weights import load_weights
from baton.common.models.shard import model_shard
from baton.common.options import Options
from baton.common.plan.resolve import resolve
from baton.common.runtime.heap import keep_large_buffers_off_the_heap
from baton.kernels.select import select_kernels
from benchmarks.servers import machine

GIB = 1 << 30
LAYER_GIB = 0.41
CONFIG = {
    "model_type": "qwen3_moe",
    "torch_dtype": "bfloat16",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 8192,
    "max_position_embeddings": 4096,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1024,
}


def write_checkpoint(folder: Path, fields: dict[str, object], files: int = 4) -> None:
    """Every tensor is a stretch of the same noise, so that writing it takes little but the disk's time."""
    (folder / "config.json").write_text(json.dumps(fields))
    config = read_config(folder)
    parameters = model_shard(config, (0, config.layers)).parameters.values()
    shapes = [(tensor.name, tensor.shape) for parameter in parameters for tensor in parameter.tensors()]
    longest = max(math.prod(shape) for _, shape in shapes)
    noise = (0.02 * torch.randn(longest + len(shapes))).bfloat16().view(torch.int16).numpy()
    weight_map = {}
    for number in range(files):
        path = folder / f"model-{number + 1:05}-of-{files:05}.safetensors"
        entries, end = {}, 0
        for name, shape in shapes[number::files]:
            start, end = end, end + 2 * math.prod(shape)
            entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
            weight_map[name] = path.name
        header = json.dumps(entries).encode()
        with path.open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            for start, (_, shape) in enumerate(shapes[number::files]):
                file.write(noise[start : start + math.prod(shape)])
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))


def forget(paths: list[Path]) -> None:
    """Drops the files from the page cache."""
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_plainly(paths: list[Path], threads: int) -> None:
    def read(path: Path) -> None:
        buffer = bytearray(4 << 20)
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass

    with ThreadPoolExecutor(threads) as readers:
        list(readers.map(read, paths))


@contextmanager
def new_store() -> Iterator[Path]:
    with os.fdopen(os.memfd_create("weights"), "rb") as file:
        yield Path(f"/proc/self/fd/{file.fileno()}")


def load(checkpoint: PinnedCheckpoint, tp: int) -> None:
    """The last rank of one stage, into its host's store, on the default CPU kernels."""
    config = checkpoint.config
    options = resolve(Options(), config, gpus=0)
    threads = len(os.sched_getaffinity(0))
    settings = {"threads": threads, "share": None, "arithmetic": options.arithmetic}
    kernels = select_kernels(options.kernels, torch.device("cpu"), torch.bfloat16, set(), **settings)
    shard = model_shard(config, (0, config.layers), options.context_length, tp, tp - 1)
    with new_store() as store:
        load_weights(shard, checkpoint.tensors, kernels, options.dtype, store)


def measure(folder: Path, profile: bool) -> None:
    paths = sorted(folder.glob("*.safetensors"))
    gib = sum(path.stat().st_size for path in paths) / GIB
    print(f"{gib:.2f} GiB in {len(paths)} files, on {machine()}")

    def timed(label: str, work: Callable[[], object], *, cold: bool, part: float = 1) -> float:
        if cold:
            forget(paths)
        began, processor = time.perf_counter(), time.process_time()
        work()
        seconds, busy = time.perf_counter() - began, time.process_time() - processor
        print(f"{label:<44}{seconds:6.2f} s {part * gib / seconds:6.2f} GiB/s {busy:6.2f} processor s", flush=True)
        return seconds

    checkpoint = pin_checkpoint(str(folder))
    disk = min(timed(f"Plain read on {n} threads, cold", partial(read_plainly, paths, n), cold=True) for n in (1, 4))
    start = timed("The check, cold", partial(pin_checkpoint, str(folder)), cold=True)
    start += timed("Load at TP 1, after the check", partial(load, checkpoint, 1), cold=False)
    timed("Load of one rank of TP 8, after the check", partial(load, checkpoint, 8), cold=False, part=1 / 8)
    alone = timed("Load at TP 1, cold", partial(load, checkpoint, 1), cold=True)
    print(f"Beside the disk's time: the check and a load take {start / disk:.1f} times, a cold load {alone / disk:.1f}")
    if profile:
        with cProfile.Profile() as profiler:
            load(checkpoint, 1)
        profiler.print_stats("tottime")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gib", type=float, default=4)
    parser.add_argument("--folder", help="where the temporary folder is made")
    parser.add_argument("--profile", action="store_true", help="also profile a load")
    arguments = parser.parse_args()
    keep_large_buffers_off_the_heap()  # both as in a stage
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(prefix="baton-loading-", dir=arguments.folder) as folder:
        write_checkpoint(Path(folder), CONFIG | {"num_hidden_layers": math.ceil(arguments.gib / LAYER_GIB)})
        measure(Path(folder), arguments.profile)


if __name__ == "__main__":
    main()

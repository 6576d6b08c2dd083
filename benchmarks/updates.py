"""Seconds from /pause_generation to the first token of the new weights: from a folder, and over gloo.

python -m benchmarks.updates [MODEL [SERVE FLAGS]]
"""

import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file

from baton.common.checkpoints.files import WEIGHTS, weight_files
from baton.common.checkpoints.source import locate
from benchmarks.harness.cluster import Server
from benchmarks.harness.trainer import Trainer, succeed

ROUNDS = 5


def from_disk(server: Any, folder: Path, weight_version: str) -> None:
    succeed(server, "/pause_generation")
    server.get("/flush_cache")
    succeed(server, "/update_weights_from_disk", model_path=str(folder), weight_version=weight_version)
    succeed(server, "/continue_generation")


def seconds_to_serve(server: Any, update: Callable[[str], None], weight_version: str) -> float:
    began = time.perf_counter()
    update(weight_version)
    reply = server.http.post("/generate", json={"text": "Hello", "sampling_params": {"max_new_tokens": 1}}).json()
    assert reply["meta_info"]["weight_version"] == weight_version
    return time.perf_counter() - began


def main() -> None:
    model, *flags = sys.argv[1:] or ["HuggingFaceTB/SmolLM2-135M-Instruct"]
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    source = locate(model, None)
    tensors = {name: each.clone() for file in weight_files(source) for name, each in load_file(source / file).items()}
    seconds: dict[str, list[float]] = {"folder": [], "gloo": []}
    with Server(model, *flags) as server, tempfile.TemporaryDirectory() as scratch:
        folder, trainer = Path(scratch), Trainer(server)
        shutil.copy(source / "config.json", folder)
        updates = {"folder": partial(from_disk, server, folder), "gloo": partial(trainer.update, tensors)}
        for number in range(ROUNDS):
            for way, update in updates.items():
                for tensor in tensors.values():
                    tensor.mul_(1.01)
                if way == "folder":
                    (folder / WEIGHTS).unlink(missing_ok=True)
                    save_file(tensors, folder / WEIGHTS)
                seconds[way].append(seconds_to_serve(server, update, f"{way} {number}"))
        trainer.close()
    print(f"{sum(each.nbytes for each in tensors.values()) / 2**20:.0f} MiB")
    for way, times in seconds.items():
        print(f"{way}: median {statistics.median(times):.2f} s of", *(f"{each:.2f}" for each in times))


if __name__ == "__main__":
    main()

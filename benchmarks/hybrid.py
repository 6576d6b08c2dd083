"""A whole hybrid through HTTP beside transformers' `generate` in float32: Qwen3.5-0.8B's shape, with random weights.

python -m benchmarks.hybrid [--vllm PROGRAM]
"""

import argparse
import sys
import tempfile
from pathlib import Path

from baton.common.errors import UserError
from baton.deploy.bench.workloads import Workloads
from benchmarks import servers
from benchmarks.harness.checkpoints import write_checkpoint
from benchmarks.versus_transformers import WORKLOADS, served_speeds, transformers_speeds

TARGET = 2
SHAPE = {
    "num_hidden_layers": 24,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "vocab_size": 248_320,
    "tie_word_embeddings": True,
}
TINY = {
    "num_hidden_layers": 4,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "vocab_size": 8192,
}


def speeds_of(launch: servers.Launch, make: Workloads) -> dict[str, float]:
    with servers.serving(launch) as server:
        return served_speeds(server, make)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=1, help="requests in each workload (default: 1)")
    parser.add_argument("--vllm", type=Path, help="the vllm program, as a second peer")
    parser.add_argument("--tiny", action="store_true", help="a toy's shape, to try the command")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be above 0")
    shape = SHAPE | TINY if arguments.tiny else SHAPE
    make = Workloads(shape["vocab_size"], arguments.repeats)

    with tempfile.TemporaryDirectory(prefix="baton-hybrid-") as scratch:
        folder = write_checkpoint(Path(scratch), "qwen3_5_text", **shape)
        ours = speeds_of(servers.baton(str(folder)), make)
        peers = {}
        if arguments.vllm:
            flags = ["--dtype", "bfloat16"]  # the only type in which its DeltaNet runs on a CPU
            try:
                peers["vLLM"] = speeds_of(servers.vllm(arguments.vllm, folder, flags, pool_gib=2), make)
            except UserError as error:
                print(f"vLLM is left out. {error}")
        peers["transformers"] = transformers_speeds(
            folder, make
        )  # last, so that its idle threads spin beside no server

    print(servers.machine())
    missed = False
    for name in WORKLOADS:
        ratio = ours[name] / max(speeds[name] for speeds in peers.values())
        missed |= ratio < TARGET
        theirs = ", ".join(f"{peer} {speeds[name]:.1f}" for peer, speeds in peers.items())
        verdict = "MISSED" if ratio < TARGET else "met"
        print(f"{name}: Baton {ours[name]:.1f} tokens/s, {theirs}, ratio {ratio:.2f}, target ≥ {TARGET}: {verdict}")
    return int(missed)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except UserError as error:
        sys.exit(str(error))

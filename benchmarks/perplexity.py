"""What each choice of --quantization costs: bytes, loading time and perplexity, on the native kernels.

python -m benchmarks.perplexity [MODEL ...] [--text FILE]

With the `gguf` package installed, it also rounds the model to llama.cpp's Q8_0 and Q4_0, and scores those weights on
the same tokens. It then fails if int8 or int4 moves the logprobs further than its peer does.
"""

import argparse
import sys
import tempfile
import time
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoTokenizer

from baton.common.checkpoints.files import WEIGHTS
from baton.common.checkpoints.formats.rounded import GROUPS
from baton.common.checkpoints.pinned import pin_checkpoint
from baton.common.checkpoints.source import locate
from baton.common.checkpoints.weights import load_weights
from baton.common.errors import UserError
from baton.common.models.shard import model_shard
from baton.common.options import Options
from baton.kernels.cpu.kernels import NativeKernels
from benchmarks import servers
from benchmarks.arithmetic import own_logprobs

WINDOW = 512
PEERS = {"int8": "Q8_0", "int4": "Q4_0"}
PEERS_TABLES = "Q8_0"
"""llama.cpp gives the head of a Q4_0 file this or, where the width allows, the coarser Q6_K."""


class Score(NamedTuple):
    nbytes: int  # of the matrices
    logprobs: Tensor
    seconds: float | None = None  # of the processor, to load


def score(folder: Path, quantization: str | None, windows: list[list[int]]) -> Score:
    checkpoint = pin_checkpoint(str(folder), quantization=quantization)
    shard = model_shard(checkpoint.config, (0, checkpoint.config.layers), WINDOW)
    started = time.process_time()
    weights = load_weights(shard, checkpoint.tensors, NativeKernels(1, arithmetic="int16"), checkpoint.config.dtype)
    seconds = time.process_time() - started
    packed = (weights.by_name[name] for name, each in shard.parameters.items() if any(each.matrices()))
    nbytes = sum(each.nbytes for each in packed)
    return Score(nbytes, own_logprobs(checkpoint, Options(quantization=quantization), windows), seconds)


def score_peer(folder: Path, name: str, windows: list[list[int]]) -> Score:
    """Its activations stay wide, which llama.cpp's do not."""
    gguf = import_module("gguf")
    tensors, nbytes = load_file(folder / WEIGHTS), 0
    for key, tensor in tensors.items():
        if tensor.ndim == 2:
            kind = gguf.GGMLQuantizationType[name if ".layers." in key else PEERS_TABLES]
            blocks = gguf.quantize(tensor.float().numpy(), kind)
            tensors[key] = torch.from_numpy(gguf.dequantize(blocks, kind))
            nbytes += blocks.nbytes
    with tempfile.TemporaryDirectory(prefix="baton-perplexity-") as copy:
        save_file(tensors, Path(copy, WEIGHTS))
        Path(copy, "config.json").write_bytes((folder / "config.json").read_bytes())
        return Score(nbytes, own_logprobs(pin_checkpoint(copy), Options(), windows))


def report(model: str, text: str, tokens: int) -> list[str]:
    """Prints a model's rows, and returns the choices that are worse than their peers."""
    folder = locate(model)
    encoded = AutoTokenizer.from_pretrained(folder).encode(text, verbose=False)
    if len(encoded) < tokens:
        raise UserError(f"The text has {len(encoded)} tokens; give a longer one, or fewer --tokens.")
    count = tokens // WINDOW
    starts = (len(encoded) // count * number for number in range(count))
    windows = [encoded[start : start + WINDOW] for start in starts]
    original, errors = score(folder, None, windows), {}

    def row(name: str, result: Score) -> None:
        errors[name] = (result.logprobs - original.logprobs).abs().mean()
        perplexity = result.logprobs.mean().neg().exp()
        seconds = "" if result.seconds is None else f"{result.seconds:.1f}"
        cells = f"{result.nbytes / 2**20:.1f}", f"{perplexity:.3f}", f"{errors[name]:.4f}", seconds
        print(f"| {Path(model).name} | {name} | {' | '.join(cells)} |", flush=True)

    row("unrounded", original)
    worse = []
    for choice in GROUPS:
        row(choice, score(folder, choice, windows))
        if (peer := PEERS.get(choice)) and find_spec("gguf") and (folder / WEIGHTS).is_file():
            row(peer, score_peer(folder, peer, windows))
            if errors[choice] > errors[peer]:
                worse.append(f"{choice} is further from {model} than {peer} is.")
    return worse


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=[servers.DEFAULT_MODEL], metavar="MODEL", help="unquantized")
    parser.add_argument("--text", type=Path, help="a file (default: Python's language reference, from pydoc)")
    parser.add_argument("--tokens", type=int, default=4096, help=f"in windows of {WINDOW} (default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.tokens < WINDOW:
        parser.error(f"--tokens must be at least {WINDOW}")
    text = arguments.text.read_text() if arguments.text else " ".join(" ".join(topics.values()).split())
    print(servers.machine())
    print("| Model | Weights | MiB | Perplexity | Mean change of a logprob | CPU seconds to load |")
    print("|---|---|---|---|---|---|")
    if worse := [each for model in arguments.models for each in report(model, text, arguments.tokens)]:
        sys.exit(" ".join(worse))


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(str(error))

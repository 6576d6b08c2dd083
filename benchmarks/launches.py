"""The command that starts each server in a case of `benchmarks.compare`, and the weights that it reads."""

import json
import os
import shlex
import subprocess
from argparse import Namespace
from collections.abc import Callable
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from baton.common.errors import UserError
from benchmarks import servers
from benchmarks.cases import SMALL, Case, Weights

COPY_GROUP = 128  # inputs that share a scale, as in most published checkpoints
_model_folder = cache(servers.model_folder)


def model_of(weights: Weights, arguments: Namespace) -> str:
    return {"small": arguments.model, "large": arguments.large_model, "moe": arguments.moe_model}[weights.model]


def f16_gguf(weights: Weights, arguments: Namespace) -> Path | None:
    """None if no flag says where it is."""
    given = {"small": arguments.gguf, "large": arguments.large_gguf}.get(weights.model)
    if given or not arguments.weights:
        return given
    return _kept(weights, arguments, "F16.gguf")


def launch_of(server: str, case: Case, arguments: Namespace) -> servers.Launch:
    """Downloads or makes the weights if need be. Cases share a server where its command is the same."""
    if server == "llama.cpp":
        return _llama_cpp(case, arguments)
    if server in ("vllm", "zentorch"):
        return _vllm(getattr(arguments, server), case, arguments)
    if server == "pace":
        folder, flags = _checkpoint(case.weights, arguments), shlex.split(arguments.pace_flags)
        return servers.pace(arguments.pace, folder, flags, _pool_gib(case))
    layout = ["--prefill-replicas", "0"] if server == "colocated" else []
    return _baton(case, arguments, layout)


def _llama_cpp(case: Case, arguments: Namespace) -> servers.Launch:
    program, gguf = arguments.llama_server, _gguf(case.weights, arguments)
    if case.workload == "text":
        return servers.llama_cpp(program, gguf, shlex.split(servers.LLAMA_LOOKUP), slots=1)
    if case.workload == "long":
        return servers.llama_cpp(program, gguf, slots=1, slot_tokens=8192)
    if case.weights == SMALL:
        return servers.llama_cpp(program, gguf)
    return servers.llama_cpp(program, gguf, slots=8, slot_tokens=768)


def _vllm(program: Path, case: Case, arguments: Namespace) -> servers.Launch:
    context = [] if case.weights == SMALL else ["--max-model-len", "2048"]
    flags = [*context, *shlex.split(arguments.vllm_flags)]
    return servers.vllm(program, _checkpoint(case.weights, arguments), flags, _pool_gib(case))


def _pool_gib(case: Case) -> int:
    """Enough for every request of the case, with all the peers in memory at once."""
    return 2 if case.weights == SMALL else 1


def _baton(case: Case, arguments: Namespace, layout: list[str]) -> servers.Launch:
    flags = ["--watchdog-timeout", "3600"]  # or it would replace the stages that were frozen between its turns
    if case.weights != SMALL:
        flags += ["--context-length", "2048", "--max-total-tokens", "4096"]  # its peers are in memory too
    if case.workload == "text":
        flags += ["--speculative-algorithm", "auto"]
    flags += [*case.weights.baton_flags, *shlex.split(arguments.baton_flags), *layout]
    return servers.baton(str(_checkpoint(case.weights, arguments)), flags)


def _kept(weights: Weights, arguments: Namespace, ending: str) -> Path:
    folder = arguments.weights or f16_gguf(weights, arguments).parent
    return folder / f"{Path(model_of(weights, arguments)).name}-{ending}"


def _gguf(weights: Weights, arguments: Namespace) -> Path:
    original = f16_gguf(weights, arguments)
    if not original.is_file():
        raise UserError(f"llama.cpp needs {model_of(weights, arguments)} as F16 GGUF in {original}.")
    gguf_type = "BF16" if weights.gguf_type == "F16" and servers.has_bfloat16() else weights.gguf_type
    if gguf_type == "F16":
        return original
    program = arguments.llama_server.with_name("llama-quantize")

    def quantize(path: Path) -> None:
        environment = os.environ | servers.llama_environment(program)
        command = [program, original, path, gguf_type]
        try:
            subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace", check=True)
        except OSError as error:
            raise UserError(f"Could not run {program}: {error.strerror}.") from None
        except subprocess.CalledProcessError as error:
            raise UserError(f"{program} failed on {original}: {error.stderr[-300:].strip()}") from None

    return _made(_kept(weights, arguments, f"{gguf_type}.gguf"), quantize)


def _checkpoint(weights: Weights, arguments: Namespace) -> Path:
    original = _model_folder(model_of(weights, arguments))
    if not weights.copy_format:
        return original

    def quantize(path: Path) -> None:
        if not (original / "model.safetensors").is_file():
            raise UserError(f"The {weights.name} cases need a model whose weights are in one file.")
        config = json.loads((original / "config.json").read_bytes())
        widths = (config["hidden_size"], config["intermediate_size"])
        if weights.copy_format == "awq" and any(width % COPY_GROUP for width in widths):
            raise UserError(f"The awq cases need a model whose widths are multiples of {COPY_GROUP}, not {widths}.")
        from benchmarks.harness.quantized import write_quantized  # which imports torch

        write_quantized(original, path, weights.copy_format, COPY_GROUP)

    return _made(_kept(weights, arguments, weights.copy_format), quantize)


def _made(path: Path, write: Callable[[Path], None]) -> Path:
    """It gets its name only once it is whole, since later runs trust what they find."""
    if not path.exists():
        print(f"Making {path}", flush=True)
        with TemporaryDirectory(dir=path.parent) as scratch:
            unfinished = Path(scratch) / path.name
            write(unfinished)
            unfinished.rename(path)
    return path

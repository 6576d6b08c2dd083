"""Settles what the flags leave open, and refuses what cannot work, before any stage starts."""

import os
from typing import Any

from baton.common.errors import UserError
from baton.common.messages import Role
from baton.common.models.config import ModelConfig
from baton.common.models.dense import Dense
from baton.common.models.dtypes import DTYPE_BYTES
from baton.common.models.families.head import Head
from baton.common.models.shard import head_sizes, kv_states, model_shard, tp_obstacle
from baton.common.options import KernelSet, Options, ResolvedOptions
from baton.common.plan.layout import choose_layout, roles, shard_count
from baton.kernels.arithmetic import native_is_built
from baton.kernels.cuda.scratch import HEAD_SIZES

__all__ = ["resolve", "roles", "shard_count", "wants_gpu"]

CPU_CHUNK = 256
GPU_CHUNK = 2048
GPU_CHUNK_KV_BYTES = 512 << 20
"""Staging holds about ten chunks of KV, so a model with much KV for each token gets smaller chunks by default."""
INTERPRETER_WATCHDOG = 600.0
"""Triton's interpreter may take a minute over one chunk of a tiny model, and that stage is not stuck."""
_TRIED_LINKS: dict[str, Any] = {"kv_transport": "torch", "links_fall_back": True}


def resolve(given: Options, config: ModelConfig, *, gpus: int) -> ResolvedOptions:
    """Shards share GPUs only if the flags that were given ask for more shards than there are GPUs."""
    if given.quantization and isinstance(config.format, Dense):
        raise UserError(
            f"--quantization {given.quantization} needs a checkpoint that is quantized already; serve one, "
            "or round this one as it loads with --quantization int8, int4 or fp8."
        )
    cuda = wants_gpu(given, gpus)
    interpreted = not cuda and given.kernels == "triton"
    settings = given.model_dump(exclude_unset=True)
    kernels = _kernels(given, config, cuda=cuda)
    if given.kernels == "auto" and kernels == "triton" and not given.enable_deterministic_inference:
        settings["kernels_fall_back"] = True
    if interpreted:
        settings.setdefault("watchdog_timeout", INTERPRETER_WATCHDOG)
    dtype = config.dtype if given.dtype == "auto" else given.dtype
    if cuda and dtype == "float16" and not config.family.fits_float16:  # a CPU's activations are float32
        if given.dtype == "float16":
            raise UserError(f"{config.family.architecture} overflows float16 on a GPU; use --dtype bfloat16.")
        dtype = "bfloat16"
    layout = choose_layout(given, config.layers, gpus if cuda else 0)
    settings |= {
        "device": "cuda" if cuda else "cpu",
        "kernels": kernels,
        "dtype": dtype,
        "speculative_algorithm": _drafter(given, config, kernels, is_gpu=cuda or interpreted),
        "kv_cache_dtype": _kv_cache_dtype(given, config, kernels, dtype, cuda=cuda),
        "prefill_replicas": layout.prefill_replicas,
        "prefill_pp": layout.prefill_pp,
        "context_length": given.context_length or config.context_length,
        # These two are right for a CPU. On a GPU they depend on the layout, which is checked first.
        "chunked_prefill_size": given.chunked_prefill_size or CPU_CHUNK,
        "kv_transport": "zmq" if given.kv_transport == "auto" else given.kv_transport,
    }
    options = ResolvedOptions(**settings)
    _check_lengths(options, config)
    for role in roles(options):
        _check_layout(options, config, role)
    if options.enable_deterministic_inference:
        _check_deterministic(options)
    if interpreted and given.kv_transport == "auto":  # it rehearses what GPUs would do
        return ResolvedOptions(**settings | _TRIED_LINKS)
    if not cuda:
        return options

    shared = shard_count(options) > gpus
    if given.kv_transport == "torch" and shared:
        raise UserError("--kv-transport torch needs a GPU for each stage and rank, but some share one; use ipc.")
    if given.kv_transport == "auto":
        settings |= _TRIED_LINKS | {"kv_transport": "ipc" if shared else "torch"}
    settings["chunked_prefill_size"] = given.chunked_prefill_size or _gpu_chunk(options, config)
    return ResolvedOptions(**settings)


def wants_gpu(options: Options, gpus: int) -> bool:
    if options.device == "cuda" and not gpus:
        raise UserError("--device cuda needs an NVIDIA GPU, and none was found; use --device cpu.")
    cuda = options.device == "cuda" or (options.device == "auto" and gpus > 0 and options.kernels != "native")
    if cuda and options.kernels == "native":
        raise UserError("--kernels native runs on the CPU only; use --device cpu or --kernels triton.")
    if not cuda and options.kernels == "triton" and os.environ.get("TRITON_INTERPRET") != "1":
        raise UserError("--kernels triton needs an NVIDIA GPU, or TRITON_INTERPRET=1 on a CPU; use --kernels auto.")
    return cuda


def _kernels(options: Options, config: ModelConfig, *, cuda: bool) -> KernelSet:
    """A set that is insisted on is left for the stages to refuse, since only they know their hosts."""
    if options.kernels != "auto":
        return options.kernels
    can_run = head_sizes(config).issubset(HEAD_SIZES) and (cuda or native_is_built())
    if can_run or options.enable_deterministic_inference:
        return "triton" if cuda else "native"
    return "reference"


def _kv_cache_dtype(options: Options, config: ModelConfig, kernels: KernelSet, dtype: str, *, cuda: bool) -> str:
    native = kernels == "native"
    if options.kv_cache_dtype == "int16" and not native:
        raise UserError("--kv-cache-dtype int16 needs the native CPU kernels; use --kv-cache-dtype auto.")
    if options.kv_cache_dtype != "auto":
        return options.kv_cache_dtype
    if cuda:
        return "bfloat16" if dtype == "bfloat16" else "float16"
    if dtype != "float32":
        return "int16" if native and options.cpu_arithmetic != "float32" else "float16"
    if native and options.cpu_arithmetic == "auto" and model_shard(config, (0, config.layers)).mixtures:
        return "float32"  # or rounded KV alone would send some tokens to other experts
    if options.kernels == "triton":  # its interpreter is there to check numbers, not to save memory
        return "float32"
    return "float16"


def _drafter(options: Options, config: ModelConfig, kernels: KernelSet, *, is_gpu: bool) -> str:
    asked = options.speculative_algorithm
    if config.draft is None:
        if asked in ("standalone", "eagle3"):
            raise UserError(f"--speculative-algorithm {asked} needs --speculative-draft-model-path.")
        assert asked != "mtp", "whoever reads the model's config reads that of its MTP layers too"
        if asked != "auto":
            return asked
        return "none" if is_gpu else "ngram"  # a lookup's gain has not been measured on a GPU
    found, what = "standalone", "a draft model"
    if isinstance(head := config.draft.family, Head):
        found, what = head.algorithm, head.architecture
    if asked not in ("auto", found):
        raise UserError(f"--speculative-draft-model-path names {what}, so --speculative-algorithm cannot be {asked}.")
    unusual = head_sizes(config.draft).difference(HEAD_SIZES)
    if unusual and kernels != "reference":
        raise UserError(f"The drafter's head size, {min(unusual)}, runs only with --kernels reference.")
    return found


def _check_lengths(options: ResolvedOptions, config: ModelConfig) -> None:
    if options.context_length > config.context_length:
        raise UserError(
            f"--context-length {options.context_length} is beyond the model's {config.context_length} tokens."
        )
    if options.max_total_tokens is not None and options.max_total_tokens < options.page_size:
        raise UserError(
            f"--max-total-tokens {options.max_total_tokens} is less than one block of --page-size {options.page_size}."
        )


def _check_layout(options: ResolvedOptions, config: ModelConfig, role: Role) -> None:
    if options.pp(role) > config.layers:
        raise UserError(f"--{role}-pp {options.pp(role)} asks for more stages than the model's {config.layers} layers.")
    if obstacle := tp_obstacle(config, options.tp(role)):
        widths = ", ".join(str(tp) for tp in range(1, config.heads + 1) if not tp_obstacle(config, tp))
        raise UserError(f"--{role}-tp {options.tp(role)} {obstacle}; the widths that work are {widths}.")


def _check_deterministic(options: ResolvedOptions) -> None:
    if options.kernels == "reference":
        raise UserError("--enable-deterministic-inference needs the Triton or native kernels, not --kernels reference.")
    if options.prefill_replicas and options.prefill_tp != options.decode_tp:
        raise UserError(
            f"--enable-deterministic-inference needs one TP width, not --prefill-tp {options.prefill_tp} and "
            f"--decode-tp {options.decode_tp}: either role may compute a token, and their sums would round differently."
        )


def _gpu_chunk(options: ResolvedOptions, config: ModelConfig) -> int:
    tp, itemsize = min(options.tp(role) for role in roles(options)), DTYPE_BYTES[options.kv_cache_dtype]
    token_bytes = sum(state.heads_on_a_rank(tp) * state.head_bytes(itemsize) for state in kv_states(config))
    chunk = GPU_CHUNK
    while options.prefill_replicas and chunk > CPU_CHUNK and chunk * token_bytes > GPU_CHUNK_KV_BYTES:
        chunk //= 2
    return chunk

"""Names all that the bits of a block depend on, besides its tokens and salt. Servers share KV only under one key.

Nothing here needs a revision to be raised by hand. The key holds a digest of Baton's source, and every option that is
not known to be harmless. So an oversight costs hits, and never a bit.
"""

import hashlib
import platform
from collections.abc import Callable, Collection
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash

from baton.common.options import ResolvedOptions
from baton.common.release import release
from baton.common.retention import Paging

if TYPE_CHECKING:
    import torch

_HARMLESS = {
    # Where and when a token runs
    "prefill_replicas",
    "prefill_pp",
    "decode_replicas",
    "decode_pp",
    "chunked_prefill_size",
    "local_prefill_tokens",
    "max_running_requests",
    "watchdog_timeout",
    "enforce_eager",
    # Autoscaling
    "ttft",
    "tpot",
    "min_prefill_replicas",
    "max_prefill_replicas",
    "min_decode_replicas",
    "max_decode_replicas",
    "fixed_devices",
    "scale_down_delay",
    # Where its KV lies, and how it travels
    "max_total_tokens",
    "mem_fraction_static",
    "kv_transport",
    "links_fall_back",
    "kv_staging_chunks",
    "kv_cache_dir",
    "kv_cache_dir_size",
    "kv_offloading_size",
    "enable_hierarchical_cache",
    "hicache_ratio",
    "hicache_size",
    # These matter only through the fingerprint, the groups or the platform.
    "tokenizer",
    "context_length",
    "cpu_arithmetic",
    "kernels_fall_back",
    "speculative_algorithm",
    "speculative_num_draft_tokens",
}


class CacheKey:
    """Call it for the present key, which follows the weights and the cluster's hardware."""

    def __init__(self, options: ResolvedOptions, paging: Paging, fingerprint: Callable[[], str], own: str) -> None:
        """`own` is this shard's platform."""
        settings = sorted(options.model_dump(exclude=_HARMLESS).items())
        has_two_widths = options.prefill_replicas > 0 and options.prefill_tp != options.decode_tp
        groups = [(group.retention, group.nbytes) for group in paging.groups]
        self._fixed = release(), settings, has_two_widths, groups
        self._fingerprint = fingerprint
        self._platforms = frozenset([own])

    def add_platforms(self, platforms: Collection[str]) -> None:
        """Those of other shards, whose activations and KV may reach this one."""
        self._platforms = self._platforms.union(platforms)

    def __call__(self) -> str:
        parts = self._fixed, self._fingerprint(), sorted(self._platforms)
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def describe_platform(kernels: str, device: "torch.device") -> str:
    """The kernel set that a shard really runs, with the hardware and libraries under it."""
    import torch

    # Whatever the kernels, torch makes the RoPE tables and rounds weights on the processor.
    parts = [kernels, torch.__version__, torch.backends.cpu.get_cpu_capability(), _processor("vendor_id")]
    if device.type == "cuda":
        parts += [torch.cuda.get_device_name(device), f"CUDA {torch.version.cuda}"]
    elif kernels != "native":  # torch's matrix libraries choose their code by the model
        parts += [_processor("model name")]
    if kernels == "triton":
        parts += [version("triton")]
    if kernels == "native":
        from baton.kernels.cpu import _native

        built = xxhash.xxh3_64_hexdigest(Path(_native.__file__).read_bytes())
        parts += [next(iter(_native.isas())), built, *platform.libc_ver()]
    return " ".join(parts)


def _processor(field: str) -> str:
    lines = [line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines()]
    return next((value.strip() for name, _, value in lines if name.strip() == field), platform.machine())

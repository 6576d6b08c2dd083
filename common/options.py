"""The settings that shape pipelines. Each field is a flag and a config key."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from baton.common.messages import Role
from baton.kernels.arithmetic import Arithmetic

Dtype = Literal["float32", "float16", "bfloat16"]
DtypeName = Literal["auto", "float32", "float16", "bfloat16"]
KvDtype = Literal[Dtype, "int16", "fp8", "fp8_e5m2"]
KvDtypeName = Literal["auto", KvDtype]
KvTransport = Literal["zmq", "torch", "ipc"]
KernelSet = Literal["reference", "native", "triton"]
Positive = Annotated[int, Field(ge=1)]
MAX_REPLICAS = 256
Replicas = Annotated[int, Field(ge=1, le=MAX_REPLICAS)]

_PICKED = "If the model needs several GPUs and no TP or PP is given, Baton picks it."


class Options(BaseModel):
    """None and "auto" leave the choice to the plan."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    prefill_replicas: int = Field(
        default=1,
        ge=0,
        le=MAX_REPLICAS,
        description="Prefill pipelines. With 0 (colocated mode), decode pipelines read the prompts. "
        "If you leave it out and there are too few GPUs for one, it is 0.",
    )
    prefill_pp: Positive | None = Field(
        default=None,
        description=f"Stages in each prefill pipeline. Default: 2, or 1 if GPUs are too few for that. {_PICKED}",
    )
    prefill_tp: Positive = Field(
        default=1, description=f"Tensor-parallel ranks in each prefill stage. Default: 1. {_PICKED}"
    )
    decode_replicas: Replicas = Field(default=1, description="Decode pipelines.")
    decode_pp: Positive = Field(default=1, description=f"Stages in each decode pipeline. Default: 1. {_PICKED}")
    decode_tp: Positive = Field(
        default=1, description=f"Tensor-parallel ranks in each decode stage. Default: 1. {_PICKED}"
    )
    ttft: float | None = Field(
        default=None, gt=0, description="The time to the first token that autoscaling keeps, in seconds or as 500ms."
    )
    tpot: float | None = Field(default=None, gt=0, description="Likewise, the time for each later token.")
    min_prefill_replicas: Replicas = Field(default=1, description="The fewest prefill pipelines under autoscaling.")
    max_prefill_replicas: Replicas | None = Field(
        default=None, description="The most. It turns autoscaling on. Default: --prefill-replicas."
    )
    min_decode_replicas: Replicas = Field(default=1, description="The fewest decode pipelines under autoscaling.")
    max_decode_replicas: Replicas | None = Field(
        default=None, description="The most. It turns autoscaling on. Default: --decode-replicas."
    )
    fixed_devices: bool = Field(
        default=False, description="Autoscale by moving the first pipelines' devices between the roles."
    )
    scale_down_delay: float = Field(
        default=600, ge=6, le=86400, description="Seconds for which a pipeline must be needless before it is removed."
    )
    enable_expert_parallel: bool = Field(
        default=False,
        description="Give each tensor-parallel rank whole experts, in place of a slice of every expert. "
        "That happens by itself where slices would be uneven.",
    )
    chunked_prefill_size: Positive | None = Field(
        default=None, description="The most prompt tokens in one step. Default: 256 on CPU, 2048 on GPU."
    )
    local_prefill_tokens: int = Field(
        default=16,
        ge=0,
        description="A prompt with at most this many uncached tokens is read by decode itself. 0 turns that off.",
    )
    page_size: int = Field(default=16, ge=1, le=256, description="Tokens in each block of KV cache.")
    max_total_tokens: Positive | None = Field(
        default=None, description="Tokens in each pipeline's KV pool. Default: as `baton plan` shows."
    )
    mem_fraction_static: float = Field(
        default=0.9,
        gt=0,
        le=1,
        description="The fraction of each GPU's memory, or of the host's on a CPU, that the stages there may use.",
    )
    context_length: Positive | None = Field(
        default=None, description="The most tokens in a prompt and its answer together. Default: the model's."
    )
    max_running_requests: Positive = Field(
        default=256, description="The most requests that one pipeline runs at a time."
    )
    disable_radix_cache: bool = Field(default=False, description="Turn the prefix cache off.")
    kv_cache_dir: Path | None = Field(
        default=None,
        description="A folder that keeps the prefix cache across restarts. Hosts and servers may share it, "
        "and it may be deleted at any time. Default: none.",
    )
    kv_cache_dir_size: float | None = Field(
        default=None,
        gt=0,
        le=1e9,
        description="The most GiB that Baton keeps in that folder. Default: 32, or half its disk's free space if less.",
    )
    kv_offloading_size: float | None = Field(
        default=None,
        ge=0,
        description="GiB of host memory in which each pipeline keeps prefixes that leave its pool, over all its ranks.",
    )
    enable_hierarchical_cache: bool = Field(
        default=False, description="Keep prefixes in host memory too, sized by --hicache-ratio or --hicache-size."
    )
    hicache_ratio: float = Field(
        default=2.0, gt=0, description="With --enable-hierarchical-cache: the host's cache, as a multiple of the pool."
    )
    hicache_size: float = Field(
        default=0,
        ge=0,
        description="With --enable-hierarchical-cache: GB of host memory for each rank, in place of the ratio.",
    )
    watchdog_timeout: float = Field(
        default=30,
        gt=0,
        description="Seconds after which a silent stage, or an unfinished step or KV transfer, counts as failed.",
    )
    dtype: DtypeName = Field(default="auto", description="The type of the weights. auto keeps the checkpoint's.")
    tokenizer: str | None = Field(
        default=None,
        min_length=1,
        description="A folder or hub id with the tokenizer and chat template. Default: MODEL.",
    )
    quantization: str | None = Field(
        default=None,
        description="int8, int4 or fp8 rounds an unquantized checkpoint as it loads. Any other value insists on a "
        "quantized checkpoint, whose format is always read from its own config.",
    )
    kv_cache_dtype: KvDtypeName = Field(
        default="auto", description="The type of the KV cache. auto picks a 16-bit type, and fp8 halves that."
    )
    cpu_arithmetic: Literal["auto", Arithmetic] = Field(
        default="auto",
        description="How the native kernels multiply by 16-bit and quantized weights. auto picks int16. float32 is "
        "slower and a little more accurate, and a float32 --dtype or --kv-cache-dtype implies it.",
    )
    device: Literal["auto", "cpu", "cuda"] = Field(
        default="auto", description="Where the model runs. auto picks cuda if there is a GPU."
    )
    kernels: Literal["auto", KernelSet] = Field(
        default="auto",
        description="The code that runs the model: PyTorch (reference), C++ for CPUs (native) or Triton for GPUs. "
        "auto picks the fastest that is available.",
    )
    enforce_eager: bool = Field(default=False, description="Capture no CUDA graphs.")
    enable_deterministic_inference: bool = Field(
        default=False,
        description="On GPUs, give the same tokens and logprobs whatever the batch, chunk size or stages, "
        "at some cost in speed. The native CPU kernels always do.",
    )
    kv_transport: Literal["auto", KvTransport] = Field(
        default="auto",
        description="How KV cache and activations travel between stages: by ZeroMQ, by torch.distributed, or (ipc) "
        "through the memory of a device that they share. On GPUs, auto picks torch if every rank has its own and "
        "otherwise ipc, except for links that fail their test.",
    )
    kv_staging_chunks: int | None = Field(
        default=None,
        ge=2,
        description="Chunks of KV that may be on their way into each decode pipeline. Default: 8 to 32, by memory.",
    )
    speculative_algorithm: Literal["auto", "none", "ngram", "standalone", "eagle3", "mtp"] = Field(
        default="auto",
        description="What guesses tokens ahead, which changes no answer: a lookup in the request itself (ngram), "
        "a draft model (standalone), an EAGLE-3 head, or the checkpoint's own multi-token-prediction layers "
        "(mtp, also called NEXTN or EAGLE). auto follows --speculative-draft-model-path, "
        "and without it picks ngram on a CPU and none on a GPU.",
    )
    speculative_num_draft_tokens: int = Field(
        default=8, ge=1, le=64, description="The longest draft. Each draft's length follows acceptance and load."
    )

    @property
    def draft_tokens(self) -> int:
        """The longest draft, or 0 without speculation."""
        return 0 if self.speculative_algorithm == "none" else self.speculative_num_draft_tokens

    @property
    def moves_kv(self) -> bool:
        """Whether pipelines send each other KV. Colocated ones do, for a prefix that one has and another needs."""
        _, most_decodes = self.replica_bounds("decode")
        return self.prefill_replicas > 0 or (most_decodes > 1 and not self.disable_radix_cache)

    def replicas(self, role: Role) -> int:
        return self.prefill_replicas if role == "prefill" else self.decode_replicas

    @property
    def autoscales(self) -> bool:
        return bool(self.max_prefill_replicas or self.max_decode_replicas or self.fixed_devices)

    def replica_bounds(self, role: Role) -> tuple[int, int]:
        """A colocated cluster stays so."""
        if not self.replicas(role):
            return 0, 0
        fewest, most = self.min_decode_replicas, self.max_decode_replicas
        if role == "prefill":
            fewest, most = self.min_prefill_replicas, self.max_prefill_replicas
        return fewest, most or (MAX_REPLICAS if self.fixed_devices else self.replicas(role))

    def pp(self, role: Role) -> int:
        return (self.prefill_pp or 2) if role == "prefill" else self.decode_pp

    def tp(self, role: Role) -> int:
        return self.prefill_tp if role == "prefill" else self.decode_tp


class ResolvedOptions(Options):
    """The options once the model and the devices are known. Only `max_total_tokens` may still be open."""

    prefill_pp: Positive
    chunked_prefill_size: Positive
    context_length: Positive
    links_fall_back: bool = False  # whether a link that fails its test may go by ZeroMQ
    kernels: KernelSet
    kernels_fall_back: bool = False  # whether a GPU on which Triton does not start may use the reference
    dtype: Dtype
    kv_cache_dtype: KvDtype
    device: Literal["cpu", "cuda"]
    kv_transport: KvTransport
    speculative_algorithm: Literal["none", "ngram", "standalone", "eagle3", "mtp"] = "none"

    @property
    def arithmetic(self) -> Arithmetic:
        """Integers only on the native kernels, and if nothing asks for float32."""
        if self.kernels == "native" and "float32" not in (self.cpu_arithmetic, self.dtype, self.kv_cache_dtype):
            return "int16"
        return "float32"

"""One typed config. Each field is a flag and a key of the config file; flags override the environment and the file."""

import json
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    Json,
    ValidationInfo,
    field_validator,
    model_validator,
)

from baton.common.options import Options
from baton.deploy.keys import listed_keys
from baton.deploy.speculative_config import (
    algorithm_of,
)
from baton.router.parsing.formats import CALL_PARSERS, REASONING_PARSERS

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DTYPE_NAMES = {
    "half": "float16",
    "fp16": "float16",
    "bf16": "bfloat16",
    "float": "float32",
    "fp32": "float32",
    "fp8_e4m3": "fp8",
}
_NEED_AUTOSCALING = ("ttft", "tpot", "min_prefill_replicas", "min_decode_replicas", "scale_down_delay")
AUTOSCALING = frozenset({"max_prefill_replicas", "max_decode_replicas", "fixed_devices", *_NEED_AUTOSCALING})
_MULTIPLES = {"k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}  # as in vLLM


def _origin(text: str) -> str:
    if not re.fullmatch(r"\*|[a-z-]+://[^/\s*,]+/?", text):
        raise ValueError("should be * or origins such as https://example.com")
    return text.rstrip("/").lower()  # as browsers send it


def parse_seconds(text: str) -> float:
    match = re.fullmatch(r"(\d{0,9}\.?\d{1,20}(?:e[-+]?\d{1,2})?) ?(m?s)?", text.strip().lower())
    if not match or not float(match[1]):
        raise ValueError("should be a time above 0, such as 0.5 (seconds) or 50ms")
    return float(match[1]) / (1000 if match[2] == "ms" else 1)


class SamplingDefaults(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    temperature: float | None = Field(default=None, ge=0, le=1e6)
    top_p: float | None = Field(default=None, gt=0, le=1)
    top_k: int | None = Field(default=None, ge=-1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)


class Config(Options):
    """Everything that `baton serve` can be told."""

    model: str = Field(default=DEFAULT_MODEL, min_length=1, description="A Hugging Face model id, or a folder.")
    revision: str | None = Field(
        default=None, min_length=1, description="The model's branch, tag or commit on Hugging Face."
    )
    speculative_draft_model_path: str | None = Field(
        default=None,
        min_length=1,
        description="A smaller model with the same vocabulary, or an EAGLE-3 head: a Hugging Face id, or a folder.",
    )
    speculative_draft_model_revision: str | None = Field(
        default=None, min_length=1, description="Its branch, tag or commit on Hugging Face."
    )
    host: str = Field(default="127.0.0.1", min_length=1, description="The address that the router listens on.")
    port: int = Field(default=8000, ge=0, le=65535, description="The HTTP port. 0 picks a free one.")
    grpc_port: int | None = Field(
        default=None, ge=0, le=65535, description="The port of the public gRPC API. 0 picks a free one. Default: off."
    )
    api_key: tuple[str, ...] | None = Field(
        default=None, repr=False, description="The bearer token that clients send, or several. Or set BATON_API_KEY."
    )
    admin_api_key: tuple[str, ...] | None = Field(
        default=None,
        repr=False,
        description="The same for /admin, flushing caches and loading weights. Or set BATON_ADMIN_API_KEY.",
    )
    ray_address: str | None = Field(
        default=None, min_length=1, description="HOST:PORT of a running Ray cluster. Default: start a local one."
    )
    cluster_name: str | None = Field(
        default=None,
        description="Start this cluster on --ray-address, or join it as one more router. `baton stop` ends it.",
    )
    cluster_secret: str | None = Field(
        default=None,
        min_length=16,
        repr=False,
        description="Authenticates the links between hosts. Or set BATON_CLUSTER_SECRET. Default: a random one.",
    )
    max_queued_requests: int = Field(
        default=1024,
        ge=1,
        description="The most requests that may wait for room in a decode pipeline. Any more get a 429.",
    )
    served_model_name: tuple[Annotated[str, Field(min_length=1)], ...] | None = Field(
        default=None, min_length=1, description="The model's names in the API. Replies use the first. Default: MODEL."
    )
    download_dir: Path | None = Field(
        default=None, description="The folder that caches hub models. Default: Hugging Face's cache."
    )
    seed: int | None = Field(
        default=None, description="Starts the series of seeds for requests that bring none. Default: random."
    )
    generation_config: Literal["auto", "vllm"] = Field(
        default="auto", description="auto takes sampling defaults from the model, and vllm uses neutral ones."
    )
    override_generation_config: SamplingDefaults | None = Field(
        default=None, description='Sampling defaults as JSON, such as {"temperature": 0.6}.'
    )
    default_chat_template_kwargs: Json[dict[str, Any]] | None = Field(
        default=None, description='Variables for the chat template as JSON, such as {"enable_thinking": false}.'
    )
    ssl_certfile: Path | None = Field(default=None, description="A PEM certificate chain. It turns TLS on.")
    ssl_keyfile: Path | None = Field(default=None, description="Its PEM key. Default: in --ssl-certfile.")
    allowed_origins: tuple[Annotated[str, AfterValidator(_origin)], ...] | None = Field(
        default=None, description="The websites whose pages may call the API (CORS), or *. Default: none."
    )
    allow_credentials: bool = Field(default=False, description="Let those pages send cookies.")
    chat_template: Path | None = Field(
        default=None, description="A Jinja file to use in place of the model's chat template."
    )
    tool_call_parser: str | None = Field(
        default=None, description="The format of the model's tool calls, such as hermes. Default: from its template."
    )
    reasoning_parser: str | None = Field(
        default=None,
        description="The format of the model's thinking, such as qwen3, or auto. Chat then splits it from the answer.",
    )
    shutdown_timeout: float = Field(default=30, ge=0, description="Seconds that requests get to finish after SIGTERM.")
    placement_timeout: float = Field(
        default=300, gt=0, description="Seconds to wait for Ray to find room for a pipeline."
    )
    replacement_timeout: float = Field(
        default=300,
        gt=0,
        description="Seconds after which the server exits, if it cannot serve because replacing its pipelines fails.",
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field(default="info", description="How much to log.")
    log_format: Literal["text", "json"] = Field(default="text", description="json makes each line a JSON object.")

    @property
    def served_name(self) -> str:
        return self.served_model_name[0] if self.served_model_name else self.model

    @property
    def draft(self) -> tuple[str | None, str | None]:
        """The drafter's name and revision. With the algorithm `none` it is not even opened."""
        if self.speculative_algorithm == "none":
            return None, None
        return self.speculative_draft_model_path, self.speculative_draft_model_revision

    @property
    def drafts_with_mtp(self) -> bool:
        return self.speculative_algorithm == "mtp"

    def hub_environment(self) -> dict[str, str]:
        """For the processes that download. The hub's client reads it when it is imported."""
        if self.download_dir is None:
            return {}
        return {"HF_HUB_CACHE": str(self.download_dir.expanduser().absolute())}

    def options(self) -> Options:
        """The part that pipelines see. It holds no secret."""
        return Options(**self.model_dump(include=set(Options.model_fields), exclude_unset=True))

    @field_validator(
        "dtype",
        "kv_cache_dtype",
        "device",
        "kernels",
        "kv_transport",
        "log_level",
        mode="before",
    )
    @classmethod
    def _usual_spellings(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        return _DTYPE_NAMES.get(value.lower(), value.lower())

    @field_validator("speculative_algorithm", mode="before")
    @classmethod
    def _peers_algorithms(cls, value: object) -> object:
        return algorithm_of(value) if isinstance(value, str) else value

    @field_validator("context_length", "chunked_prefill_size", "max_total_tokens", mode="before")
    @classmethod
    def _vllms_counts(cls, value: object) -> object:
        if value in ("-1", "auto"):
            return None
        if match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([kmKM])", str(value)):
            return round(float(match[1]) * _MULTIPLES[match[2]])
        return value

    @field_validator("ttft", "tpot", mode="before")
    @classmethod
    def _times_with_units(cls, value: object) -> object:
        return parse_seconds(value) if isinstance(value, str) else value

    @field_validator("served_model_name", "allowed_origins", mode="before")
    @classmethod
    def _one_or_a_json_list(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        return _json(value) if re.fullmatch(r"\[.*\]", value) else [value]

    @field_validator("override_generation_config", mode="before")
    @classmethod
    def _sampling_defaults(cls, value: object) -> object:
        value = _json(value) if isinstance(value, str) else value
        if isinstance(value, dict) and not value.keys() <= SamplingDefaults.model_fields.keys():
            raise ValueError(f"should have no keys but {', '.join(SamplingDefaults.model_fields)}")
        if isinstance(value, dict) and None in value.values():
            raise ValueError("should have a number for each key")
        return value

    @field_validator("generation_config", mode="before")
    @classmethod
    def _names_no_folder(cls, value: str) -> str:
        value = {"model": "auto", "openai": "vllm"}.get(value, value)  # SGLang's words
        if value not in ("auto", "vllm"):
            raise ValueError("should be auto or vllm (give other values with --override-generation-config)")
        return value

    @field_validator("tool_call_parser", "reasoning_parser")
    @classmethod
    def _names_a_parser(cls, name: str | None, info: ValidationInfo) -> str | None:
        known = ["auto", *(CALL_PARSERS if info.field_name == "tool_call_parser" else REASONING_PARSERS)]
        if name is not None and name not in known:
            raise ValueError(f"should be one of {', '.join(known)}")
        return name

    @field_validator("api_key", "admin_api_key", mode="before")
    @classmethod
    def _one_key_or_several(cls, value: object) -> object:
        return listed_keys(value) if isinstance(value, str) else value

    @field_validator("api_key", "admin_api_key")
    @classmethod
    def _fit_a_header(cls, keys: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if keys == ():  # which would open the server
            raise ValueError("should have at least one key")
        if not all(re.fullmatch(r"[!-~]+", key) for key in keys or ()):
            raise ValueError("should be visible ASCII characters, at least one, with no spaces")
        return keys

    @field_validator("ray_address")
    @classmethod
    def _names_a_head(cls, address: str | None) -> str | None:
        if address is not None and address != "auto" and not re.fullmatch(r"[^/\s]+:\d{1,5}", address):
            raise ValueError("should be the Ray head's HOST:PORT, such as 10.0.0.1:6379, or auto")
        return address

    @field_validator("cluster_name")
    @classmethod
    def _is_a_plain_name(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[a-z0-9][a-z0-9-]{0,62}", name):
            raise ValueError("should be at most 63 lower-case letters, digits and hyphens")
        return name

    @field_validator("chat_template", "ssl_certfile", "ssl_keyfile")
    @classmethod
    def _is_a_file(cls, path: Path | None) -> Path | None:
        if path is not None and not os.path.isfile(path):
            raise ValueError("should name a file that exists")
        if path is not None and not os.path.getsize(path):  # it would turn every chat into an empty prompt
            raise ValueError("should name a file that is not empty")
        return path

    @field_validator("kv_cache_dir", mode="before")
    @classmethod
    def _means_the_same_to_stages(cls, path: object) -> object:
        """They have another home and working directory. The disk is not asked, since it may hang."""
        if not isinstance(path, str | Path):
            return path
        if not str(path) or "\0" in str(path):
            raise ValueError("should name a folder")
        return Path(os.path.expanduser(path)).absolute()

    @model_validator(mode="after")
    def _ports_differ(self) -> Self:
        if self.port and self.port == self.grpc_port:
            raise ValueError(f"The HTTP port and the gRPC port are both {self.port}; they must differ.")
        return self

    @model_validator(mode="after")
    def _autoscaling_is_whole(self) -> Self:
        if not self.autoscales:
            if given := [name for name in _NEED_AUTOSCALING if getattr(self, name) != getattr(Options(), name)]:
                flag = "--" + given[0].replace("_", "-")
                raise ValueError(f"{flag} needs --max-prefill-replicas, --max-decode-replicas or --fixed-devices.")
            return self
        if not (self.ttft and self.tpot):
            raise ValueError("Autoscaling needs the limits to keep: give both --ttft and --tpot.")
        if not self.prefill_replicas and (self.max_prefill_replicas or self.fixed_devices):
            raise ValueError("A colocated server has no prefill pipelines to scale; use --max-decode-replicas alone.")
        for role in ("prefill", "decode"):
            fewest, most = self.replica_bounds(role)
            if not fewest <= self.replicas(role) <= most:
                raise ValueError(
                    f"--{role}-replicas is {self.replicas(role)}, but must be at least --min-{role}-replicas "
                    f"({fewest}) and at most --max-{role}-replicas ({most})."
                )
        return self

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ValueError("--ssl-keyfile needs --ssl-certfile.")
        if self.kv_cache_dir_size and not self.kv_cache_dir:
            raise ValueError("--kv-cache-dir-size needs --kv-cache-dir.")
        if self.kv_cache_dir and self.disable_radix_cache:
            raise ValueError("--kv-cache-dir needs the prefix cache, which --disable-radix-cache turns off.")
        if self.cluster_name and not self.ray_address:
            raise ValueError("--cluster-name needs --ray-address, since a local Ray ends with `baton serve`.")
        if self.speculative_draft_model_revision and not self.speculative_draft_model_path:
            raise ValueError("--speculative-draft-model-revision needs --speculative-draft-model-path.")
        if self.download_dir and self.ray_address:
            raise ValueError("--download-dir does not reach a Ray cluster's hosts; set HF_HUB_CACHE on each of them.")
        return self


def _json(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise ValueError("should be valid JSON, with its strings in double quotes") from None

"""Reads config.json, in transformers' older and newer spellings, and refuses what Baton cannot honour."""

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from baton.common.checkpoints.files import (
    ADAPTER,
    EMBEDDING,
    HEAD,
    INDEX,
    WEIGHTS,
    indexed_files,
    read_json,
    read_tensors,
)
from baton.common.checkpoints.formats import read_format
from baton.common.checkpoints.generation import GENERATION_CONFIG
from baton.common.checkpoints.stored import Stored
from baton.common.checkpoints.unstack import unstacked
from baton.common.errors import UserError
from baton.common.models.config import ModelConfig
from baton.common.models.dense import Dense
from baton.common.models.dtypes import FLOATS
from baton.common.models.families import FAMILIES
from baton.common.models.families.base import Family
from baton.common.models.families.multimodal import MULTIMODAL, text_name
from baton.common.models.fields import Count, Factor, convert
from baton.common.models.rope import Rope, read_rope, with_one_type
from baton.common.models.shard import tp_obstacle
from baton.common.models.stacks import names_in_stack

ONLY_VALUES: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "dual_chunk_attention_config": (),
    "attention_chunk_size": (),
    "kv_sharing_modes": (),
    "is_encoder_decoder": (False,),
    "transformers_weights": (WEIGHTS, INDEX),  # another file for the weights
    "configuration_files": ([],),  # or for the config
    "quantization": (),
    "per_layer_config": ({},),
    # vLLM or SGLang apply these, although transformers does not.
    "logit_scale": (1,),
    "rope_is_neox_style": (True,),
    "interleaved_sliding_window": (),
    "llama_4_scaling": (),
}
"""Keys that would change what the model computes, with the values, besides null, that do not.

An `auto_map` is not among them: the `model_type` alone says what a model is, and a checkpoint's code never runs.
"""


class _Named(msgspec.Struct):
    architectures: list[str] | None = None


class _EosConfig(msgspec.Struct, kw_only=True):
    eos_token_id: int | list[int] | None = None


class _Published(_EosConfig, kw_only=True):
    num_hidden_layers: Annotated[int, msgspec.Meta(ge=1, le=4096)]
    num_attention_heads: Count
    hidden_size: Count
    intermediate_size: Count
    vocab_size: Count
    max_position_embeddings: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    rms_norm_eps: Factor = 1e-6
    tie_word_embeddings: bool = False
    dtype: str | None = None
    torch_dtype: str | None = None
    rope_theta: Factor | None = None
    partial_rotary_factor: float | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    original_max_position_embeddings: Count | None = None
    sliding_window: Count | None = None
    use_sliding_window: bool = False
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    quantization_config: dict[str, Any] | None = None
    compression_config: dict[str, Any] | None = None  # compressed-tensors' first name for it


class _RopeByLayerType(msgspec.Struct, forbid_unknown_fields=True):
    full_attention: dict[str, Any] | None = None
    sliding_attention: dict[str, Any] | None = None


def read_config(folder: Path) -> ModelConfig:
    """Needs no weights. Where present, they settle the dtype, what is quantized, and whether the head is tied."""
    path = folder / "config.json"
    if (folder / ADAPTER).is_file():  # transformers would apply it, so the weights beside it are not the whole model
        raise UserError(f"{folder} holds {ADAPTER}; Baton loads no LoRA adapters, so serve a merged model without it.")
    if not path.is_file():
        raise UserError(f"{folder} has no config.json, so it is not a model in the Hugging Face format.")
    raw = read_json(path)
    model_type = raw.get("model_type")
    if isinstance(model_type, str) and (outer := MULTIMODAL.get(model_type)):
        _check_architecture(raw, outer.architecture, *outer.other_architectures)
        text = outer.text_config(raw)
        return replace(config_of(text, _family(text), folder), model_type=model_type)
    return config_of(raw, _family(raw), folder)


def config_of(raw: dict[str, Any], kind: type[Family], folder: Path) -> ModelConfig:
    """`raw` stands for the config.json in `folder`."""
    raw = kind.standardize(raw)
    # A default theta applies last, since `rope_parameters` may hold the stated one.
    published = convert({**kind.defaults, "rope_theta": None, **raw}, _Published, "config.json")
    _check_architecture(raw, kind.architecture)
    for key, values in {**ONLY_VALUES, **kind.only_values}.items():
        if raw.get(key) is not None and raw[key] not in values:
            raise UserError(f"The model's config sets {key} to {raw[key]!r}, which Baton does not support.")
    stated = {key: value for key, value in raw.items() if value is not None}
    family = convert(stated, kind, "config.json", strict=False)

    head_size = published.head_dim or published.hidden_size // published.num_attention_heads
    ropes = _ropes(published, family, head_size)
    context_length = min(rope.context_length(published.max_position_embeddings) for rope in ropes)
    dtype = published.dtype or published.torch_dtype
    config = ModelConfig(
        model_type=raw["model_type"],
        family=family,
        layers=published.num_hidden_layers,
        heads=published.num_attention_heads,
        kv_heads=published.num_key_value_heads or published.num_attention_heads,
        head_size=head_size,
        hidden_size=published.hidden_size,
        intermediate_size=published.intermediate_size,
        vocab_size=published.vocab_size,
        context_length=context_length,
        eos_token_ids=_eos_token_ids(published, folder),
        eps=published.rms_norm_eps,
        ropes=ropes,
        windows=_windows(published, family, context_length),
        tied=published.tie_word_embeddings,
        dtype=dtype if dtype is not None and dtype in FLOATS.values() else "bfloat16",
        format=read_format(published.quantization_config or published.compression_config, folder, kind.own_names),
    )
    config = _as_stored(_as_quantized(config, folder), folder)
    if obstacle := tp_obstacle(config, 1):
        raise UserError(f"The model's config cannot be used: even one rank {obstacle}.")
    return config


def tensor_name(stored: str, family: Family) -> str | None:
    """A stored tensor's name in Llama's scheme, or None if it is no part of the text model."""
    name = text_name(stored)
    return name and family.tensor_name(name)


def text_tensors(folder: Path, family: Family) -> dict[str, Stored]:
    """The tensors of the checkpoint's text model, by their names in Llama's scheme."""
    return text_tensors_among(read_tensors(folder), family)


def text_tensors_among(found: Mapping[str, Stored], family: Family) -> dict[str, Stored]:
    named = [(name, each) for key, each in found.items() if (name := tensor_name(key, family))]
    tensors: dict[str, Stored] = {}
    for name, stored in unstacked(named, family.stacks):
        if tensors.setdefault(name, stored) is not stored:
            raise UserError(f"The checkpoint of {stored.path} holds the tensor {name} under two names.")
    return tensors


def _check_architecture(raw: dict[str, Any], *served: str) -> None:
    """One model type has several architectures, such as a classifier beside the model that generates."""
    listed = convert(raw, _Named, "config.json").architectures
    if listed and set(served).isdisjoint(listed):
        raise UserError(f"The architecture {listed[0]!r} is not supported; {_supported()}.")


def _supported() -> str:
    names = [family.architecture for family in FAMILIES.values()]
    names += [outer.architecture for outer in MULTIMODAL.values()]
    return "Baton serves " + ", ".join(dict.fromkeys(names))


def _family(raw: dict[str, Any]) -> type[Family]:
    name = raw.get("model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        listed = raw.get("architectures")
        architecture = f"{listed[0]!r} " if isinstance(listed, list) and listed else ""
        raise UserError(f"The architecture {architecture}of model type {name!r} is not supported; {_supported()}.")
    return FAMILIES[name]


def _ropes(published: _Published, family: Family, head_size: int) -> tuple[Rope, ...]:
    def read(given: dict[str, Any], theta: object) -> Rope:
        defaults = {"rope_theta": theta, "partial_rotary_factor": published.partial_rotary_factor}
        rope = read_rope(given, defaults, published.max_position_embeddings, head_size)
        if rope.spans_whole_head and not family.proportional_rope:
            raise UserError(f"The model's config asks for proportional RoPE, which {family.architecture} lacks.")
        if rope.partial_rotary_factor != 1 and not (family.partial_rotation or rope.spans_whole_head):
            raise UserError(f"The model's config sets a partial_rotary_factor, which {family.architecture} lacks.")
        if rope.llama_4_scaling_beta and not family.scales_queries:
            raise UserError(f"The model's config sets a llama_4_scaling_beta, which {family.architecture} lacks.")
        return rope

    theta = published.rope_theta or family.defaults.get("rope_theta", 10000.0)
    sliding_theta = family.sliding_rope_theta()
    if sliding_theta is None:
        return (read(_rope_of_all_layers(published), theta),) * published.num_hidden_layers
    by_type = convert(published.rope_parameters or {}, _RopeByLayerType, "RoPE configuration")
    full = read(with_one_type(by_type.full_attention) | with_one_type(published.rope_scaling), theta)
    sliding = read(with_one_type(by_type.sliding_attention), sliding_theta)
    return tuple(sliding if slides else full for slides in _sliding_layers(published, family))


def _rope_of_all_layers(published: _Published) -> dict[str, Any]:
    """A `rope_scaling` replaces the scaling in `rope_parameters`. transformers also drops the theta, by mistake."""
    given = with_one_type(published.rope_parameters)
    if scaling := with_one_type(published.rope_scaling):
        kept = {key: given[key] for key in ("rope_theta", "partial_rotary_factor") if key in given}
        for key, value in kept.items():
            if key not in scaling and getattr(published, key) not in (None, value):
                raise UserError(f"The model's config sets {key} to one value, and in rope_parameters to another.")
        given = kept | scaling
    if published.original_max_position_embeddings:
        given["original_max_position_embeddings"] = published.original_max_position_embeddings
    return given


def _windows(published: _Published, family: Family, context_length: int) -> tuple[int, ...]:
    window = published.sliding_window or 0
    switched_off = family.window == "with use_sliding_window" and not published.use_sliding_window
    if switched_off or not 0 < window < context_length:
        return (0,) * published.num_hidden_layers
    if family.window == "never":
        raise UserError(f"The model's config sets a sliding_window, which {family.architecture} does not have.")
    return tuple(window if slides else 0 for slides in _sliding_layers(published, family))


def _sliding_layers(published: _Published, family: Family) -> list[bool]:
    layers = published.num_hidden_layers
    if published.layer_types is None:
        return [family.slides(index) for index in range(layers)]
    if len(published.layer_types) != layers:
        raise UserError(f"The model's config lists {len(published.layer_types)} layer_types for {layers} layers.")
    return [kind == "sliding_attention" for kind in published.layer_types]


def _eos_token_ids(published: _Published, folder: Path) -> tuple[int, ...]:
    sources: list[_EosConfig] = [published]
    if (path := folder / GENERATION_CONFIG).is_file():
        sources.append(convert(read_json(path), _EosConfig, path.name))
    tokens: list[int] = []
    for source in sources:
        if isinstance(source.eos_token_id, int):
            tokens.append(source.eos_token_id)
        else:
            tokens += source.eos_token_id or []
    return tuple(token for token in dict.fromkeys(tokens) if 0 <= token < published.vocab_size)


def _stored_names(folder: Path) -> Iterable[str]:
    """Absent or damaged weights are for checked_tensors to report."""
    with contextlib.suppress(UserError):
        return read_tensors(folder)
    with contextlib.suppress(UserError):
        if indexed_files(folder):
            return list(read_json(folder / INDEX)["weight_map"])
    return ()


def listed_tensors(folder: Path, family: Family) -> list[str]:
    """The names of `text_tensors`, which an index has before the weights arrive. Expert 0 stands for a stack."""
    names = []
    for stored in _stored_names(folder):
        if name := tensor_name(stored, family):
            names += names_in_stack(name, family.stacks) or [name]
    return names


def _as_quantized(config: ModelConfig, folder: Path) -> ModelConfig:
    """The tensors' names tell which matrices are quantized."""
    if config.format == Dense() or not (names := listed_tensors(folder, config.family)):
        return config
    formats = config.format.as_stored(names)
    has_own_head = formats.of_module("lm_head", usually=False) != Dense()
    return replace(config, format=formats, tied=config.tied and not has_own_head)


def _as_stored(config: ModelConfig, folder: Path) -> ModelConfig:
    with contextlib.suppress(UserError):  # absent or damaged weights are for checked_tensors to report
        tensors = text_tensors(folder, config.family)
        embedding, head = tensors.get(EMBEDDING), tensors.get(HEAD)
        if config.tied and embedding and head and embedding.with_digests().digests != head.with_digests().digests:
            config = replace(config, tied=False)  # a fine-tune that trained its head and kept the old config
        if (stored := embedding or head) and stored.dtype in FLOATS:
            config = replace(config, dtype=FLOATS[stored.dtype])
    return config

"""Reads the config of a draft model or an EAGLE-3 head, and refuses one that does not fit the model.

A head reads the residual stream as it enters layers 2, L // 2 and L - 3, unless its config names others.
A head without `embed_tokens` or `lm_head` uses the model's.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import msgspec

from baton.common.checkpoints.config import config_of, read_config
from baton.common.checkpoints.files import read_json, read_tensors
from baton.common.checkpoints.mtp import read_mtp_config
from baton.common.errors import UserError
from baton.common.models.config import ModelConfig
from baton.common.models.families.eagle3 import Eagle3
from baton.common.models.families.head import Head
from baton.common.models.fields import Count, convert
from baton.common.models.shard import model_states

_ONLY_VALUES = {
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
    "parallel_drafting": False,
    "parallel_draft_step": 1,
}
"""Other values describe heads of another design."""


class _Norms(msgspec.Struct):
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    use_aux_norm: bool = False  # an older name for fc_norm
    norm_output: bool = False


class _SglangKeys(msgspec.Struct):
    eagle_aux_hidden_state_layer_ids: list[int] | None = None


class _HeadKeys(_SglangKeys):
    speculators_model_type: str = "eagle3"
    transformer_layer_config: dict[str, Any] | None = None
    eagle_config: _SglangKeys | None = None
    draft_vocab_size: Count | None = None
    target_hidden_size: Count | None = None


class _LayerKeys(msgspec.Struct):
    """Writers copy these from the model's config, so a `sliding_window` is often there and switched off."""

    model_type: str = "qwen3"  # the default of `speculators`, which alone leaves it out
    sliding_window: Count | None = None
    use_sliding_window: bool | None = None
    max_window_layers: int | None = None  # the first layer that slides
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def window(self, index: int) -> int:
        if self.layer_types:
            slides = self.layer_types[index : index + 1] == ["sliding_attention"]
        else:
            slides = self.use_sliding_window is not False and index >= (self.max_window_layers or 0)
        return (self.sliding_window or 0) if slides else 0


class _Vocabulary(msgspec.Struct):
    vocab: Any = None


class _Tokenizer(msgspec.Struct):
    model: _Vocabulary


def read_draft_config(model: ModelConfig, folder: Path, *, mtp: bool = False) -> ModelConfig:
    """Of the drafter in `folder`, which with `mtp` is a model's multi-token-prediction layers. Needs no weights."""
    path = folder / "config.json"
    raw = read_json(path) if path.is_file() else {}
    marks = {"draft_vocab_size", "speculators_model_type", "eagle_config"}
    if marks & raw.keys() or "eagle3" in str(raw.get("architectures")).lower():
        return _read_head(raw, folder, model)
    if mtp:
        return read_mtp_config(model, folder)
    draft = read_config(folder)
    if any(state.is_snapshot for state in model_states(draft, draft.context_length)):
        raise UserError(
            f"{folder} has recurrent layers, so it cannot be a draft model; choose one with attention only."
        )
    return draft


def _read_head(raw: dict[str, Any], folder: Path, model: ModelConfig) -> ModelConfig:
    keys = convert(raw, _HeadKeys, "EAGLE-3 head's config.json")
    if keys.speculators_model_type != "eagle3":
        raise UserError(f"{folder} is a speculator of the type {keys.speculators_model_type!r}, and not eagle3.")
    layer = keys.transformer_layer_config or raw
    layer_keys = convert(layer, _LayerKeys, "EAGLE-3 head's config.json")
    stated_hidden_size = keys.target_hidden_size or layer.get("hidden_size")
    for what, of_head, of_model in (
        ("hidden size", stated_hidden_size, model.hidden_size),
        ("vocabulary", layer.get("vocab_size"), model.vocab_size),
    ):
        if of_head != of_model:
            raise UserError(f"The EAGLE-3 head is for a model with a {what} of {of_head}, but this one has {of_model}.")
    draft_vocab_size = keys.draft_vocab_size or model.vocab_size
    stored = _tensor_names(folder)

    def holds(module: str, *, without_weights: bool) -> bool:
        return any(module in name.split(".") for name in stored) if stored else without_weights

    is_qwen3 = layer_keys.model_type == "qwen3"  # some writers say so of a Llama layer, so the tensors decide
    settled = {
        **_norms(raw),
        "model_type": "eagle3",
        "architectures": None,  # which need not name its layer's class
        "sliding_window": None,
        "tie_word_embeddings": False,
        "taps": _taps(keys, model.layers),
        "target_hidden_size": model.hidden_size,
        "draft_vocab_size": draft_vocab_size,
        "has_token_offsets": draft_vocab_size != model.vocab_size or holds("d2t", without_weights=False),
        "qk_norm": holds("q_norm", without_weights=is_qwen3),
        "borrows_embedding": not holds("embed_tokens", without_weights=True),
        "borrows_head": draft_vocab_size == model.vocab_size and not holds("lm_head", without_weights=True),
    }
    head = config_of(layer | settled, Eagle3, folder)
    if (head.borrows_embedding or head.borrows_head) and head.hidden_size != model.hidden_size:
        raise UserError("The EAGLE-3 head lacks embed_tokens or lm_head, and the model's are of another width.")
    # It runs at the model's context length, so a window counts even beyond its own max_position_embeddings.
    return replace(head, windows=tuple(map(layer_keys.window, range(head.layers))))


def _taps(keys: _HeadKeys, layers: int) -> list[int]:
    """`speculators` and vLLM name the layers that the hidden states enter, and SGLang those that they leave."""
    taps = [2, layers // 2, layers - 3]
    if keys.eagle_aux_hidden_state_layer_ids:
        taps = keys.eagle_aux_hidden_state_layer_ids
    elif keys.eagle_config and keys.eagle_config.eagle_aux_hidden_state_layer_ids:
        taps = [layer + 1 for layer in keys.eagle_config.eagle_aux_hidden_state_layer_ids]
    if len(set(taps)) < len(taps) or not 0 < min(taps) <= max(taps) <= layers:
        raise UserError(
            f"The EAGLE-3 head reads hidden states after {', '.join(map(str, taps))} layers, "
            f"which are not distinct places in a model of {layers} layers."
        )
    return sorted(taps)


def _norms(raw: dict[str, Any]) -> dict[str, bool]:
    """Writers put the keys that describe a head at the top of its config, or in `eagle_config`."""
    sources = raw, raw.get("eagle_config") or {}
    stated = {key: value for source in sources for key, value in source.items() if value is not None}
    for key, value in _ONLY_VALUES.items():
        if stated.get(key, value) != value:
            raise UserError(f"The EAGLE-3 head's config sets {key} to {stated[key]!r}, which Baton does not support.")
    norms = convert(stated, _Norms, "EAGLE-3 head's config.json")
    return msgspec.structs.asdict(norms) | {"fc_norm": norms.fc_norm or norms.use_aux_norm}


def _tensor_names(folder: Path) -> list[str]:
    with suppress(UserError):  # absent or damaged weights are for checked_tensors to report
        return list(read_tensors(folder))
    return []


def check_vocabulary(model: ModelConfig, files: Mapping[str, bytes], draft_files: Mapping[str, bytes]) -> None:
    """Sizes of one family often pad the same tokenizer differently, so the tokenizers decide where both are given."""
    assert model.draft is not None
    if isinstance(model.draft.family, Head):
        return
    vocabularies = []
    for each in (files, draft_files):
        with suppress(KeyError, msgspec.DecodeError):
            vocabularies.append(msgspec.json.decode(each["tokenizer.json"], type=_Tokenizer).model.vocab)
    if len(vocabularies) == 2:
        if vocabularies[0] != vocabularies[1]:
            raise UserError("The draft model has another tokenizer than the model; choose one of the same family.")
    elif model.draft.vocab_size != model.vocab_size:
        raise UserError(f"The draft model has {model.draft.vocab_size} tokens, but the model has {model.vocab_size}.")

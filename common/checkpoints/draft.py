"""Reads the config of a draft model or an EAGLE-3 head, and refuses one that does not fit the model.

A head reads the residual stream as it enters layers 2, L // 2 and L - 3, unless its config names others.
A head without `embed_tokens` uses the model's.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from baton.common.checkpoints.config import config_of, read_config
from baton.common.checkpoints.files import read_json, read_tensors
from baton.common.errors import UserError
from baton.common.models.config import ModelConfig
from baton.common.models.families.eagle3 import Eagle3
from baton.common.models.fields import Count, convert
from baton.common.models.shard import model_states

_OF_THE_LAYER_ONLY = ("architectures", "auto_map")  # a head's config may name a class that is not its layer's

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


class _Vocabulary(msgspec.Struct):
    vocab: Any = None


class _Tokenizer(msgspec.Struct):
    model: _Vocabulary


def read_draft_config(model: ModelConfig, folder: Path) -> ModelConfig:
    """Of the drafter in `folder`. Needs no weights."""
    path = folder / "config.json"
    raw = read_json(path) if path.is_file() else {}
    marks = {"draft_vocab_size", "speculators_model_type", "eagle_config"}
    if marks & raw.keys() or "eagle3" in str(raw.get("architectures")).lower():
        return _read_head(raw, folder, model)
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
    layer = {
        key: value for key, value in (keys.transformer_layer_config or raw).items() if key not in _OF_THE_LAYER_ONLY
    }
    stated_hidden_size = keys.target_hidden_size or layer.get("hidden_size")
    for what, of_head, of_model in (
        ("hidden size", stated_hidden_size, model.hidden_size),
        ("vocabulary", layer.get("vocab_size"), model.vocab_size),
    ):
        if of_head != of_model:
            raise UserError(f"The EAGLE-3 head is for a model with a {what} of {of_head}, but this one has {of_model}.")
    draft_vocab_size = keys.draft_vocab_size or model.vocab_size
    stored = _tensor_names(folder)
    settled = {
        **_norms(raw),
        "model_type": "eagle3",
        "tie_word_embeddings": False,
        "taps": _taps(keys, model.layers),
        "target_hidden_size": model.hidden_size,
        "draft_vocab_size": draft_vocab_size,
        "has_token_offsets": draft_vocab_size != model.vocab_size or any(name.endswith("d2t") for name in stored),
        "borrows_embedding": bool(stored) and not any(name.endswith("embed_tokens.weight") for name in stored),
    }
    head = config_of(layer | settled, Eagle3, folder)
    if head.layers != 1:
        raise UserError(f"The EAGLE-3 head has {head.layers} layers, and Baton runs only heads of one.")
    if settled["borrows_embedding"] and head.hidden_size != model.hidden_size:
        raise UserError("The EAGLE-3 head has no embed_tokens, and the model's are of another width.")
    return head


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
    if isinstance(model.draft.family, Eagle3):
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

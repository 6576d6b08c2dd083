"""The fields of OpenAI's, vLLM's, SGLang's and others' requests that would change the reply, and that a route may lack.

A route honours those that its request has as fields, and refuses the rest by name. Any other unknown field is ignored.
"""

from typing import Any, TypeAlias

import msgspec

from baton.router.intake.errors import RequestError

Neutral: TypeAlias = "dict[str, tuple[object, ...] | Neutral]"
"""For each field, the values that change nothing; or the table of its own fields, if it holds objects.

Null and empty values never change anything, and nor does false unless true is listed.
"""

_EMPTY: tuple[object, ...] = (None, "", [], {})


def unless_zero(names: str) -> Neutral:
    return dict.fromkeys(names.split(), (0,))


def unless_empty(names: str) -> Neutral:
    return dict.fromkeys(names.split(), ())


def unless_default(*kinds: type[msgspec.Struct]) -> Neutral:
    """The fields of those requests, for a place where they do not belong."""
    return {field.name: (field.default,) for kind in kinds for field in msgspec.structs.fields(kind)}


_SAMPLING = (
    dict.fromkeys(("length_penalty", "typical_p", "tfs_z", "repeat_penalty", "guidance_scale"), (1,))
    | dict.fromkeys(("num_beams", "beam_width"), (1,))
    | unless_zero(
        "use_beam_search early_stopping bad_words allowed_token_ids logits_processors custom_logit_processor "
        "custom_params vllm_xargs stop_regex mirostat mirostat_mode top_a top_n_sigma dry_multiplier xtc_probability "
        "dynatemp_range no_repeat_ngram_size epsilon_cutoff eta_cutoff penalty_alpha repetition_detection watermark "
        "watermarking"
    )
)
_GRAMMARS = unless_zero(
    "guided_grammar guided_whitespace_pattern structural_tag grammar ebnf whitespace_pattern disable_any_whitespace "
    "disable_additional_properties require_reasoning"
)
_PROMPTS = unless_zero(
    "suffix functions audio web_search_options moderation truncate_prompt_tokens prompt_embeds input_embeds documents "
    "chat_template task lora_path lora_request lora_id image_data video_data audio_data session_params "
    "kv_transfer_params positional_embed_overrides multi_item_delimiter_indices"
) | {"modalities": (["text"],), "function_call": ("none",), "verbosity": ("medium",)}
_THINKING: Neutral = {
    "thinking": (True,),
    "reasoning_effort": ("none",),
    "include_reasoning": (True,),
    **dict.fromkeys(("thinking_token_budget", "max_thinking_tokens", "thinking_budget", "reasoning_budget"), (-1,)),
}
_REPLIES = unless_empty("prompt_logprobs") | unless_zero(
    "token_ids_logprob logprob_token_ids return_hidden_states return_routed_experts return_indexer_topk "
    "return_tokens_as_token_ids return_prompt_text return_prompt_token_ids return_meta_info return_entropy "
    "return_sampling_mask return_flat_raw_top_logprobs return_flat_raw_output_top_logprobs "
    "return_input_ids_in_sglext return_output_ids_in_sglext"
)
_ANYWHERE = _SAMPLING | _GRAMMARS | _PROMPTS | _THINKING | _REPLIES

UNSUPPORTED: Neutral = _ANYWHERE | {"structured_outputs": _ANYWHERE}

_OTHER_SPELLINGS = {
    "max_new_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "n_predict": "max_tokens",
    "min_new_tokens": "min_tokens",
    "sampling_seed": "seed",
    "stop_sequences": "stop",
}
"""A client that is made for several servers sends one value under each server's name for it."""

OF_OTHER_APIS = (
    unless_empty("max_new_tokens max_output_tokens sampling_seed stop_sequences sampling_params input_ids")
    | unless_empty("system instructions")
    | unless_zero("min_new_tokens return_logprob")
    | {"n_predict": (-1,)}
)
"""Sent to one of OpenAI's routes, these have a clear meaning and no effect."""

WITHOUT_TEMPLATE: Neutral = {
    "enable_thinking": (True,),
    "tool_choice": ("none", "auto"),
    **dict.fromkeys(("parallel_tool_calls", "add_generation_prompt"), (0, 1)),
}
"""What chat's fields may be on a route that renders no template."""

IN_CONVERSATIONS: Neutral = {"messages": unless_zero("audio tools prefix partial")}


def supported(fields: dict[str, Any], table: Neutral, own: tuple[str, ...] = (), within: str = "") -> dict[str, Any]:
    """The fields that say something. A null is an absent field, and 16.0 is an integer."""
    given: dict[str, Any] = {}
    for name, value in fields.items():
        neutral = table.get(name)
        if isinstance(neutral, dict):
            value = _inner_supported(value, neutral, f"{within}{name}.")
        elif neutral is not None:
            if _changes_nothing(value, neutral) or _repeats_another(name, fields, own):
                continue
            if name not in own:
                raise RequestError(f"{within}{name} is not supported.", name, code="unsupported_parameter")
        if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
            given[name] = int(value)
        elif value is not None:
            given[name] = value
    return given


def _inner_supported(value: object, table: Neutral, within: str) -> object:
    if isinstance(value, dict):
        return supported(value, table, within=within)
    if isinstance(value, list):
        return [supported(each, table, within=within) if isinstance(each, dict) else each for each in value]
    return value


def _changes_nothing(value: object, neutral: tuple[object, ...]) -> bool:
    if value is False:
        return not any(each is True for each in neutral)
    return value in _EMPTY or value in neutral


def _repeats_another(name: str, fields: dict[str, Any], own: tuple[str, ...]) -> bool:
    usual = _OTHER_SPELLINGS.get(name, "")
    return usual in own and fields.get(usual) == fields[name]


def without_fields_of(table: Neutral, kind: type[msgspec.Struct]) -> Neutral:
    """What is left to refuse where those fields are honoured."""
    return {name: neutral for name, neutral in table.items() if name not in kind.__struct_fields__}

"""What a checkpoint's generation_config.json asks of sampling."""

from typing import Any

from baton.common.errors import UserError

GENERATION_CONFIG = "generation_config.json"

_PARAMETERS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}
"""The keys that give a request's defaults, each with its name in a request."""

_ONLY_VALUES: dict[str, tuple[object, ...]] = {
    "num_beams": (1,),
    "penalty_alpha": (0,),
    "dola_layers": (),
    "guidance_scale": (1,),
    "typical_p": (1,),
    "top_h": (),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "min_length": (0, 1),
    "min_new_tokens": (0,),
    "encoder_repetition_penalty": (1,),
    "no_repeat_ngram_size": (0,),
    "encoder_no_repeat_ngram_size": (0,),
    "exponential_decay_length_penalty": (),
    "stop_strings": ([],),
    "bad_words_ids": ([],),
    "suppress_tokens": ([],),
    "begin_suppress_tokens": ([],),
    "sequence_bias": ([], {}),
    "force_words_ids": ([],),
    "constraints": ([],),
    "forced_bos_token_id": (),
    "forced_eos_token_id": (),
    "token_healing": (False,),
    "watermarking_config": (),
}
"""Keys that would change which tokens transformers generates, with the values, besides null, that do not."""


def sampling_defaults(stated: dict[str, Any]) -> dict[str, Any]:
    """By their names in a request."""
    defaults = {name: stated[key] for key, name in _PARAMETERS.items() if stated.get(key) is not None}
    if stated.get("do_sample") is False:
        defaults["temperature"] = 0
    return defaults


def check_generation_config(stated: dict[str, Any]) -> None:
    for key, values in _ONLY_VALUES.items():
        if stated.get(key) is not None and stated[key] not in values:
            raise UserError(
                f"The model's {GENERATION_CONFIG} sets {key}, which Baton does not apply; "
                "remove that key, or pass --generation-config vllm to take no sampling defaults from the file."
            )

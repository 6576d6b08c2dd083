"""vLLM's `--speculative-config`, as the settings that it stands for, and the peers' names for the algorithms."""

import json

from baton.common.errors import UserError

SPECULATIVE_CONFIG = "speculative_config"
_SETTINGS = {
    "method": "speculative_algorithm",
    "model": "speculative_draft_model_path",
    "revision": "speculative_draft_model_revision",
    "num_speculative_tokens": "speculative_num_draft_tokens",
}
_ALGORITHMS = {"draft_model": "standalone", "nextn": "mtp", "eagle": "mtp"}  # SGLang runs MTP layers as EAGLE
_WITHOUT_EFFECT = (
    # Lengths adapt, and one rank runs the drafter at the model's context length.
    "prompt_lookup_max",
    "prompt_lookup_min",
    "disable_by_batch_size",
    "num_speculative_tokens_per_batch_size",
    "draft_tensor_parallel_size",
    "max_model_len",
    # The drafter runs as the model does, in the format of its checkpoint.
    "enforce_eager",
    "disable_padded_drafter_batch",
    "attention_backend",
    "moe_backend",
    "quantization",
)


def algorithm_of(spelling: str) -> str:
    """Baton's name for an algorithm of SGLang's or a method of vLLM's, which has one of MTP for each family."""
    name = spelling.lower()
    return "mtp" if name.endswith("_mtp") else _ALGORITHMS.get(name, name)


def is_speculative_config(name: str) -> bool:
    """Whether it is the flag, or one of its keys after a dot, as in --speculative-config.method."""
    return name.partition(".")[0] == SPECULATIVE_CONFIG


def speculative_settings(name: str, text: str, where: str) -> list[tuple[str, str, str]]:
    """Each setting's name and value, and how an error names it."""
    _, _, dotted_key = name.partition(".")
    given: dict[str, object] = {dotted_key: text} if dotted_key else _json_object(text, where)
    if given.get("model") in ("ngram", "[ngram]"):  # vLLM's older spelling
        given |= {"method": "ngram", "model": None}
    settings = []
    for key, value in given.items():
        if key not in _SETTINGS and key not in _WITHOUT_EFFECT:
            raise UserError(f"{where} has the key {key!r}, and Baton takes only {', '.join(_SETTINGS)}.")
        if key in _SETTINGS and value is not None:
            settings.append((_SETTINGS[key], str(value), where if dotted_key else f"{key!r} in {where}"))
    return settings


def _json_object(text: str, where: str) -> dict[str, object]:
    try:
        given = json.loads(text)
    except (ValueError, RecursionError):
        given = None
    if not isinstance(given, dict):
        raise UserError(f'{where} should be a JSON object, such as {{"method": "ngram"}}.')
    return given

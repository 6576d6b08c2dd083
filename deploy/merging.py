"""Merges the settings of a file, the environment and a command line into one config, under all their spellings."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from difflib import get_close_matches
from itertools import starmap

from pydantic import (
    ValidationError,
)

from baton.common.errors import UserError
from baton.deploy.config import Config
from baton.deploy.data_parallel import without_data_parallel_attention
from baton.deploy.foreign_flags import SWITCHES, rule_of
from baton.deploy.setting import Setting, plain_name
from baton.deploy.speculative_config import (
    SPECULATIVE_CONFIG,
    is_speculative_config,
    speculative_settings,
)

ENVIRONMENT = {
    "api_key": "BATON_API_KEY",
    "admin_api_key": "BATON_ADMIN_API_KEY",
    "cluster_secret": "BATON_CLUSTER_SECRET",
}

# What SGLang and vLLM call the same thing.
ALIASES = {
    "model_path": "model",
    "speculative_algo": "speculative_algorithm",
    "speculative_draft_model": "speculative_draft_model_path",
    "max_model_len": "context_length",
    "gpu_memory_utilization": "mem_fraction_static",
    "max_num_seqs": "max_running_requests",
    "max_num_batched_tokens": "chunked_prefill_size",
    "block_size": "page_size",
    "tokenizer_path": "tokenizer",
    "random_seed": "seed",
    "disable_cuda_graph": "enforce_eager",
    "sampling_defaults": "generation_config",
    "preferred_sampling_params": "override_generation_config",
    "tp": "tp_size",
    "pp": "pp_size",
    "dp": "dp_size",
    "tensor_parallel_size": "tp_size",
    "pipeline_parallel_size": "pp_size",
    "data_parallel_size": "dp_size",
    "enable_ep_moe": "enable_expert_parallel",
    "ep": "ep_size",
    "expert_parallel_size": "ep_size",
}
# A config file may give these a YAML list or mapping, which stands for the same in JSON.
STRUCTURED = {
    "api_key",
    "admin_api_key",
    "served_model_name",
    "allowed_origins",
    "override_generation_config",
    "default_chat_template_kwargs",
    SPECULATIVE_CONFIG,
}
OPPOSITES = {"enable_prefix_caching": "disable_radix_cache"}
# Each sets both roles, unless the same file or command line also gives a role's own setting.
BOTH_ROLES = {
    "tp_size": ("prefill_tp", "decode_tp"),
    "pp_size": ("prefill_pp", "decode_pp"),
    "dp_size": ("prefill_replicas", "decode_replicas"),
}
_FOR_PREFILL = ("prefill_pp", "prefill_tp", "max_prefill_replicas")
EP_SIZE = "ep_size"
EP_SIZE_MEANING = "Above 1, the same as --enable-expert-parallel, which uses all the ranks of --tp-size and no more."


def build_config(*sources: Iterable[Setting], note: Callable[[str], object] = lambda _: None) -> Config:
    """Merge sources, later over earlier, and check the result. `note` is told why a flag is not needed."""
    merged: dict[str, Setting] = {}
    for source in sources:
        merged |= _by_field(source)
    merged = without_data_parallel_attention(merged, note)
    _judge_foreign([merged.pop(name) for name in list(merged) if name not in Config.model_fields], note)
    merged |= _implied_replicas(merged)
    try:
        return Config.model_validate({name: s.text for name, s in merged.items() if s.text is not None})
    except ValidationError as error:
        raise UserError(_sentence(error, merged)) from None


def _implied_replicas(merged: Mapping[str, Setting]) -> dict[str, Setting]:
    """A role starts at its minimum. Settings for prefill ask for that role, even where the default would do without."""
    given = {name: setting for name, setting in merged.items() if setting.text is not None}
    implied = {}
    for own in given.values():
        if own.name in _FOR_PREFILL or (own.name == "fixed_devices" and own.is_on):
            implied["prefill_replicas"] = Setting("prefill_replicas", "1", own.where)
    for name in ("prefill_replicas", "decode_replicas"):
        if fewest := given.get(f"min_{name}"):
            implied[name] = Setting(name, fewest.text, fewest.where)
    return {name: setting for name, setting in implied.items() if name not in merged}


def _judge_foreign(settings: Iterable[Setting], note: Callable[[str], object]) -> None:
    """Reports every refusal at once, and never a value, which may be a secret."""
    refusals = []
    for setting in settings:
        rule = rule_of(setting.name)
        if rule is None:
            refusals.append(f"{setting.where} is not a setting; {_nearest(setting)}.")
        elif setting.text is None or rule.accepts(setting.name, setting.text):
            note(f"{setting.where} is not needed: {rule.fact}.")
        else:
            refusals.append(f"{setting.where} cannot be honoured: {rule.fact}; {rule.instead}.")
    if len(refusals) > 1:
        refusals.insert(0, f"{len(refusals)} settings need a change:")
    if refusals:
        raise UserError("\n  ".join(refusals))


def _nearest(setting: Setting) -> str:
    """Only an abbreviation or a likely slip gets a suggestion: a flag with a similar name may mean something else."""
    known = [*Config.model_fields, *BOTH_ROLES, EP_SIZE, *ALIASES, *OPPOSITES]
    completions = [name for name in known if name.startswith(setting.name)]
    for name in completions or get_close_matches(setting.name, known, n=1, cutoff=0.8):
        spelling = "--" + name.replace("_", "-") if setting.where.startswith("-") else repr(name)
        return f"the nearest is {spelling}"
    return "`baton serve --help` lists them"


def environment_settings(environ: Mapping[str, str]) -> list[Setting]:
    # A secret that was mounted from a file usually ends in a newline.
    return [Setting(name, environ[var].strip(), var) for name, var in ENVIRONMENT.items() if var in environ]


def _by_field(source: Iterable[Setting]) -> dict[str, Setting]:
    fields: dict[str, Setting] = {}
    for setting in _unpacked(map(_canonical, source)):
        if earlier := fields.get(setting.name):
            raise UserError(f"{setting.where} repeats {earlier.where}; keep one of them.")
        fields[setting.name] = setting
    for name, roles in BOTH_ROLES.items():
        if both := fields.pop(name, None):
            fields = dict.fromkeys(roles, both) | fields
    if ep_size := fields.pop(EP_SIZE, None):
        fields.setdefault("enable_expert_parallel", _as_expert_switch(ep_size))
    return fields


def _as_expert_switch(ep_size: Setting) -> Setting:
    if ep_size.text is None:
        return ep_size
    return Setting("enable_expert_parallel", str(ep_size.ranks > 1), ep_size.where)


def _unpacked(settings: Iterable[Setting]) -> Iterator[Setting]:
    for setting in settings:
        if not is_speculative_config(setting.name):
            yield setting
        elif setting.text is not None:
            yield from starmap(Setting, speculative_settings(setting.name, setting.text, setting.where))


def _canonical(setting: Setting) -> Setting:
    """The same setting under its field's name, whatever spelling or alias it was given by."""
    name = plain_name(setting.name)
    text = setting.text
    negated = name.startswith("no_") and _is_switch(name.removeprefix("no_"))  # vLLM has --no-X for every switch
    if negated:
        name = name.removeprefix("no_")
    if negated != (name in OPPOSITES) and text is not None:
        text = str(not setting.is_on)
    return Setting((ALIASES | OPPOSITES).get(name, name), text, setting.where)


def _is_switch(name: str) -> bool:
    field = Config.model_fields.get(name)
    return field.annotation is bool if field else name in OPPOSITES or name in SWITCHES


def _sentence(error: ValidationError, settings: Mapping[str, Setting]) -> str:
    first = error.errors()[0]
    reason = str(first["ctx"]["error"]) if first["type"] == "value_error" else first["msg"]
    if not first["loc"]:
        return reason
    name = str(first["loc"][0])
    # Keeps the middle of pydantic's "Input should be a valid integer, unable to parse ...".
    reason = re.sub(r"^(Input|String|Tuple) |, (unable to|got a) .*$", "", reason)
    given = f", not {settings[name].text!r}" if Config.model_fields[name].repr else ""  # never a secret
    return f"{settings[name].where} {reason}{given}."

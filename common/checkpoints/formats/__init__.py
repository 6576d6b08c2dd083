"""How checkpoints store quantized matrices, one format to a file. Nothing outside this folder names a format."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from baton.common.checkpoints.files import read_json
from baton.common.checkpoints.formats import compressed_tensors, fp4, modelopt
from baton.common.checkpoints.formats.awq import Awq
from baton.common.checkpoints.formats.fp8 import Fp8
from baton.common.checkpoints.formats.gptq import Gptq
from baton.common.checkpoints.formats.schemes import Schemes
from baton.common.errors import UserError
from baton.common.models.dense import Dense
from baton.common.models.format import Formats

FORMATS: dict[str, Callable[[dict[str, Any]], Schemes]] = {
    "fp8": Fp8.from_settings,
    "compressed-tensors": compressed_tensors.read_settings,
    "awq": Awq.from_settings,
    "gptq": Gptq.from_settings,
    "modelopt": modelopt.read_settings,
    "mxfp4": fp4.read_settings,
}
"""By `quant_method`. Each reads the config's `quantization_config`, and refuses what it cannot load."""

SETTINGS_FILES = {"quant_config.json": "awq", "quantize_config.json": "gptq", "hf_quant_config.json": "modelopt"}
"""Where a method's own library keeps those settings."""


def read_format(stated: dict[str, Any] | None, folder: Path, own_names: Mapping[str, str] | None = None) -> Formats:
    """`stated` is from config.json. The same method's own file adds what that leaves out."""
    settings = _flat(stated or {})
    for name, usual_method in SETTINGS_FILES.items():
        if (folder / name).is_file():
            beside = {"quant_method": usual_method} | _flat(read_json(folder / name))
            if _method(settings) in (None, _method(beside)):
                settings = beside | settings
    if not settings:
        return Dense()
    method = _method(settings)
    if not isinstance(method, str) or method not in FORMATS:
        known = ", ".join(FORMATS)
        raise UserError(f"The quantization {method!r} is not supported; Baton loads unquantized weights and {known}.")
    return replace(FORMATS[method](settings), own_names=tuple((own_names or {}).items()))


def _flat(settings: dict[str, Any]) -> dict[str, Any]:
    """ModelOpt and early compressed-tensors keep most of their settings one level down."""
    for key in ("quantization", "quantization_config"):
        if isinstance(settings.get(key), dict):
            settings = settings[key] | settings
    return settings


def _method(settings: dict[str, Any]) -> object:
    """Some writers do not name themselves, and some add their algorithm, as in modelopt_mixed."""
    if method := settings.get("quant_method"):
        return "modelopt" if str(method).startswith("modelopt") else method
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    if "quant_algo" in settings:
        return "modelopt"
    if "config_groups" in settings:
        return compressed_tensors.METHOD
    return None

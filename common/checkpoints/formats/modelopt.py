"""NVIDIA's ModelOpt. Its FP8 has one scale for each matrix or for each output, stored as other writers store it."""

from typing import Any

import msgspec

from baton.common.checkpoints.formats.fp8 import Fp8
from baton.common.checkpoints.formats.quantized import demand
from baton.common.checkpoints.formats.scope import Modules, Scope
from baton.common.models.fields import convert
from baton.common.models.format import Format


class _Settings(msgspec.Struct):
    quant_algo: str | None = None
    exclude_modules: list[str] | None = None  # hf_quant_config.json's name for the list
    ignore: list[str] | None = None  # config.json's


def read_settings(raw: dict[str, Any]) -> Format:
    settings = convert(raw, _Settings, "ModelOpt settings")
    demand("ModelOpt", "quant_algo", settings.quant_algo, ["FP8", "FP8_PER_CHANNEL_PER_TOKEN"])
    return Fp8(scope=Scope(Modules.listed([*(settings.exclude_modules or []), *(settings.ignore or [])])))

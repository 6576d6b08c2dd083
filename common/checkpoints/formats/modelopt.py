"""NVIDIA's ModelOpt, which names one algorithm for the model, or one for each module."""

from collections import defaultdict
from typing import Any

import msgspec

from baton.common.checkpoints.formats.fp4 import Mxfp4, Nvfp4
from baton.common.checkpoints.formats.fp8 import Fp8
from baton.common.checkpoints.formats.quantized import demand
from baton.common.checkpoints.formats.schemes import HEAD, Scheme, Schemes
from baton.common.checkpoints.formats.scope import Modules
from baton.common.errors import UserError
from baton.common.models.fields import Count, convert
from baton.common.models.format import Format

MIXED = "MIXED_PRECISION"

_NVFP4 = ("NVFP4", "W4A16_NVFP4")
_MXFP4 = ("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8")
ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8", *_NVFP4, *_MXFP4)
"""Those with the same weights differ in their activations, which stay wide here unless both are FP8."""


class _Algorithm(msgspec.Struct, frozen=True):
    quant_algo: str | None = None
    group_size: Count | None = None


class _Settings(_Algorithm, frozen=True):
    quantized_layers: dict[str, _Algorithm] | None = None
    exclude_modules: list[str] | None = None  # hf_quant_config.json's name for the list
    ignore: list[str] | None = None  # config.json's


def read_settings(raw: dict[str, Any]) -> Schemes:
    settings = convert(raw, _Settings, "ModelOpt settings")
    excluded = [*(settings.exclude_modules or []), *(settings.ignore or [])]
    if settings.quant_algo == MIXED:
        schemes = _by_module(settings.quantized_layers or {})
    else:
        schemes = [Scheme(_format(settings))]
        if excluded:  # it then lists all that it left, so a head that is not among them is quantized
            schemes.append(Scheme(schemes[0].format, HEAD))
    return Schemes(tuple(schemes), Modules.listed(excluded))


def _by_module(algorithms: dict[str, _Algorithm]) -> list[Scheme]:
    if not algorithms:
        raise UserError(f"ModelOpt with quant_algo {MIXED!r} needs its quantized_layers.")
    modules = defaultdict(list)
    for module, algorithm in algorithms.items():
        modules[algorithm].append(module)
    return [Scheme(_format(algorithm), Modules.exactly(names)) for algorithm, names in modules.items()]


def _format(algorithm: _Algorithm) -> Format:
    name, group = algorithm.quant_algo and algorithm.quant_algo.upper(), algorithm.group_size
    demand("ModelOpt", "quant_algo", name, ALGORITHMS)
    if name in (*_NVFP4, *_MXFP4):
        fp4 = Nvfp4() if name in _NVFP4 else Mxfp4()
        demand(f"ModelOpt's {name}", "group_size", group or fp4.group, [fp4.group])
        return fp4
    if name == "FP8_PB_WO":
        return Fp8((group or 128, group or 128))
    if name == "MXFP8":
        return Fp8((1, group or 32), activations="powers of two")
    return Fp8(activations="static" if name == "FP8" else "dynamic")

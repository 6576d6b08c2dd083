"""Tensors that stack all the experts of a layer. The rest of Baton sees each expert's own tensors in their place."""

import re
from collections.abc import Mapping

Stacks = Mapping[str, tuple[str, ...]]
"""By how a stack's name ends: expert 0's tensors, which lie one after the other and are equally large."""

STACKS: Stacks = {
    "experts.gate_up_proj": ("experts.0.gate_proj.weight", "experts.0.up_proj.weight"),
    "experts.up_proj": ("experts.0.up_proj.weight",),
    "experts.down_proj": ("experts.0.down_proj.weight",),
}
"""As transformers keeps experts in memory, and may save them."""

FUSED_STACKS: Stacks = {
    "experts.gate_up_proj": ("experts.0.gate_up_proj.weight",),
    "experts.down_proj": ("experts.0.down_proj.weight",),
}
"""Where the gate's outputs and up's do not lie apart."""

COMPANIONS = {
    "bias": "bias",
    "blocks": "weight",
    "scales": "weight_scale",
    "scale": "weight_scale",
    "scale_inv": "weight_scale_inv",
    "activation_scale": "activation_scale",
    "input_scale": "input_scale",
    "input_global_scale": "input_global_scale",
    "weight_packed": "weight_packed",
    "weight_scale": "weight_scale",
    "weight_scale_inv": "weight_scale_inv",
    "weight_scale_2": "weight_scale_2",
    "weight_global_scale": "weight_global_scale",
}
"""By what follows a stack's name, after "_" or ".": what an expert's share has in the place of "weight"."""


def of_expert(first: str, expert: int) -> str:
    """From a name of expert 0's."""
    return first.replace(".experts.0.", f".experts.{expert}.")


def of_first_expert(name: str) -> str:
    return re.sub(r"\.experts\.\d+\.", ".experts.0.", name)


def names_in_stack(name: str, stacks: Stacks) -> list[str]:
    """Expert 0's tensors in the tensor of that name; none if it is no stack."""
    for ending, firsts in stacks.items():
        prefix, stem, rest = name.rpartition("." + ending.removesuffix(".weight"))
        suffix = "weight" if name.endswith(ending) else COMPANIONS.get(rest[1:])
        if stem and suffix:
            return [f"{prefix}.{first.removesuffix('weight')}{suffix}" for first in firsts]
    return []

"""Stacks of experts whose matrices are stored as [inputs, outputs], as Qwen publishes Qwen3-VL's.

transformers saves the same model with [outputs, inputs], under the same names and config. Only the shapes tell which.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from baton.common.checkpoints.stored import Stored
from baton.common.errors import UserError
from baton.common.models.stacks import Stacks, names_in_stack, of_expert
from baton.kernels.routing import MAX_EXPERTS


def transposed_stacks(tensors: Mapping[str, Stored], stacks: Stacks) -> set[str]:
    """Their names, with those of their scales.

    A square matrix could lie either way, so a layer's two stacks decide together. Gate and up's rows are as many as
    down's columns only if both are the hidden size.
    """
    modules = set()
    for name, gate_up in tensors.items():
        module, _, ending = name.rpartition(".")
        if ending != "gate_up_proj":
            continue
        if len(names_in_stack(name, stacks)) == 2:
            down = tensors.get(f"{module}.down_proj")
            if down and len(gate_up.shape) == len(down.shape) == 3 and gate_up.shape[1] == down.shape[2]:
                modules.add(module)
        elif f"{name}_weight_scale" in tensors:  # ModelOpt leaves gpt-oss's transposed, unlike OpenAI's MXFP4
            modules.add(module)
    in_modules = (name for name in tensors if name.rpartition(".")[0] in modules)
    return {name for name in in_modules if len(tensors[name].shape) == 3 and names_in_stack(name, stacks)}


def unstack_transposed(name: str, stored: Stored, stacks: Stacks) -> Iterator[tuple[str, Stored]]:
    """An expert's gate and up are columns of the same bytes."""
    firsts = names_in_stack(name, stacks)
    if len(stored.shape) != 3 or not 1 <= stored.shape[0] <= MAX_EXPERTS or stored.shape[2] % len(firsts):
        raise UserError(f"The tensor {name} in {stored.path} cannot stack experts in {list(stored.shape)}.")
    count, inputs, columns = stored.shape
    outputs, nbytes = columns // len(firsts), stored.nbytes // count
    for expert in range(count):
        whole = replace(stored, shape=(outputs, inputs), offset=stored.offset + expert * nbytes, nbytes=nbytes)
        for place, first in enumerate(firsts):
            yield of_expert(first, expert), replace(whole, transposed_from=place * outputs)

"""Presents a tensor that stacks a layer's experts as the tensors of each expert, which are runs of its bytes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from baton.common.checkpoints.stored import Stored
from baton.common.checkpoints.transposed import transposed_stacks, unstack_transposed
from baton.common.errors import UserError
from baton.common.models.stacks import Stacks, names_in_stack, of_expert
from baton.kernels.routing import MAX_EXPERTS


def unstacked(tensors: Sequence[tuple[str, Stored]], stacks: Stacks) -> Iterator[tuple[str, Stored]]:
    """A tensor that is no stack stands for itself."""
    tensors = [(name, _without_block_axes(name, stored)) for name, stored in tensors]
    transposed = transposed_stacks(dict(tensors), stacks)
    counts = [each.shape[0] for name, each in tensors if len(each.shape) > 2 and names_in_stack(name, stacks)]
    for name, stored in tensors:
        if name in transposed:
            yield from unstack_transposed(name, stored, stacks)
        elif firsts := names_in_stack(name, stacks):
            yield from _unstack(name, stored, firsts, max(counts, default=1))
        else:
            yield name, stored


def _without_block_axes(name: str, stored: Stored) -> Stored:
    """gpt-oss gives the bytes of each group an axis. ModelOpt keeps an axis of 1 for each side of a block."""
    match stored.shape:
        case (experts, outputs, groups, of_each) if name.endswith("_proj_blocks"):
            return replace(stored, shape=(experts, outputs, groups * of_each))
        case (rows, 1, columns, 1) if name.endswith(".weight_scale"):
            return replace(stored, shape=(rows, columns))
    return stored


def _unstack(name: str, stored: Stored, firsts: list[str], experts: int) -> Iterator[tuple[str, Stored]]:
    """One scale may serve both matrices of an expert, or those of all the `experts`."""
    shared = stored.shape in ((), (1,))
    count, *shape = (experts,) if shared else stored.shape
    pieces = len(firsts) if math.prod(shape) > 1 else 1  # of one expert's bytes
    if not 1 <= count <= MAX_EXPERTS or (pieces > 1 and shape[0] % pieces):
        raise UserError(f"The tensor {name} in {stored.path} cannot stack experts in {list(stored.shape)}.")
    if pieces > 1:
        shape[0] //= pieces
    nbytes = stored.nbytes if shared else stored.nbytes // (count * pieces)
    for expert in range(count):
        for place, first in enumerate(firsts):
            start = 0 if shared else (expert * pieces + place % pieces) * nbytes
            own = replace(stored, shape=tuple(shape), offset=stored.offset + start, nbytes=nbytes)
            yield of_expert(first, expert), own

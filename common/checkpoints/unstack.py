"""Presents a tensor that stacks a layer's experts as the tensors of each expert, which are runs of its bytes."""

from collections.abc import Iterator
from dataclasses import replace

from baton.common.checkpoints.files import Stored
from baton.common.errors import UserError
from baton.common.models.stacks import Stacks, names_in_stack, of_expert
from baton.kernels.routing import MAX_EXPERTS


def unstack(name: str, stored: Stored, stacks: Stacks) -> Iterator[tuple[str, Stored]]:
    """A tensor that is no stack stands for itself."""
    firsts = names_in_stack(name, stacks)
    if not firsts:
        yield name, stored
        return
    if len(stored.shape) < 2 or not 1 <= stored.shape[0] <= MAX_EXPERTS or stored.shape[1] % len(firsts):
        raise UserError(f"The tensor {name} in {stored.path} cannot stack experts in {list(stored.shape)}.")
    count, rows, *rest = stored.shape
    names = [of_expert(first, expert) for expert in range(count) for first in firsts]
    shape, nbytes = (rows // len(firsts), *rest), stored.nbytes // len(names)
    for place, own in enumerate(names):
        yield own, replace(stored, shape=shape, offset=stored.offset + place * nbytes, nbytes=nbytes)

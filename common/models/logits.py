"""What a family does to the results of its head."""

from torch import Tensor

from baton.common.models.families.base import Family


def adjust_logits(logits: Tensor, family: Family) -> Tensor:
    """In place."""
    if (scale := family.logit_scale()) != 1:
        logits.mul_(scale)
    if cap := family.logit_cap():
        logits.div_(cap).tanh_().mul_(cap)
    return logits

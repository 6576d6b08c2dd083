"""The GPU that Ray has given this process."""

import torch

from baton.common.errors import UserError


def describe_gpu() -> tuple[str, int]:
    """Its identity, the same in every process that shares it, and its memory in bytes."""
    if not torch.cuda.is_available():
        raise UserError(
            f"torch {torch.__version__} cannot use a GPU on this host; install a CUDA build or pass --device cpu."
        )
    properties = torch.cuda.get_device_properties(0)
    return str(properties.uuid), int(properties.total_memory)

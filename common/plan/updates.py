"""What a trainer's update in place takes beside the shards.

None of it is taken from the pools, since most servers never meet a trainer. It must fit what the shards' plans leave.
"""

import math

from baton.common.models.config import ModelConfig
from baton.common.models.dtypes import DTYPE_BYTES
from baton.common.plan.costs import CUDA_CONTEXT, NCCL_BUFFERS


def largest_tensor_bytes(config: ModelConfig) -> int:
    """The embedding, in the checkpoint's type. A trainer's buckets show any that is larger, such as stacked experts."""
    return config.vocab_size * config.hidden_size * DTYPE_BYTES[config.dtype]


def nccl_receiver_bytes(groups: int, tensor_bytes: int) -> int:
    """On a GPU that has a rank in that many of a trainer's groups. Each is a process, and one at a time receives."""
    return groups * (CUDA_CONTEXT + NCCL_BUFFERS) + tensor_bytes


def gpu_room_cure(needed: int, device_bytes: int) -> str:
    """A GPU's pools take all of their shares, so only what lies outside those is sure to be left."""
    fraction = math.floor(100 * (1 - needed / device_bytes)) / 100
    return f"start with --mem-fraction-static {fraction:g}" if fraction > 0 else "use gloo, or a folder"

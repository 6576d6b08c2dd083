"""The kernel set that a stage's options ask for."""

import torch

from baton.common.checkpoints.weights import torch_dtype
from baton.common.errors import UserError
from baton.common.models.config import ModelConfig
from baton.common.models.shard import head_sizes
from baton.common.options import ResolvedOptions
from baton.kernels.cpu.cores import CoreShare
from baton.kernels.program import KernelSet
from baton.kernels.select import KernelsUnavailableError, select_kernels


def kernels_for(
    config: ModelConfig, options: ResolvedOptions, *, threads: int, share: CoreShare | None = None
) -> KernelSet:
    """On a GPU, for torch's current device. It also sets torch's threads to suit them."""
    device = torch.device("cuda", torch.cuda.current_device()) if options.device == "cuda" else torch.device("cpu")
    try:
        kernels = select_kernels(
            options.kernels,
            device,
            torch_dtype(options.dtype),
            head_sizes(config),
            threads=threads,
            share=share,
            arithmetic=options.arithmetic,
            deterministic=options.enable_deterministic_inference,
            fall_back=options.kernels_fall_back,
        )
    except KernelsUnavailableError as error:
        if options.enable_deterministic_inference:
            raise UserError(f"The kernels of --enable-deterministic-inference cannot be used: {error}.") from None
        raise UserError(f"--kernels {options.kernels} cannot be used: {error}; use --kernels reference.") from None
    # Beside kernels with threads of their own, torch's pool would only spin on their cores.
    torch.set_num_threads(threads if kernels.name == "reference" and device.type == "cpu" else 1)
    return kernels

"""What every kernel set must store of a mixture's choices."""

import torch

from baton.kernels.interface import RowPlace
from baton.kernels.routing import Routing
from benchmarks.harness import synthetic


def check_stored_experts(kernels, count, dtype):
    """It holds only two of the experts, and one token is replayed."""
    mixture, device = synthetic.RandomExperts(count, 32, 16), kernels.device
    chosen = torch.tensor([[0, 1, count - 1], [2, 3, 4], [1, count - 3, count - 2]])
    mixture.router = torch.zeros(count, 32).index_put_((chosen, torch.arange(3)[:, None]), torch.tensor([1.0, 3, 2]))
    batch = synthetic.batch([(3, 3)], [[0]], 4, device)
    batch.slots.copy_(torch.tensor([6, -1, 1]))
    pages = torch.full((2, 20), 9, dtype=dtype, device=device)
    place = RowPlace(0, torch.unflatten(pages[:, 4:16], 1, (4, 3)))
    expected = torch.full((2, 20), 9)
    expected[1, 10:13], expected[0, 7:10] = chosen[0], chosen[2]
    x = torch.eye(3, 32, dtype=kernels.dtype, device=device)
    kernels.experts(x, mixture.pack(kernels, range(1, 3)), Routing(3), chosen=(place, batch))
    assert pages.tolist() == expected.tolist()

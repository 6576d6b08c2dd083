import psutil
import torch

from baton.kernels.cpu.kernels import NativeKernels
from tests.support.native import needs_native


@needs_native
def test_a_new_block_does_not_make_a_huge_page_resident_in_every_layer():
    pool = NativeKernels(1).new_pool(30, 4096, 16, 3, 64, torch.float16)
    before = psutil.Process().memory_info().rss
    pool.keys[:, 2000] = pool.values[:, 2000] = 1
    assert psutil.Process().memory_info().rss - before < 16 << 20  # huge pages would take 120 MiB

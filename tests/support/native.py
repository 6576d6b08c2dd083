"""Small random layers and batches for the tests of the native kernels."""

import contextlib
import itertools

import pytest
import torch

from baton.common.models.blocks import gated_mlp, self_attention
from baton.common.models.families.base import Family
from baton.kernels.cpu.kernels import available, isas
from baton.kernels.gate import Gate
from baton.kernels.interface import Batch
from baton.kernels.quantized.awq import AwqWeight
from benchmarks.harness import synthetic

needs_native = pytest.mark.skipif(not available(), reason="the native kernels are not built")
every_isa = pytest.mark.parametrize("isa", isas())
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
KV_DTYPES = [*DTYPES, torch.float8_e4m3fn, torch.float8_e5m2]


@contextlib.contextmanager
def quiet_torch():
    """Seeded, and on one thread: on a busy machine torch's threads spend far longer meeting than working."""
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def same_bits(a, b):
    return a.shape == b.shape and torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def random_awq(inputs, outputs, group):
    def words(rows):
        return torch.randint(-(2**31), 2**31, (rows, outputs // 8)).int()

    return AwqWeight(words(inputs), words(inputs // group), (torch.randn(inputs // group, outputs) / 50).half())


class Biased(Family, frozen=True):
    """Llama's layer, with every bias."""

    qk_norm: bool = True

    def forward(self, layer, hidden):
        x = layer.rms_norm(hidden, "first")
        layer.add(hidden, self_attention(layer, x, qkv_bias=True, out_bias=True, qk_norm=self.qk_norm))
        layer.add(hidden, gated_mlp(layer, layer.rms_norm(hidden, "second"), bias=True))


class Unusual(Family, frozen=True):
    """What Llama's layer lacks. Its MLP reads the same input as its attention, so that value outlives attention."""

    def forward(self, layer, hidden):
        x = layer.rms_norm(hidden, "first")
        attended = self_attention(layer, x, rotate=layer.index == 1, scale=0.3)
        layer.add(hidden, layer.rms_norm(attended, "second"))
        layer.add(hidden, layer.scale(gated_mlp(layer, x, gate=Gate.GELU_TANH), 0.22))


def model_config(heads=6, kv_heads=2, head_size=32, *, family=None, windows=(0, 0), rotary=1.0):
    shape = heads, kv_heads, head_size, 44, 52
    return synthetic.config(*shape, family=family or Biased(), windows=windows, context=1024, rotary=rotary)


def poisoned_pool(kernels, shape, *, layers=2, tokens=1024, page=16, dtype=torch.float16):
    pool = kernels.new_pool(layers, tokens // page + 4, page, shape.kv_heads, shape.head_size, dtype)
    synthetic.poison(pool)
    return pool


def shuffled_tables(pool, lengths):
    blocks = iter(torch.randperm(pool.keys.shape[1]).tolist())
    return [list(itertools.islice(blocks, -(-length // pool.page_size))) for length in lengths]


def batch_of(pool, works):
    """Each work is (block table, first position, end position). The tables lie in the opposite order."""
    page, width = pool.page_size, max(len(table) for table, _, _ in works)
    return Batch(
        ints([p for _, start, end in works for p in range(start, end)]),
        ints([table[p // page] * page + p % page for table, start, end in works for p in range(start, end)]),
        ints([0, *itertools.accumulate(end - start for _, start, end in works)]),
        ints([end for _, _, end in works]),
        ints([table + [0] * (width - len(table)) for table, _, _ in reversed(works)]),
        ints(range(len(works))[::-1]),
        max(end - start for _, start, end in works),
        max(end for _, _, end in works),
    )

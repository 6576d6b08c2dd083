"""Random models and batches for any kernel set, with no checkpoint."""

from functools import partial
from itertools import accumulate

import torch

from baton.common.checkpoints.weights import Weights
from baton.common.models.config import ModelConfig
from baton.common.models.dense import Dense
from baton.common.models.families.llama import Llama
from baton.common.models.rope import Rope
from baton.common.models.shard import model_shard
from baton.deploy.profiling.random_weights import RandomReader
from baton.kernels.gate import Gate
from baton.kernels.interface import Batch, KvPlace
from baton.kernels.quantized.awq import AwqWeight
from baton.kernels.quantized.fp4 import GROUPS, MXFP4_SCALE, NVFP4_SCALE, Fp4Weight
from baton.kernels.quantized.fp8 import Fp8Weight
from baton.kernels.quantized.int8 import Int8Weight


def config(heads, kv_heads, head_size, hidden, inner, *, windows=(0,), context=4096, rotary=1.0, **fields):
    """Llama's, with one layer for each window. `fields` are those of `ModelConfig`."""
    defaults = {
        "model_type": "synthetic",
        "family": Llama(),
        "layers": len(windows),
        "heads": heads,
        "kv_heads": kv_heads,
        "head_size": head_size,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "vocab_size": 50,
        "context_length": context,
        "eos_token_ids": (),
        "eps": 1e-5,
        "ropes": (Rope("default", 10_000.0, context, partial_rotary_factor=rotary),) * len(windows),
        "windows": tuple(windows),
        "tied": False,
        "dtype": "bfloat16",
        "format": Dense(),
    }
    return ModelConfig(**defaults | fields)


def weights(kernels, config, *, tp=1):
    """Those of rank 0 of the whole model."""
    shard = model_shard(config, (0, config.layers), config.context_length, tp)
    reader = RandomReader(config.dtype, kernels.device)
    return Weights(shard, {name: each.load(reader, kernels) for name, each in shard.parameters.items()})


def places(weights, pool):
    """Every layer's KV in one pool, under one table."""
    return {layer.states[0].name: KvPlace(0, pool, index) for index, layer in enumerate(weights.shard.layers)}


def program(kernels, weights, pool, reduce=None):
    operations = [layer.operations for layer in weights.shard.layers]
    return kernels.compile(operations, weights.by_name, places(weights, pool), reduce)


def rope_table(width, device="cpu", positions=4096):
    angles = torch.outer(torch.arange(positions), 10_000 ** -torch.linspace(0, 1, width // 2))
    return torch.cat([angles.cos(), angles.sin()], 1).to(device)


def dense(inputs, outputs, dtype, device="cpu"):
    return torch.randn(outputs, inputs, dtype=dtype, device=device).mul_(inputs**-0.5)


def awq(inputs, outputs, group, device="cpu"):
    def words(rows):
        return torch.randint(-(2**31), 2**31, (rows, outputs // 8), dtype=torch.int32, device=device)

    scales = (torch.rand(inputs // group, outputs, device=device) + 0.5) * inputs**-0.5 / 6
    return AwqWeight(words(inputs), words(inputs // group), scales.half())


def fp8(inputs, outputs, group, device="cpu"):
    """Its values are drawn from every finite FP8 number."""
    magnitudes, signs = (torch.randint(0, end, (outputs, inputs), device=device) for end in (127, 2))
    scales = (torch.rand(-(-inputs // group), outputs, device=device) + 0.5) * inputs**-0.5 / 100
    return Fp8Weight((signs << 7 | magnitudes).byte().view(torch.float8_e4m3fn), scales, group)


def int8(inputs, outputs, group, device="cpu"):
    values = torch.randint(-128, 128, (outputs, inputs), dtype=torch.int8, device=device)
    scales = (torch.rand(outputs, inputs // group, device=device) + 0.5) * inputs**-0.5 / 74
    return Int8Weight(values, (scales * (torch.randint_like(scales, 2) * 2 - 1)).half().T.contiguous())


def _fp4(inputs, outputs, group_scales, typical):
    values = torch.randint(0, 256, (outputs, inputs // 2), dtype=torch.uint8, device=group_scales.device)
    output_scales = (torch.rand(outputs, device=group_scales.device) + 0.5) * inputs**-0.5 / (3 * typical)
    return Fp4Weight(values, group_scales, output_scales)


def mxfp4(inputs, outputs, device="cpu"):
    exponents = torch.randint(118, 124, (outputs, inputs // GROUPS[MXFP4_SCALE]), dtype=torch.uint8, device=device)
    return _fp4(inputs, outputs, exponents.view(MXFP4_SCALE), typical=2**-5)


def nvfp4(inputs, outputs, device="cpu"):
    """Its groups' scales are drawn from every finite FP8 number that is not negative."""
    scales = torch.randint(0, 127, (outputs, inputs // GROUPS[NVFP4_SCALE]), dtype=torch.uint8, device=device)
    return _fp4(inputs, outputs, scales.view(NVFP4_SCALE), typical=100)


class RandomExperts:
    """`matrix(inputs, outputs)` makes each of an expert's two. The default is float32.

    With `extras`, the experts have biases and scales, and the router has a correction.
    """

    def __init__(self, count, width, inner, matrix=None, *, gate=Gate.SILU, extras=False, router_width=None):
        matrix = matrix or partial(dense, dtype=torch.float32)
        outputs = 2 * inner if gate.paired else inner
        self.gate = gate
        self.router = dense(router_width or width, count, torch.float32)
        self.gate_up = [matrix(width, outputs) for _ in range(count)]
        self.down = [matrix(inner, width) for _ in range(count)]
        self.gate_up_bias = self.down_bias = [None] * count
        self.correction = self.scales = None
        if extras:
            self.gate_up_bias, self.down_bias = torch.randn(count, outputs), torch.randn(count, width)
            self.correction, self.scales = torch.randn(count) / 4 - 1, torch.rand(count) + 0.5

    def tie(self, winners):
        """Give all the experts the same logit, and fill all but the first few with NaN."""
        self.router.zero_()
        for matrix in self.gate_up[winners:] + self.down[winners:]:
            matrix.fill_(torch.nan)

    def pack(self, kernels, own=None):
        held = slice(own.start, own.stop) if own else slice(None)
        gate_up = map(partial(kernels.pack, gate=self.gate), self.gate_up[held], self.gate_up_bias[held])
        down = map(kernels.pack, self.down[held], self.down_bias[held])
        vectors = (None if each is None else each.to(kernels.device) for each in (self.correction, self.scales))
        return kernels.pack_experts(kernels.pack(self.router), gate_up, down, *vectors, own)


def scattered_blocks(contexts, page_size):
    """Each context's blocks, in shuffled order. Block 0 belongs to nobody."""
    counts = [-(-context // page_size) for context in contexts]
    return [part.tolist() for part in (torch.randperm(sum(counts)) + 1).split(counts)]


def slots(blocks, page_size, start, end):
    return [blocks[position // page_size] * page_size + position % page_size for position in range(start, end)]


def poison(pool):
    """All ones are NaN in every type of KV."""
    for plane in (pool.keys, pool.values):
        plane.view(torch.uint8).fill_(255)


def filled_pool(kernels, layers, contexts, tables, page_size, kv_heads, size, dtype):
    """Random where the contexts lie, and NaN in every other slot."""
    pool = kernels.new_pool(layers, max(map(max, filter(None, tables))) + 1, page_size, kv_heads, size, dtype)
    owned = [s for context, blocks in zip(contexts, tables, strict=True) for s in slots(blocks, page_size, 0, context)]
    owned = torch.tensor(owned, device=kernels.device)
    for store in (*pool.keys, *pool.values):
        store.fill_(torch.nan)
        store[owned // page_size, owned % page_size] = torch.randn(
            len(owned), kv_heads, size, device=kernels.device
        ).to(dtype)
    return pool


def batch(spans, tables, page_size, device):
    """`spans` holds each sequence's (queries, context). A context of 0 is padding."""
    positions, written = [], []
    for (queries, context), blocks in zip(spans, tables, strict=True):
        positions += range(context - queries, context) if context else [0] * queries
        written += slots(blocks, page_size, context - queries, context) if context else [-1] * queries
    counts, contexts = zip(*spans, strict=True)
    width = max(map(len, tables))
    tables = [blocks + [0] * (width - len(blocks)) for blocks in tables]
    # The tables lie in the opposite order, so that a kernel which ignored `table_rows` would be wrong.
    columns = positions, written, [0, *accumulate(counts)], contexts, tables[::-1], range(len(tables))[::-1]
    ints = partial(torch.tensor, dtype=torch.int32, device=device)
    return Batch(*map(ints, columns), max(counts), max(contexts), tentative=ints([0] * len(spans)))

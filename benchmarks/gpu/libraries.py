"""The cases of `attention.py` on other libraries, each in the form that suits it best.

Only FlashInfer reads scattered pages, as Baton does. The others are given contiguous keys.
"""

import importlib
import os
from collections.abc import Callable
from functools import partial
from types import ModuleType

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import logsigmoid, scaled_dot_product_attention

from benchmarks.gpu.attention import Call, Latent, Paged, Recurrent, latent_cases, paged_cases, recurrent_cases, timed
from benchmarks.gpu.card import PAGE, Card
from benchmarks.gpu.jobs import Measurements, Settings, UnavailableError

FLASHINFER_WORKSPACE = 256 << 20


def _library(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UnavailableError(str(error)) from None


def _contiguous(card: Card, case: Paged) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, as [sequences, tokens, heads, features]."""
    config = card.sizes.dense
    keys, values = card.random(2, case.sequences, case.context, config.kv_heads, config.head_size)
    return card.random(case.sequences, case.queries, config.heads, config.head_size), keys, values


def _absorbed(card: Card, case: Latent, attend: Callable[[Tensor, Tensor], Tensor]) -> Call:
    """Adds the two products that Baton's time includes. `attend` takes and gives [tokens, heads, features]."""
    tokens = case.sequences * case.queries
    queries, rotated = card.random(case.heads, tokens, case.size), card.random(tokens, case.heads, case.rotary)
    into, out_of = card.random(case.heads, case.size, case.rank) / 16, card.random(case.heads, case.rank, case.size)
    return lambda: attend((queries @ into).transpose(0, 1), rotated).transpose(0, 1) @ out_of


def _torch_paged(backend: SDPBackend, card: Card, case: Paged) -> Call:
    if backend == SDPBackend.CUDNN_ATTENTION and card.device.type != "cuda":
        raise UnavailableError("cuDNN needs a GPU")
    tensors = [each.transpose(1, 2) for each in _contiguous(card, case)]

    def attend() -> Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(*tensors, is_causal=case.queries > 1, enable_gqa=True)

    return attend


def _torch_latent(card: Card, case: Latent) -> Call:
    rows = card.random(case.sequences, case.context, case.rank + case.rotary)
    latents = rows[..., : case.rank]

    def streams(queries: Tensor, rotated: Tensor) -> Tensor:
        scores = torch.cat([queries, rotated], 2) @ rows.mT
        return scores.mul_(case.scale).softmax(2) @ latents

    if case.queries == 1:
        return _absorbed(card, case, streams)
    widen = card.random(case.rank, case.heads * 2 * case.size) / 16
    queries = card.random(1, case.heads, case.queries, case.size + case.rotary)

    def prompt() -> Tensor:
        """Forms every head's keys and values, which takes less arithmetic than the absorbed form."""
        keys, values = (latents @ widen).view(1, case.context, case.heads, -1).transpose(1, 2).chunk(2, 3)
        keys = torch.cat([keys, rows[:, None, :, case.rank :].expand(-1, case.heads, -1, -1)], 3)
        return scaled_dot_product_attention(queries, keys, values, is_causal=True)

    return prompt


def of_torch(settings: Settings) -> Measurements:
    card = Card(settings)
    yield from timed(card, latent_cases(card), _torch_latent, "torch")
    for name, backend in ("flash", SDPBackend.FLASH_ATTENTION), ("cuDNN", SDPBackend.CUDNN_ATTENTION):
        yield from timed(card, paged_cases(card), partial(_torch_paged, backend), f"torch's {name} attention")


def _flash_attention(module: str, card: Card, case: Paged) -> Call:
    library = _library(module)
    attend = library.flash_attn_func if case.queries > 1 else library.flash_attn_with_kvcache
    return partial(attend, *_contiguous(card, case), causal=True)


def of_flash_attention(settings: Settings) -> Measurements:
    card = Card(settings)
    for generation, module in (2, "flash_attn"), (3, "flash_attn_interface"):
        yield from timed(card, paged_cases(card), partial(_flash_attention, module), f"FlashAttention {generation}")


def _fla(card: Card, case: Recurrent) -> Call:
    """Mamba 2 is its simple gated linear attention, which wants a query and a key for each head."""
    shape, heads, rows = case.shape, case.groups * case.shape.heads, (case.sequences, case.tokens)
    form = "chunk" if case.tokens > 1 else "fused_recurrent"
    queries, keys = card.random(2, *rows, case.groups if shape.delta_rule else heads, shape.key_size)
    state = card.random(case.sequences, heads, shape.key_size, shape.value_size).float()
    given = {"g": logsigmoid(card.random(*rows, heads).float()), "initial_state": state, "output_final_state": True}
    if shape.delta_rule:
        given |= {"beta": card.random(*rows, heads).sigmoid(), "use_qk_l2norm_in_kernel": True}
    kind = "gated_delta_rule" if shape.delta_rule else "simple_gla"
    recur = getattr(_library(f"fla.ops.{kind}"), f"{form}_{kind}")
    return partial(recur, queries, keys, card.random(*rows, heads, shape.value_size), **given)


def of_fla(settings: Settings) -> Measurements:
    card = Card(settings)
    yield from timed(card, recurrent_cases(card), _fla, "flash-linear-attention")


def _flashinfer_tables(card: Card, case: Paged | Latent) -> tuple[Tensor, Tensor, Tensor]:
    """Where each sequence's queries and pages start, and the pages."""
    each, pages = torch.arange(case.sequences + 1, dtype=torch.int32, device=card.device), case.context // PAGE
    return each * case.queries, each * pages, torch.randperm(case.sequences * pages).to(each)


def _workspace(card: Card) -> Tensor:
    return torch.zeros(FLASHINFER_WORKSPACE, dtype=torch.uint8, device=card.device)


def _flashinfer_paged(card: Card, case: Paged) -> Call:
    library, config, dtype = _library("flashinfer"), card.sizes.dense, card.kernels.dtype
    query_starts, page_starts, pages = _flashinfer_tables(card, case)
    last_pages = pages.new_full((case.sequences,), PAGE)
    plan = page_starts, pages, last_pages, config.heads, config.kv_heads, config.head_size, PAGE
    if case.queries > 1:
        wrapper = library.BatchPrefillWithPagedKVCacheWrapper(_workspace(card), "NHD")
        wrapper.plan(query_starts, *plan, causal=True, q_data_type=dtype, kv_data_type=dtype)
    else:
        wrapper = library.BatchDecodeWithPagedKVCacheWrapper(_workspace(card), "NHD", use_tensor_cores=True)
        wrapper.plan(*plan, q_data_type=dtype, kv_data_type=dtype)
    queries = card.random(case.sequences * case.queries, config.heads, config.head_size)
    return partial(wrapper.run, queries, card.random(len(pages), 2, PAGE, config.kv_heads, config.head_size))


def _flashinfer_latent(card: Card, case: Latent) -> Call:
    wrapper, dtype = _library("flashinfer.mla").BatchMLAPagedAttentionWrapper(_workspace(card)), card.kernels.dtype
    query_starts, page_starts, pages = _flashinfer_tables(card, case)
    tables = query_starts, page_starts, pages, pages.new_full((case.sequences,), case.context)
    wrapper.plan(*tables, case.heads, case.rank, case.rotary, PAGE, case.queries > 1, case.scale, dtype, dtype)
    rows = card.random(len(pages), PAGE, case.rank), card.random(len(pages), PAGE, case.rotary)
    return _absorbed(card, case, lambda queries, rotated: wrapper.run(queries.contiguous(), rotated, *rows))


def of_flashinfer(settings: Settings) -> Measurements:
    os.environ["FLASHINFER_NO_DOWNLOAD"] = "1"
    card = Card(settings)
    yield from timed(card, paged_cases(card), _flashinfer_paged, "FlashInfer")
    yield from timed(card, latent_cases(card), _flashinfer_latent, "FlashInfer")

"""The bytes that one shard needs, term by term, from the config alone."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property

from baton.common.batching.shapes import Shape, step_shapes
from baton.common.grammar.tiers import pool_bytes
from baton.common.messages import Range, Role
from baton.common.models.blocks import longest
from baton.common.models.config import ModelConfig
from baton.common.models.dtypes import DTYPE_BYTES
from baton.common.models.format import Format
from baton.common.models.layer import AttentionHeads, RowReaders
from baton.common.models.shard import ModelShard, draft_shard, kv_states, model_shard, vocabulary_shares
from baton.common.options import ResolvedOptions
from baton.common.plan.flow import all_windows_bytes, sending_bytes, staging_bytes
from baton.common.plan.packing import packed_dtype
from baton.common.plan.pages import ShardPages, part_of_transfers
from baton.common.plan.resolve import shard_count
from baton.common.retention import Paging
from baton.common.speculation.lookup import WINDOW
from baton.kernels.cuda.scratch import (
    attention_scratch_bytes,
    indexer_scratch_bytes,
    latent_scratch_bytes,
    most_places,
    span_scratch_bytes,
)

MIB = 1 << 20

CPU_PROCESS = 384 * MIB  # Python, torch, Ray's worker and the scheduler's records
CUDA_CONTEXT = 640 * MIB  # with the libraries' workspaces
NCCL_BUFFERS = 512 * MIB
GRAPH_LAYER = MIB // 4  # what the driver keeps for one layer's launches in one graph
GRAPH_EXPERTS = MIB // 8  # and for the launches that experts add to a layer
GRAPH_STREAM = 64 * MIB  # the capturing stream's cuBLAS workspace, and the rounding of the graphs' allocations
KERNEL_SLICE = 1 << 21  # elements of a weight, or of attention scores, that a kernel set widens at a time
SCORE_SLICE = 16 * MIB  # of float32 prompt logits
SAMPLER_SLICE = 64 * MIB
DRAFT_ROWS = 128  # beyond this many rows, a step is bound by arithmetic and drafts gain little
TOKEN_ID = 4  # in a prompt, or in a lookup's text
ANSWER_TOKEN = 48  # a Python integer in a list
BLOCK_ID = 48  # likewise, in a step's message; or the places of a block and its key in a scheduler's lists
WAITING_PROMPTS = 16 * MIB  # a router's backlog, with the keys that were looked up


def shard_of(config: ModelConfig, options: ResolvedOptions, role: Role, layers: Range, rank: int) -> ModelShard:
    whole_experts = options.enable_expert_parallel
    shard = model_shard(config, layers, options.context_length, options.tp(role), rank, whole_experts=whole_experts)
    return shard if role == "decode" else replace(shard, lent_head=None)  # prefill's drafter makes no guesses


def score_rows(vocab_size: int) -> int:
    """The prompt tokens whose logits exist at one time."""
    return max(SCORE_SLICE // (4 * vocab_size), 1)


def table_rows(options: ResolvedOptions) -> int:
    """The block tables that a shard keeps. Warm-up runs a prompt beside a full batch."""
    return options.max_running_requests + 1


def sampled_rows(options: ResolvedOptions) -> int:
    """The most rows of logits in a decode step. Drafts use those that requests leave, of which a few are kept."""
    running = options.max_running_requests
    return max(running, min(running * (1 + options.draft_tokens), DRAFT_ROWS))


def graph_shapes(options: ResolvedOptions, role: Role) -> Sequence[Shape]:
    sampled = sampled_rows(options) if role == "decode" else 0
    return step_shapes(requests=options.max_running_requests, sampled=sampled, chunk=options.chunked_prefill_size)


@dataclass(frozen=True)
class Costs:
    """The worst step holds a whole chunk at the end of the longest context and, on decode, every sampled row.

    The shard that holds a drafter adds that model's terms to its own.
    """

    config: ModelConfig
    options: ResolvedOptions
    role: Role
    layers: Range
    rank: int
    paging: Paging
    pages: ShardPages
    is_draft: bool = False

    @property
    def experts(self) -> Range:
        return self._shard.experts

    def weights(self) -> int:
        return self._weight_bytes + self._of_draft(Costs.weights)

    def activations(self) -> int:
        block_tables = 4 * table_rows(self.options) * self._table_entries(self._context)
        # The model's activations are still held while its drafter runs, on one more row for each request.
        of_draft = self._of_draft(lambda draft: draft._activations(self._rows + self._sampled))
        return self._activations(self._rows) + of_draft + block_tables

    def _table_entries(self, tokens: int) -> int:
        return self.paging.row_pages * self.paging.blocks_for(tokens) + self.paging.snapshot_pages

    def _activations(self, rows: int) -> int:
        # A drafter's taps exist as they came in, as they are taken, joined, and gathered for it.
        copies = 4 * self.config.activation_width(self.layers[1]) * self._activation if self.config.taps else 0
        if self._deterministic and self._tp > 1:  # the slices that a rank receives, and a padded copy of its own
            copies += 2 * self.config.hidden_size * self._activation
        if self._triton:
            copies += self._triton_row_bytes
        return rows * (self._row_bytes + copies)

    def attention(self, pool_tokens: int) -> int:
        return max(self._attention(pool_tokens), self._of_draft(lambda draft: draft.attention(pool_tokens)))

    def _attention(self, pool_tokens: int) -> int:
        """No request is longer than the pool, which may be far shorter than the model's context."""
        context = min(self._context, pool_tokens)
        needs = [self._attention_scratch(heads, context) for heads in self._attention_heads]
        needs += [self._row_scratch(readers, context) for readers in self._row_readers]
        return max(needs, default=0)

    def _row_scratch(self, readers: RowReaders, context: int) -> int:
        """Scores go in slices, so they never grow with the chunk times the context."""
        if self._triton:  # a graph's launches are sized for the longest context
            context = self._context
        rows = min(context, readers.top_k or context)
        if not self._triton:  # the reference's need: those rows gathered and widened, and a slice of scores
            return (8 * readers.width + 48) * rows + 16 * max(KERNEL_SLICE, readers.heads * rows)
        if readers.summed:
            return latent_scratch_bytes(readers.summed, rows)
        return indexer_scratch_bytes(self._rows, rows)

    def _attention_scratch(self, heads: AttentionHeads, context: int) -> int:
        places = most_places(self._rows, table_rows(self.options))
        if self._deterministic:
            return span_scratch_bytes(places, heads.queries, heads.size, context)
        if self._triton:
            return attention_scratch_bytes(places, heads.queries, heads.kv, heads.size)
        # The reference's need, which is the larger on CPU: one context gathered and widened, and a slice of scores.
        return 16 * context * heads.kv * heads.size + 12 * max(KERNEL_SLICE, heads.queries * context)

    def matmul(self) -> int:
        """Room to widen or dequantize weights."""
        if not self._triton:
            return 16 * KERNEL_SLICE
        return max(self._triton_matmul_bytes, self._of_draft(Costs.matmul))

    def logits(self) -> int:
        """Prompt logits go in slices, with their logprobs beside them. A 16-bit result is widened into a copy."""
        if self._shard.head is None:
            return 0
        scored = min(score_rows(self.config.vocab_size), self._chunk)
        gathered = self._gathered_logit_bytes(max(self._sampled, scored))
        if not self._gathers_logits:
            return gathered
        rows = self._sampled + 2 * scored
        if self._sampled and self.options.draft_tokens:  # verification, and then a drafter, copy a row of each request
            rows += self.options.max_running_requests
        logit_bytes = 4 if self._activation == 4 else 4 + self._activation
        return rows * self.config.vocab_size * logit_bytes + gathered

    def _gathered_logit_bytes(self, rows: int) -> int:
        """A rank's own, as computed and as padded. Rank 0 also receives every rank's."""
        if self._tp == 1:
            return 0
        widest = longest(vocabulary_shares(self.config.vocab_size, self._tp))
        copies = 2 + self._tp if self.rank == 0 else 2
        return copies * rows * widest * self._activation

    def sampling(self) -> int:
        if not (self._gathers_logits and self._sampled):
            return 0
        if not self._cuda:
            return SAMPLER_SLICE
        return SAMPLER_SLICE + 4 * 4 * self._sampled * self.config.vocab_size

    def staging(self, pool_tokens: int) -> int:
        """On the device: what waits to leave or to be written, and the chunk that is being copied."""
        copies = 2 if self.config.draft or self.paging.has_points else 1  # parts of several shapes are joined
        largest = max(self._chunk * self.paging.token_bytes, self.paging.largest_point)
        copying = copies * self._part_of(largest) if self.options.moves_kv else 0
        waits_on_host = self._cuda and self.options.kv_transport == "zmq"
        return copying if waits_on_host else copying + self._waiting(pool_tokens)

    def host_staging(self, pool_tokens: int) -> int:
        """What waits in host memory on behalf of a GPU, and so is no part of its share.

        Ranks that share GPUs plan for both places, since a link to another GPU passes through the host.
        """
        return self._waiting(pool_tokens) if self._cuda and self.options.kv_transport != "torch" else 0

    def grammar_workers(self) -> int:
        """The child processes of the shard that samples. Beside a GPU they are in host memory, and not in its share."""
        if self._gathers_logits and self.role == "decode":
            return pool_bytes(self.config.vocab_size)
        return 0

    def requests(self, pool_tokens: int) -> int:
        """Host memory for tokens. Prompts that share nearly all their blocks may each be as long as the pool."""
        length = min(self._context, pool_tokens)
        schedules = self.layers[0] == self.rank == 0
        each = BLOCK_ID * self.paging.pages_for(length)
        if schedules or self.role == "decode":
            each += TOKEN_ID * length
        if self._gathers_logits and self._sampled:  # the repetition penalty's tokens, and a lookup's
            each += TOKEN_ID * (min(length, self.config.vocab_size) + min(length, WINDOW))
        total = self.options.max_running_requests * each
        if schedules:
            total += WAITING_PROMPTS + ANSWER_TOKEN * pool_tokens
        return total

    def runtime(self) -> int:
        """What torch's allocator does not see."""
        windows = all_windows_bytes(self.options)
        if not self._cuda:
            return CPU_PROCESS + windows
        linked = self._tp > 1 or (self.options.kv_transport == "torch" and shard_count(self.options) > 1)
        return CUDA_CONTEXT + (NCCL_BUFFERS if linked else 0) + windows

    def graphs(self) -> int:
        """The graphs share one step's worth of memory, which no other step can use."""
        return self._graph_bytes

    @cached_property
    def _graph_bytes(self) -> int:
        only_stores = self.is_draft and self.role == "prefill"
        if not self._triton or self.options.enforce_eager or only_stores:
            return 0
        shapes = graph_shapes(self.options, self.role)
        rows = max(shapes).rows
        launches = len(shapes) * (len(self._shard.layers) * GRAPH_LAYER + self._shard.mixtures * GRAPH_EXPERTS)
        buffers = rows * sum(map(self.config.activation_width, self.layers)) * self._activation
        step = self._activations(rows) + self.attention(self._context) + self.matmul()
        return GRAPH_STREAM + launches + buffers + step + self._of_draft(Costs.graphs)

    def _waiting(self, pool_tokens: int) -> int:
        options, role = self.options, self.role
        # Where the other role has more ranks than there are KV heads, a head is sent to each rank that repeats it.
        repeats = max(max(options.prefill_tp, options.decode_tp) // max(self._tp, self._fewest_kv_heads), 1)
        chunks = repeats * sending_bytes(self.paging, options, role)
        chunks += staging_bytes(self.paging, options, role, pool_tokens)
        steps = options.pp(role) + 1 if options.pp(role) > 1 else 0
        hidden = steps * self._rows * self.config.activation_width(self.layers[1]) * self._activation
        return hidden + (self._part_of(chunks) if options.moves_kv else 0)

    def _of_draft(self, term: Callable[["Costs"], int]) -> int:
        return term(self._draft) if self._draft else 0

    # The search for the pool's size asks for each term many times, so those that visit every matrix are kept.

    @cached_property
    def _draft(self) -> "Costs | None":
        draft = self.config.draft
        if draft is None or not self._gathers_logits:
            return None
        return replace(self, config=draft, layers=(0, draft.layers), is_draft=True)

    def _part_of(self, nbytes: int) -> int:
        """The most that this shard has of that many bytes of chunks."""
        return math.ceil(nbytes * self._part_of_transfers)

    @cached_property
    def _part_of_transfers(self) -> Fraction:
        return part_of_transfers(self.paging, self.pages)

    @cached_property
    def _shard(self) -> ModelShard:
        if self.is_draft:
            return draft_shard(self.config, self._context, self.role)
        return shard_of(self.config, self.options, self.role, self.layers, self.rank)

    @cached_property
    def _row_bytes(self) -> int:
        return max(layer.row_bytes(self._activation) for layer in self._shard.layers)

    @cached_property
    def _attention_heads(self) -> set[AttentionHeads]:
        return {heads for layer in self._shard.layers for heads in layer.attention_heads}

    @cached_property
    def _row_readers(self) -> set[RowReaders]:
        return {readers for layer in self._shard.layers for readers in layer.row_readers}

    @cached_property
    def _fewest_kv_heads(self) -> int:
        return min((state.heads for state in kv_states(self.config)), default=self.config.heads)

    @cached_property
    def _weight_bytes(self) -> int:
        return self._shard.nbytes(packed_dtype(self.options))

    @cached_property
    def _matrix_kinds(self) -> set[tuple[Format, tuple[int, int]]]:
        heads = {(head.format, head.shape) for head in (self._shard.head, self._shard.lent_head) if head}
        return heads.union(*(layer.matrix_kinds for layer in self._shard.layers))

    @cached_property
    def _triton_matmul_bytes(self) -> int:
        return max(stored.triton_scratch_bytes(*shape, self._activation) for stored, shape in self._matrix_kinds)

    @cached_property
    def _triton_row_bytes(self) -> int:
        """An expert's inner rows are rounded once the gate's inputs are gone, and fit in their place."""
        return max(stored.triton_row_bytes(inputs) for stored, (_, inputs) in self._matrix_kinds)

    @property
    def _cuda(self) -> bool:
        return self.options.device == "cuda"

    @property
    def _triton(self) -> bool:
        return self._cuda and self.options.kernels == "triton"

    @property
    def _deterministic(self) -> bool:
        return self._triton and self.options.enable_deterministic_inference

    @property
    def _activation(self) -> int:
        return DTYPE_BYTES[self.options.dtype] if self._cuda else 4

    @property
    def _tp(self) -> int:
        return 1 if self.is_draft else self.options.tp(self.role)

    @property
    def _gathers_logits(self) -> bool:
        return self.rank == 0 and self.layers[1] == self.config.layers

    @property
    def _context(self) -> int:
        return self.options.context_length

    @property
    def _chunk(self) -> int:
        return self.options.chunked_prefill_size

    @property
    def _sampled(self) -> int:
        return sampled_rows(self.options) if self.role == "decode" else 0

    @property
    def _rows(self) -> int:
        return self._chunk + self._sampled

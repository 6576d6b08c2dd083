"""One shard of the model at work: its weights, its pages, and the forward step over them."""

import ctypes
import gc
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
import xxhash
from torch import Tensor

from baton.common.batching.batch import LogitRows, build_batches, logit_rows
from baton.common.batching.choice import with_choice
from baton.common.batching.graphs import StepGraphs
from baton.common.batching.tables import BlockTables
from baton.common.batching.unread import lagged
from baton.common.batching.upload import take_rows, upload
from baton.common.checkpoints.weights import Weights, torch_dtype
from baton.common.errors import UserError
from baton.common.messages import Copy, Extent, Logprobs, Open, Sampling, Work
from baton.common.models.config import ModelConfig
from baton.common.models.layer import Layer
from baton.common.models.shard import experts_of_a_token
from baton.common.options import ResolvedOptions
from baton.common.plan.costs import graph_shapes, sampled_rows, score_rows, table_rows
from baton.common.plan.limits import launches_ahead
from baton.common.plan.memory import PipelinePlan, ShardPlan, format_bytes
from baton.common.retention import Keeps
from baton.common.speculation.ahead import AheadSpeculator, DeviceSpeculator, Samples
from baton.common.speculation.draft_model import DraftModel
from baton.common.speculation.kinds import drafter_class
from baton.common.speculation.length import Prices
from baton.common.speculation.lookup import Lookup
from baton.common.speculation.speculator import Speculator
from baton.common.speculation.step_time import KNEE_ROWS
from baton.common.stage.draws import NO_DRAWS, Draws, draw, verify_in_turn
from baton.common.stage.feed import Inputs, LeftOff, step_inputs
from baton.common.stage.model import Forward, always
from baton.common.stage.pages import Pages
from baton.common.stage.payloads import Payloads
from baton.common.stage.prompt_logprobs import score_works
from baton.common.stage.sampler import Sampler
from baton.common.stage.taps import TappedProgram
from baton.common.stage.vocabulary import Vocabulary
from baton.common.tiers.store import Rows
from baton.common.transfer.groups import TensorGroup
from baton.common.transfer.routes import Overlap
from baton.kernels.cpu.memory import give_back
from baton.kernels.interface import Batch
from baton.kernels.program import KernelSet, Program


class Runner:
    """Implements `Model`. All ranks of a stage must be given the same works, in the same order."""

    def __init__(
        self,
        config: ModelConfig,
        options: ResolvedOptions,
        plan: PipelinePlan,
        shard: ShardPlan,
        kernels: KernelSet,
        weights: Weights,
        fingerprint: str,
        sampler: Sampler | None,
        group: TensorGroup | None,
        draft_weights: Weights | None = None,
    ) -> None:
        self.kernels_name = kernels.name
        self.device = kernels.device
        self.groups: Collection[int] = [group for group, cells in enumerate(shard.pages.cells) if cells]
        self._config = config
        self._options = options
        self._plan = plan
        self._shard = shard
        self._kernels = kernels
        self._sampler = sampler
        self._group = group = group if group is not None and group.size > 1 else None
        self._reduce = group.sum if group else None
        self._last = shard.layers[1] == config.layers
        self._left_off: LeftOff | None = None
        self._experts_of_a_token = experts_of_a_token(config)
        self._payloads = Payloads(self.device, through_host=options.kv_transport == "zmq")

        self._context = min(options.context_length, plan.tokens)
        self._tables = BlockTables(table_rows(options), self._context, plan.paging, self.device)
        kv_dtype = torch_dtype(options.kv_cache_dtype)
        self.pages = Pages(kernels, plan.paging, shard.pages, plan.pages, kv_dtype, config.heads)
        self.has_pool = True
        self.take_weights(weights, draft_weights, fingerprint)

    @property
    def kernels(self) -> KernelSet:
        return self._kernels

    def take_weights(self, weights: Weights, draft_weights: Weights | None, fingerprint: str) -> None:
        """Builds all that refers to them. On a GPU, `capture_graphs` must follow."""
        config, options = self._config, self._options
        shard, kernels, sampler, group = self._shard, self._kernels, self._sampler, self._group
        self.fingerprint = fingerprint
        self.has_weights = True
        self.weights = weights
        self._vocabulary = Vocabulary(config, weights, kernels, group)
        layers = weights.shard.layers
        program = TappedProgram(self._compile, layers, config.taps) if config.taps else self._compile(layers)
        self._program = with_choice(program, config, shard.layers)

        self.draft_model = self._make_draft_model(draft_weights) if draft_weights else None
        speculates = self.draft_model or (sampler is not None and options.draft_tokens)
        self.speculator = self._make_speculator() if speculates else None

        # Ranks that share a GPU add through host memory, which a graph cannot hold.
        capturable = kernels.name == "triton" and (group is None or group.device == self.device)
        self._graphs = None
        if capturable and not options.enforce_eager:
            self._graphs = self._make_graphs()

    def drop_weights(self) -> None:
        """Until `take_weights`, it can run no tokens."""
        self.has_weights = False
        del self.weights, self._vocabulary, self._program
        self.draft_model = self.speculator = self._graphs = None

    def set_pool(self, *, present: bool) -> None:
        """Its contents are lost. Views of it stay valid, but on a GPU its address changes."""
        if present == self.has_pool:
            return
        self.has_pool, memory = present, self.pages.memory
        if self.device.type == "cuda":
            memory.untyped_storage().resize_(memory.nbytes if present else 0)
        elif not present:
            give_back(memory)
        if present:
            memory.zero_()

    def capture_graphs(self) -> None:
        """All ranks call it together. Graphs hold the addresses of the weights and of the pool."""
        if self.draft_model and self.draft_model.graphs:
            self.draft_model.graphs.capture()
        if self._graphs is not None:
            self._graphs.capture()

    def _compile(self, layers: Sequence[Layer]) -> Program:
        operations = [layer.operations for layer in layers]
        return self._kernels.compile(operations, self.weights.by_name, self.pages.places, self._reduce)

    def _make_draft_model(self, weights: Weights) -> DraftModel:
        assert self._config.draft is not None
        kind = drafter_class(self._config.draft)
        return kind(self._config, weights, self.weights, self._kernels, self.pages.places, self._tables)

    def _make_speculator(self) -> Speculator:
        role = self._plan.role
        prices = Prices(KNEE_ROWS[self.device.type], self._options.pp(role))
        kind = Speculator
        if launches_ahead(self._options, role):
            kind = DeviceSpeculator if self.draft_model else AheadSpeculator
        return kind(self.draft_model or Lookup(), prices, time.perf_counter)

    def _make_graphs(self) -> StepGraphs:
        shapes = graph_shapes(self._options, self._plan.role)
        input_width, output_width = map(self._config.activation_width, self._shard.layers)
        outputs = torch.empty(max(shapes).rows, output_width, dtype=self._kernels.dtype, device=self.device)
        if self._shard.stage == 0:
            inputs = outputs.new_empty(len(outputs), dtype=torch.int64)  # token ids
        else:
            inputs = outputs.new_empty(len(outputs), input_width)
        if self.draft_model and self._plan.role == "decode":  # prefill's ends as soon as it has stored its KV
            self.draft_model.use_graphs(shapes, self._context)
        step = partial(self._run, program=self._program, keep=None)
        return StepGraphs(step, inputs, outputs, self._tables.on_device, shapes, self._context)

    def begin(self, begin: Open, prepared: Callable[[], None]) -> None:
        if self._sampler is not None:
            self._sampler.begin(begin, prepared)
            if self.speculator is not None:
                self.speculator.begin(begin)

    def extend_tables(self, works: Sequence[Work]) -> None:
        self._tables.extend(works)

    def end(self, request: int) -> None:
        self._tables.drop(request)
        if self._sampler is not None:
            self._sampler.end(request)
        if self.speculator is not None:
            self.speculator.end(request)

    def forward(self, works: Sequence[Work], hidden: Tensor | None) -> Forward:
        """Overwrites `hidden`."""
        return self._forward(works, hidden, self._program, self._graphs) if works else Forward()

    def read_kv(self, extents: Sequence[Extent], overlap: Overlap) -> Tensor:
        return self._payloads.hand_over_piece(self.pages.read(extents, overlap))

    def write_kv(self, extents: Sequence[Extent], overlap: Overlap, kv: Tensor) -> None:
        self.pages.write(extents, overlap, kv)

    def read_routed_experts(self, request: int, start: int, end: int) -> bytes:
        slots = self._tables.slots_of(request, start, end)
        names = [each.routed_experts.name if each.routed_experts else None for each in self.weights.shard.layers]
        return self.pages.read_integers(names, slots, self._experts_of_a_token).numpy().tobytes()

    def read_blocks(self, group: int, pages: list[int]) -> Callable[[], Rows]:
        return self._payloads.hand_over_rows(self.pages.read_blocks(group, pages))

    def write_blocks(self, group: int, pages: list[int], rows: Rows) -> None:
        self.pages.write_blocks(group, pages, torch.from_numpy(rows))

    def copy(self, copy: Copy) -> None:
        self.pages.copy(copy)

    def checksum(self, kv: Tensor) -> int:
        digest = xxhash.xxh3_64(repr((kv.dtype, tuple(kv.shape))).encode())
        digest.update(self._payloads.checksum_input(kv))
        return digest.intdigest()

    def is_out_of_memory(self, error: Exception) -> bool:
        if isinstance(error, MemoryError | torch.OutOfMemoryError):
            return True
        return isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)  # it has no type of its own

    def recover(self, error: Exception) -> bool:
        """The last draw stays: the failure may be that of an earlier step, and the next may still feed on it."""
        if self._reduce is not None:
            return False  # the ranks may be out of step, and would then add up parts of different steps
        if self.device.type == "cuda":
            try:
                # A fault inside a kernel spoils the context for good, and then this raises.
                torch.cuda.current_stream(self.device).synchronize()
                torch.cuda.empty_cache()
            except RuntimeError:
                return False
        return True

    def warm_up(self) -> None:
        """Claim the pool, try the plan's worst step, then free the garbage. All ranks call it together."""
        # The system gives a process a page only when it is written, and may kill it then if there is none.
        self.pages.memory.zero_()
        sampled = self._options.max_running_requests if self._plan.role == "decode" else 0
        with gpu_shortage_explained(self._plan):
            self.capture_graphs()
            if self.kernels_name == "triton":
                # Few rows and lone tokens have kernels of their own, and no request should wait for a compiler.
                self._dummy_step(1, 1, min(sampled, 1))
                formats = {matrix.format for matrix in self.weights.shard.matrices()}
                for rows in sorted({2}.union(*(each.triton_row_counts() for each in formats))):
                    self._dummy_step(min(rows, self._context), min(rows, self._context), 0)
                self._compile_head()
            if self.kernels_name != "triton" or self.device.type != "cpu":  # the interpreter would take minutes
                self._dummy_step(min(self._options.chunked_prefill_size, self._context), self._context, sampled)
        release_garbage(self.device)

    def _compile_head(self) -> None:
        """A quantized head meets other counts of rows than the layers do."""
        declared, head = self.weights.shard.head, self.weights.head
        if declared and head:
            for rows in declared.format.triton_row_counts():
                self._kernels.linear(torch.ones(rows, head.inputs, dtype=self._kernels.dtype, device=self.device), head)

    def _dummy_step(self, chunk: int, context: int, sampled: int) -> None:
        blocks = self._dummy_blocks(context)
        targets = (0,) * min(chunk, score_rows(self._config.vocab_size))
        prompt = Work(sampled, context - chunk, [0] * chunk, blocks, targets=targets, top_logprobs=1)
        rows = min(sampled_rows(self._options) // self._options.max_running_requests, context)  # of each stream
        room = 1 if self._options.draft_tokens and rows + 1 < self._context else 0
        own_blocks = self._dummy_blocks(rows + room)
        streams = [
            Work(request, 0, [0] * rows, own_blocks, sample=True, drafted=rows - 1, draft_room=room)
            for request in range(sampled)
        ]
        program, layers = self._program, self.weights.shard.layers
        if self.device.type == "cpu" and len(layers) > 2 and not self._config.taps:
            # A CPU has no kernels to compile, so the largest layer stands for all but the last, which keeps few rows.
            program = self._compile([max(layers, key=lambda layer: layer.row_bytes(4)), layers[-1]])
            program = with_choice(program, self._config, self._shard.layers)

        for work in streams:
            self.begin(Open(work.request, 0, [0], 1, Sampling(1, top_p=0.9, logprobs=1), 0), lambda: None)
        hidden = None
        if self._shard.stage:
            width = self._config.activation_width(self._shard.layers[0])
            hidden = torch.ones(sampled * rows + chunk, width, dtype=self._kernels.dtype)
        works = [*streams, prompt]
        self.extend_tables(works)
        self._forward(works, hidden, program, graphs=None).samples()  # a replay would compile and allocate nothing
        for work in works:
            self.end(work.request)
        piece = self._dummy_blocks(1), Overlap(self._shard.layers, self._shard.queries)
        kv = self.read_kv(*piece)
        self.checksum(kv)
        self.write_kv(*piece, kv)
        self._left_off = None

    def _dummy_blocks(self, tokens: int) -> tuple[Extent, ...]:
        """All of a group's rows lie in one page. A snapshot's do not, or its state would be read as decays."""
        paging, extents = self._plan.paging, []
        for index, group in enumerate(paging.groups):
            pages = [index] * (paging.blocks_for(tokens) * group.pages)
            if group.keeps is Keeps.SNAPSHOT:  # the last group
                pages = list(range(index, index + group.pages))
            extents.append(Extent(index, 0, tokens, pages))
        return tuple(extents)

    @torch.inference_mode()
    def _forward(
        self, works: Sequence[Work], hidden: Tensor | None, program: Program, graphs: StepGraphs | None
    ) -> Forward:
        left_off, self._left_off = self._left_off, None
        began = time.perf_counter()
        batches = build_batches(works, self._tables)
        if hidden is None:
            fed = step_inputs(works, left_off, self.device, self._group, read=self.speculator is not None)
        else:
            fed = Inputs(hidden.to(self.device, non_blocking=True))
        if fed.lags is not None:
            batches = lagged(batches, works, fed.lags, self._tables)
        inputs = fed.rows
        wanted = logit_rows(works) if self._last else None
        keep = None
        if wanted is not None and len(wanted.keep) < len(inputs) and not self._config.taps:
            keep = upload(wanted.keep, self.device)
        if graphs is not None and graphs.fits(batches[0]):
            hidden = graphs.run(inputs, batches, keep)
        else:
            hidden = self._run(inputs, batches, program, keep)
        if wanted is None:
            return Forward(self._payloads.hand_over(hidden))
        return self._finish(works, wanted, hidden, fed, began)

    def _finish(
        self, works: Sequence[Work], wanted: LogitRows, hidden: Tensor, inputs: Inputs, began: float
    ) -> Forward:
        taps = None
        if self._config.taps:  # then the program has kept every row
            width = self._config.hidden_size
            hidden, taps = take_rows(hidden[:, :width], wanted.keep).contiguous(), hidden[:, width:]
        sampled = take_rows(hidden, wanted.sampled)
        if self._shard.rank != 0:
            self._send_logits(take_rows(hidden, wanted.scored), sampled)
            return Forward()
        prompt_logprobs = self._score(works, take_rows(hidden, wanted.scored)) if wanted.scored else ()
        logits = self._vocabulary.logits(sampled) if len(sampled) else None
        # The device has this whole step to work on by now, so the host may wait for the one before.
        real_works = inputs.real_works() if inputs.real_works else None
        works = real_works or works
        draws = NO_DRAWS if logits is None else self._draw(works, logits)
        del logits  # in the plan, a drafter's take their place
        self._left_off = draws.left_off
        samples = self._with_drafts(works, draws, taps, began)
        return Forward(None, prompt_logprobs, samples, draws.is_ready, real_works)

    def _run(self, inputs: Tensor, batches: Sequence[Batch], program: Program, keep: Tensor | None) -> Tensor:
        """Tokens or activations in, activations out. It touches only tensors on the device."""
        hidden = self._vocabulary.embed(inputs) if self._shard.stage == 0 else inputs
        return program.run(hidden, batches, keep)

    def _send_logits(self, scored: Tensor, sampled: Tensor) -> None:
        """In the order in which rank 0 asks for them."""
        for rows in (*torch.split(scored, score_rows(self._config.vocab_size)), sampled):
            if len(rows):
                self._vocabulary.send_logits(rows)

    def _score(self, works: Sequence[Work], hidden: Tensor) -> tuple[Logprobs, ...]:
        return score_works(works, hidden, self._vocabulary.logits, score_rows(self._config.vocab_size))

    def _draw(self, works: Sequence[Work], logits: Tensor) -> Draws:
        assert self._sampler is not None, "only a decode pipeline samples"
        sampling = [work for work in works if work.sample]
        if self.speculator is None or isinstance(self.speculator, AheadSpeculator):
            return draw(self._sampler, sampling, logits)
        return Draws(None, None, verify_in_turn(self._sampler, sampling, logits).copy, always)

    def _with_drafts(self, works: Sequence[Work], draws: Draws, taps: Tensor | None, began: float) -> Samples:
        speculator = self.speculator
        if speculator is None:
            return draws.samples
        if not isinstance(speculator, AheadSpeculator):
            return speculator.after_step(works, draws.samples(), taps, began).copy
        if not isinstance(speculator, DeviceSpeculator):
            return speculator.launch(works, draws.samples, began)
        guesses, samples = speculator.launch_guesses(works, draws.samples, began, draws.unread, taps)
        if draws.left_off:
            self._left_off = draws.left_off._replace(guesses=guesses)
        return samples


@contextmanager
def gpu_shortage_explained(plan: PipelinePlan) -> Iterator[None]:
    """The plan never looks at free memory, so this is where a GPU that is not empty shows."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise UserError(
            f"A {plan.role} stage ran out of GPU memory within its share of {format_bytes(plan.share_bytes)}; "
            "stop other programs on that GPU, or lower --mem-fraction-static."
        ) from None


def release_garbage(device: torch.device) -> None:
    """Free cyclic garbage, and hand freed pages back, which the allocators would otherwise keep."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc only
        trim(0)

"""Drafts with a smaller model of the same vocabulary, which rank 0 of each pipeline's last stage holds whole.

It runs over every settled token, on prefill too, so a block that reaches the cache holds all of its KV. What it writes
for its guesses lies beyond those tokens, and is written again once they are settled.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from baton.common.batching.batch import build_batches
from baton.common.batching.choice import with_choice
from baton.common.batching.graphs import DecodeGraphs
from baton.common.batching.tables import BlockTables
from baton.common.batching.upload import upload
from baton.common.checkpoints.weights import Weights
from baton.common.messages import Open, Work
from baton.common.models.config import ModelConfig
from baton.common.models.logits import adjust_logits
from baton.common.models.shard import OF_DRAFT
from baton.common.speculation.drafter import Guess, Progress
from baton.kernels.interface import Linear, Place
from baton.kernels.program import KernelSet, Program


class DraftModel:
    def __init__(
        self,
        model: ModelConfig,
        weights: Weights,
        embedding: Linear,
        kernels: KernelSet,
        places: Mapping[str, Place],
        tables: BlockTables,
    ) -> None:
        """`model` is the one that it drafts for, and `places` and `tables` are that model's."""
        assert model.draft is not None
        self._places = {
            name.removeprefix(OF_DRAFT): place for name, place in places.items() if name.startswith(OF_DRAFT)
        }
        self.graphs: DecodeGraphs | None = None
        self._config = model.draft
        self._vocab_size = model.vocab_size
        self.weights = weights
        self._embedding = embedding
        self._kernels = kernels
        self._tables = tables
        self._program = self._compile()
        # What the latest pass left, for the requests that may be asked for a guess.
        self._rows: dict[int, int] = {}
        self._results = torch.empty(0)
        self._next_positions: dict[int, int] = {}
        self._last_guesses: dict[int, int] = {}

    # What an EAGLE-3 head does differently

    def _compile(self) -> Program:
        operations = [layer.operations for layer in self.weights.shard.layers]
        program = self._kernels.compile(operations, self.weights.by_name, self._places)
        return with_choice(program, self._config, (0, len(operations)))

    def _settled_tokens(self, progress: Progress) -> list[int]:
        """The token that each row reads, from position `start` on. The last row's result gives the first guess."""
        return [*progress.tokens, progress.following] if progress.room else progress.tokens

    def _settled_states(self, progress: Sequence[Progress], taps: Tensor | None) -> Tensor | None:
        return None

    def _guessed_states(self, results: Tensor) -> Tensor:
        """For the rows of guesses, from the results that gave them."""
        return results

    def _inputs(self, embedded: Tensor, states: Tensor | None) -> Tensor:
        """`states` are from `_settled_states` or `_guessed_states`."""
        return embedded

    def _model_tokens(self, choices: Tensor) -> Tensor:
        return choices

    # `Drafter`

    def begin(self, opened: Open) -> None:
        """All that it keeps of a request is in that request's blocks."""

    def end(self, request: int) -> None:
        pass

    def follow(self, progress: Sequence[Progress], taps: Tensor | None) -> None:
        self._rows, self._last_guesses = {}, {}
        if not progress:
            return
        works = [Work(each.request, each.start, self._settled_tokens(each)) for each in progress]
        ends = accumulate(len(work.tokens) for work in works)
        last_rows = {each.request: end - 1 for each, end in zip(progress, ends, strict=True) if each.room}
        self._run(works, self._settled_states(progress, taps), last_rows)

    def guess(self, requests: Sequence[int]) -> list[Guess]:
        best, choices = self.logits(requests).softmax(dim=1).max(dim=1)
        tokens = self._model_tokens(choices).tolist()
        self._last_guesses = dict(zip(requests, tokens, strict=True))
        return list(map(Guess, tokens, best.tolist()))

    def logits(self, requests: Sequence[int]) -> Tensor:
        """Of each request's next guess."""
        results = self._results[upload([self._rows[request] for request in requests], self._kernels.device)]
        if self._last_guesses:
            works = [Work(each, self._next_positions[each], [self._last_guesses[each]]) for each in requests]
            self._run(works, self._guessed_states(results), {request: row for row, request in enumerate(requests)})
            results = self._results
        assert self.weights.norm is not None and self.weights.head is not None
        normalised = self._kernels.rms_norm(results, self.weights.norm, self._config.eps)
        logits = self._kernels.linear(normalised, self.weights.head)[:, : self._vocab_size].float()
        return adjust_logits(logits, self._config.family)

    # Its passes

    def use_graphs(self, buckets: Sequence[int], max_context: int) -> None:
        outputs = torch.zeros(
            buckets[-1], self._config.hidden_size, dtype=self._kernels.dtype, device=self._kernels.device
        )
        inputs = self._inputs(outputs, outputs).clone()
        self.graphs = DecodeGraphs(self._program.run, inputs, outputs, self._tables.on_device, buckets, max_context)

    def _run(self, works: Sequence[Work], states: Tensor | None, kept_rows: dict[int, int]) -> None:
        device = self._kernels.device
        # Its vocabulary may be padded less than the model's.
        tokens = [min(token, self._config.vocab_size - 1) for work in works for token in work.tokens]
        embedded = self._kernels.embed(self._embedding, upload(tokens, device))
        inputs = self._inputs(embedded.mul_(self._config.embedding_scale), states)
        keep = upload(list(kept_rows.values()), device)
        if self.graphs is not None and len(tokens) <= self.graphs.most_rows:
            self._results = self.graphs.run(inputs, build_batches(works, self._tables, row_by_row=True))[keep]
        else:
            batches = build_batches(works, self._tables)
            self._results = self._program.run(inputs, batches, keep if len(keep) < len(tokens) else None)
        self._rows = {request: row for row, request in enumerate(kept_rows)}
        self._next_positions = {work.request: work.known_end for work in works}

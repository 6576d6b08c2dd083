"""Drafts with a smaller model of the same vocabulary, which rank 0 of each pipeline's last stage holds whole.

It runs over every settled token, on prefill too, so a block that reaches the cache holds all of its KV. What it writes
for its guesses lies beyond those tokens, and is written again once they are settled.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from baton.common.batching.batch import build_batches
from baton.common.batching.choice import with_choice
from baton.common.batching.graphs import StepGraphs
from baton.common.batching.shapes import Shape
from baton.common.batching.tables import BlockTables
from baton.common.batching.unread import filled, lagged, read_later
from baton.common.batching.upload import upload
from baton.common.checkpoints.weights import Weights
from baton.common.messages import Open, Work
from baton.common.models.config import ModelConfig
from baton.common.models.logits import adjust_logits
from baton.common.models.shard import OF_DRAFT
from baton.common.speculation.drafter import Guess, Guesses, Progress, Unread
from baton.common.tokens import stand_in
from baton.kernels.interface import Batch, Place
from baton.kernels.program import KernelSet, Program


class DraftModel:
    def __init__(
        self,
        model: ModelConfig,
        weights: Weights,
        of_model: Weights,
        kernels: KernelSet,
        places: Mapping[str, Place],
        tables: BlockTables,
    ) -> None:
        """`model` is the one that it drafts for, and `of_model`, `places` and `tables` are that model's."""
        assert model.draft is not None
        self._places = {
            name.removeprefix(OF_DRAFT): place for name, place in places.items() if name.startswith(OF_DRAFT)
        }
        self.graphs: StepGraphs | None = None
        self._config = model.draft
        self._model = model
        self.weights = weights
        self._of_model = of_model
        self._embedding = of_model.lent_embedding if model.draft.borrows_embedding else weights.embedding
        self._head = of_model.lent_head if model.draft.borrows_head else weights.head
        self._kernels = kernels
        self._tables = tables
        self._program = self._compile()
        # What the latest pass left, for the requests that may be asked for a guess.
        self._rows: dict[int, int] = {}
        self._results = torch.empty(0)
        self._settled_ends: dict[int, int] = {}
        self._next_positions: dict[int, int] = {}
        self._last_guesses: dict[int, int] = {}
        self._unread: Unread | None = None  # whose tokens the stand-ins name, and whose lags the positions lack

    # What a head does differently

    def _compile(self) -> Program:
        return with_choice(self._compile_layers(), self._config, (0, self._config.layers))

    def _result_width(self) -> int:
        return self._config.hidden_size

    def _final_norm(self, results: Tensor) -> Tensor:
        assert self.weights.norm is not None
        return self._normalised(results, self.weights.norm)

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

    def _run_guesses(self, requests: Sequence[int], results: Tensor) -> None:
        """A pass over each request's last guess. `results` gave those guesses."""
        works = [Work(each, self._next_positions[each], [self._last_guesses[each]]) for each in requests]
        rows = {request: row for row, request in enumerate(requests)}
        self._run(works, self._guess_batches(works), self._guessed_states(results), rows)

    # `Drafter`

    def begin(self, opened: Open) -> None:
        """All that it keeps of a request is in that request's blocks."""

    def end(self, request: int) -> None:
        pass

    def follow(self, progress: Sequence[Progress], taps: Tensor | None, unread: Unread | None = None) -> None:
        self._rows, self._last_guesses, self._unread = {}, {}, unread
        if not progress:
            return
        works = [Work(each.request, each.start, self._settled_tokens(each)) for each in progress]
        ends = accumulate(len(work.tokens) for work in works)
        last_rows = {each.request: end - 1 for each, end in zip(progress, ends, strict=True) if each.room}
        states = self._settled_states(progress, taps)
        self._run(works, build_batches(works, self._tables), states, last_rows, self._lags(list(last_rows)))
        self._settled_ends = {work.request: work.known_end for work in works}

    def guess(self, requests: Sequence[int]) -> list[Guess]:
        best, choices = self.logits(requests).softmax(dim=1).max(dim=1)
        tokens = self._model_tokens(choices).tolist()
        self._last_guesses = dict(zip(requests, tokens, strict=True))
        return list(map(Guess, tokens, best.tolist()))

    def guess_unread(self, progress: Sequence[Progress], taps: Tensor | None, unread: Unread | None) -> Guesses | None:
        """The rows of rejected tokens run too. Each request's guesses then start at its last accepted row."""
        self.follow(progress, taps, unread)
        places: dict[int, list[int]] = {each.request: [] for each in progress if each.room}
        if unread is None or not places:
            return None
        rounds, made = [], 0
        for depth in range(max(each.room for each in progress)):
            requests = [each.request for each in progress if each.room > depth]
            choices = self.logits(requests).argmax(dim=1)
            rounds.append(self._model_tokens(choices).clamp(0, self._model.vocab_size - 1))
            self._unread = unread._replace(tokens=rounds[-1])
            self._last_guesses = {request: stand_in(row) for row, request in enumerate(requests)}
            for place, request in enumerate(requests, made):
                places[request].append(place)
            made += len(requests)
        tokens = torch.cat(rounds)
        return Guesses(tokens, places, read_later(tokens))

    def logits(self, requests: Sequence[int]) -> Tensor:
        """Of each request's next guess."""
        results = self._results[upload([self._rows[request] for request in requests], self._kernels.device)]
        if self._last_guesses:
            self._run_guesses(requests, results)
            results = self._results
        assert self._head is not None
        logits = self._kernels.linear(self._final_norm(results), self._head)[:, : self._model.vocab_size].float()
        return adjust_logits(logits, self._config.family)

    # Its passes

    def use_graphs(self, shapes: Sequence[Shape], max_context: int) -> None:
        zeros = partial(torch.zeros, max(shapes).rows, dtype=self._kernels.dtype, device=self._kernels.device)
        stream, outputs = zeros(self._config.hidden_size), zeros(self._result_width())
        inputs = self._inputs(stream, stream).clone()
        self.graphs = StepGraphs(self._program.run, inputs, outputs, self._tables.on_device, shapes, max_context)

    def _compile_layers(self) -> Program:
        operations = [layer.operations for layer in self.weights.shard.layers]
        return self._kernels.compile(operations, self.weights.by_name, self._places)

    def _normalised(self, rows: Tensor, weight: Tensor) -> Tensor:
        return self._kernels.rms_norm(rows, weight, self._config.eps)

    def _embedded(self, works: Sequence[Work]) -> Tensor:
        assert self._embedding is not None
        ids = [token for work in works for token in work.tokens]
        tokens = filled(ids, self._unread.tokens) if self._unread else upload(ids, self._kernels.device)
        # Its vocabulary may be padded less than the model's.
        embedded = self._kernels.embed(self._embedding, tokens.clamp(max=self._config.vocab_size - 1))
        return embedded.mul_(self._config.embedding_scale)

    def _lags(self, requests: Sequence[int]) -> Tensor | None:
        unread = self._unread
        if not requests or unread is None or unread.lags is None:
            return None
        places = {request: place for place, request in enumerate(unread.requests)}
        lags: Tensor = unread.lags
        return lags[upload([places[request] for request in requests], self._kernels.device)]

    def _guess_batches(self, works: Sequence[Work]) -> list[Batch]:
        batches = build_batches(works, self._tables)
        lags = self._lags([work.request for work in works])
        return batches if lags is None else lagged(batches, works, lags, self._tables)

    def _run(
        self,
        works: Sequence[Work],
        batches: Sequence[Batch],
        states: Tensor | None,
        kept_rows: dict[int, int],
        lags: Tensor | None = None,
    ) -> None:
        """Each of the `lags` moves one of the kept rows back."""
        inputs = self._inputs(self._embedded(works), states)
        keep = upload(list(kept_rows.values()), self._kernels.device)
        if lags is not None:
            keep = keep - lags
        if self.graphs is not None and self.graphs.fits(batches[0]):
            self._results = self.graphs.run(inputs, batches, keep)
        else:
            self._results = self._program.run(inputs, batches, keep if len(keep) < len(inputs) else None)
        self._rows = {request: row for row, request in enumerate(kept_rows)}
        self._next_positions = {work.request: work.known_end for work in works}

"""The sampler of a decode pipeline's last stage.

    raw logits -> penalties and bias -> masks of grammar and thinking budget -> argmax, or a draw
        `-> logprobs                                      `-> temperature -> processed logprobs

`draw` only queues work on the device. Whatever can fail for one row travels as data, so the others go on.
It waits for no logits, but a request that reads its history needs the token of its last draw on the host. Under
lookahead that is the step before, and the device has this step's layers to work on meanwhile.
A row whose grammar mask is not ready comes back as late, and nothing about its sequence changes.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from baton.common.grammar.pool import GrammarPool
from baton.common.messages import NOT_FINITE, Error, Logprob, Open, Sample
from baton.common.stage.softmax import log_softmax
from baton.decode.sampling.arrays import DeviceArrays, HostArrays, PackedBits
from baton.decode.sampling.distribution import draw_tokens, is_greedy, uniform, with_temperature
from baton.decode.sampling.grammar import Grammar, prepare_vocabulary, wait_for_masks
from baton.decode.sampling.penalties import Penalties, apply_penalties, has_penalties
from baton.decode.sampling.thinking import BoundedThinking

NOTHING_LEFT = Error("constraint", "The grammar, stop tokens and min_tokens leave no token to choose.")


class _Sequence:
    """What the sampler keeps for one request between steps."""

    __slots__ = (
        "argmax_only",
        "choice",
        "grammar",
        "greedy",
        "penalties",
        "reads_history",
        "sampling",
        "thinking",
        "unread",
    )

    def __init__(self, opened: Open, grammar: Grammar | None) -> None:
        self.sampling = opened.sampling
        self.choice = opened.choice
        self.grammar = grammar
        self.penalties = Penalties(opened) if has_penalties(opened.sampling) else None
        self.greedy = is_greedy(opened.sampling)
        budget = opened.sampling.thinking_budget
        self.thinking = BoundedThinking(opened, budget) if budget else None
        changes_logits = self.grammar or self.penalties or self.thinking
        self.argmax_only = self.greedy and not changes_logits and opened.sampling.logprobs is None
        self.reads_history = opened.sampling.reads_history
        self.unread: TokenDraw | None = None  # if it does, the draw whose token that still lacks

    def assuming(self, tokens: list[int]) -> "_Sequence":
        """For one draw, as it would be after those tokens. It has no grammar and no thinking budget."""
        if not (tokens and self.penalties and self.reads_history):
            return self
        later = copy(self)
        later.penalties = self.penalties.after(tokens)
        return later

    def append(self, token: int) -> None:
        if self.penalties:
            self.penalties.add(token)
        if self.grammar:
            self.grammar.add(token)
        if self.thinking:
            self.thinking.add(token)


@dataclass(slots=True)
class _Logprobs:
    """Of some rows. Column 0 of `values` is the drawn token's, and the rest are those of `top_tokens`."""

    rows: list[int]
    values: Tensor
    top_tokens: Tensor

    def by_row(self) -> Iterator[tuple[int, Logprob]]:
        for row, values, top_tokens in zip(self.rows, self.values.tolist(), self.top_tokens.tolist(), strict=True):
            top = tuple(zip(top_tokens, values[1:], strict=True))
            yield row, Logprob(values[0], top)


@dataclass(slots=True)
class _Slice:
    """Some rows of a draw. The tensors are on their way to the host."""

    rows: int
    finite: Tensor
    all_masked: Tensor | None = None
    errors: dict[int, Error] = field(default_factory=dict)
    late: dict[int, Grammar] = field(default_factory=dict)
    logprobs: list[_Logprobs] = field(default_factory=list)

    def samples(self, tokens: list[int]) -> list[Sample]:
        errors = self._all_errors()
        logprobs: dict[int, Logprob] = {}
        for group in self.logprobs:
            logprobs.update(group.by_row())
        samples = []
        for row, token in enumerate(tokens):
            if row in self.late:
                self.late[row].report_when_ready()
                samples.append(Sample(token=0, late=True))
            elif row in errors:
                samples.append(Sample(token, error=errors[row]))
            else:
                samples.append(Sample(token, logprobs.get(row)))
        return samples

    def _all_errors(self) -> dict[int, Error]:
        errors = dict(self.errors)
        if self.all_masked is not None:
            for row, all_masked in enumerate(self.all_masked.tolist()):
                if all_masked:
                    errors[row] = NOTHING_LEFT
        for row, finite in enumerate(self.finite.tolist()):
            if not finite:
                errors[row] = NOT_FINITE
        return errors


class TokenDraw:
    """The `Draw` of one step."""

    def __init__(
        self,
        arrays: DeviceArrays,
        tokens: Tensor,
        slices: list[_Slice],
        late: Collection[int] = (),
        readers: Mapping[int, _Sequence] | None = None,
        assumed: Sequence[list[int]] = (),
    ) -> None:
        """`readers` are the sequences that read their histories, by row."""
        self.tokens = tokens
        self.late = late
        self._slices, self._readers, self._assumed = slices, readers or {}, assumed
        for sequence in self._readers.values():
            sequence.unread = self
        self._host_tokens = arrays.download(tokens)
        self._wait, self.is_ready = arrays.fence()
        self._samples: list[Sample] | None = None

    def result(self) -> list[Sample]:
        if self._samples is None:
            self._wait()
            tokens = self._host_tokens.tolist()
            samples: list[Sample] = []
            for part in self._slices:
                start = len(samples)
                samples += part.samples(tokens[start : start + part.rows])
            self._samples = samples
            if self._readers:
                self._add_to_histories(samples)
        return self._samples

    def _add_to_histories(self, samples: list[Sample]) -> None:
        drawn: dict[_Sequence, list[int]] = {}
        for row, sequence in self._readers.items():
            sequence.unread = None
            sample, before = samples[row], drawn.setdefault(sequence, [])
            follows = not self._assumed or self._assumed[row] == before
            if follows and not (sample.late or sample.error):
                sequence.append(sample.token)
                before.append(sample.token)


class TokenSampler:
    """The `Sampler` for a model whose logits have `vocab_size` columns."""

    def __init__(
        self, tokenizer_files: Mapping[str, bytes], vocab_size: int, device: torch.device, *, planned_rows: int = 0
    ) -> None:
        """The memory plan has room to draw for `planned_rows`, so a smaller step may take fewer slices."""
        self._planned_rows = planned_rows
        self.arrays = HostArrays(device) if device.type == "cpu" else DeviceArrays(device)
        self._vocab_size = vocab_size
        self.grammars = GrammarPool(prepare_vocabulary(tokenizer_files, vocab_size))
        self._sequences: dict[int, _Sequence] = {}

    def begin(self, opened: Open, prepared: Callable[[], None]) -> None:
        self.end(opened.request)
        grammar = None
        if opened.sampling.grammar is not None:
            grammar = Grammar(self.grammars, opened, self._vocab_size, prepared)
            grammar.report_when_ready()
        self._sequences[opened.request] = _Sequence(opened, grammar)

    def end(self, request: int) -> None:
        sequence = self._sequences.pop(request, None)
        if sequence and sequence.grammar:
            sequence.grammar.close()

    def can_assume(self, request: int) -> bool:
        sequence = self._sequences[request]
        return not (sequence.grammar or sequence.thinking)

    def draw(
        self, logits: Tensor, requests: Sequence[int], positions: Sequence[int], assumed: Sequence[list[int]] = ()
    ) -> TokenDraw:
        assert logits.shape == (len(requests), self._vocab_size), "one row of logits for each request"
        sequences = [self._sequences[request] for request in requests]
        if all(sequence.argmax_only for sequence in sequences):
            tokens, finite = self.arrays.argmax_and_finite(logits)
            return TokenDraw(self.arrays, tokens, [_Slice(len(sequences), self.arrays.download(finite))])
        readers = {row: sequence for row, sequence in enumerate(sequences) if sequence.reads_history}
        for sequence in readers.values():
            if sequence.unread:
                sequence.unread.result()
        if readers:
            wait_for_masks([each.grammar for each in readers.values() if each.grammar], self.arrays)
        if assumed:
            sequences = [sequence.assuming(tokens) for sequence, tokens in zip(sequences, assumed, strict=True)]

        slice_rows = self.arrays.slice_rows(max(len(sequences), self._planned_rows), self._vocab_size)
        drawn, parts, late = [], [], []
        for start in range(0, len(sequences), slice_rows):
            rows = slice(start, start + slice_rows)
            own = logits if len(sequences) <= slice_rows else logits[rows]
            tokens, part = self._draw_slice(own, sequences[rows], positions[rows])
            drawn.append(tokens)
            parts.append(part)
            late += [requests[start + row] for row in part.late]
        tokens = drawn[0] if len(drawn) == 1 else torch.cat(drawn)
        return TokenDraw(self.arrays, tokens, parts, late, readers, assumed)

    def _draw_slice(
        self, logits: Tensor, sequences: list[_Sequence], positions: Sequence[int]
    ) -> tuple[Tensor, _Slice]:
        arrays = self.arrays
        part = _Slice(len(sequences), finite=arrays.download(arrays.finite(logits)))
        penalized: list[tuple[int, Penalties, int]] = []
        # Rows that want as many top logprobs go together, since the order of ties in topk depends on k.
        raw_rows: defaultdict[int, list[int]] = defaultdict(list)
        processed_rows: defaultdict[int, list[int]] = defaultdict(list)
        for row, sequence in enumerate(sequences):
            sampling = sequence.sampling
            if sequence.penalties:
                penalized.append((row, sequence.penalties, positions[row]))
            if sampling.logprobs is not None:
                by_top_count = processed_rows if sampling.processed_logprobs else raw_rows
                by_top_count[min(sampling.logprobs, self._vocab_size)].append(row)

        # Each step below overwrites the logits, so the rows to be scored are copied out on the way.
        scored = [(rows, count, logits.index_select(0, self._index(rows))) for count, rows in raw_rows.items()]
        if penalized:
            apply_penalties(arrays, logits, penalized)
        if allowed := self._allowed_tokens(sequences, positions, part):
            arrays.mask(logits, allowed)
        if penalized or allowed:
            part.all_masked = arrays.download(logits.amax(dim=1).isneginf())
        for count, rows in processed_rows.items():
            own = logits.index_select(0, self._index(rows))
            scored.append((rows, count, with_temperature(arrays, own, [sequences[row].sampling for row in rows])))

        tokens = self._choose(logits, sequences, positions)
        for rows, count, own in scored:
            part.logprobs.append(self._logprobs(own, tokens, rows, count))
        return tokens, part

    def _allowed_tokens(
        self, sequences: list[_Sequence], positions: Sequence[int], part: _Slice
    ) -> dict[int, PackedBits]:
        """For each row that is restricted."""
        allowed: dict[int, PackedBits] = {}
        for row, sequence in enumerate(sequences):
            if grammar := sequence.grammar:
                if not grammar.ready:
                    part.late[row] = grammar
                elif isinstance(bits := grammar.allowed(positions[row]), Error):
                    part.errors[row] = bits
                else:
                    allowed[row] = bits
            if sequence.thinking and (token := sequence.thinking.forced_token()) is not None:
                only = np.packbits(np.arange(self._vocab_size) == token, bitorder="little")
                # Inside a character a grammar allows no marker, so the closer waits for that character's end.
                if row not in allowed or (allowed[row] & only).any():
                    allowed[row] = only
        return allowed

    def _choose(self, logits: Tensor, sequences: list[_Sequence], positions: Sequence[int]) -> Tensor:
        rows, samplings, uniforms = [], [], []  # of the rows that are not greedy
        for row, sequence in enumerate(sequences):
            if not sequence.greedy:
                rows.append(row)
                samplings.append(sequence.sampling)
                uniforms.append(uniform(sequence.sampling.seed, sequence.choice, positions[row]))
        if not rows:
            return self.arrays.argmax(logits)
        if len(rows) == len(sequences):
            return draw_tokens(self.arrays, logits, samplings, uniforms)
        index = self._index(rows)
        drawn = draw_tokens(self.arrays, logits.index_select(0, index), samplings, uniforms)
        return self.arrays.argmax(logits).index_copy_(0, index, drawn)

    def _logprobs(self, logits: Tensor, tokens: Tensor, rows: list[int], top_count: int) -> _Logprobs:
        """`logits` are those of `rows` alone."""
        logprobs = log_softmax(logits)
        drawn = tokens.index_select(0, self._index(rows)).unsqueeze(1)
        top_tokens = logprobs.topk(top_count, dim=1).indices
        values = logprobs.gather(1, torch.cat([drawn, top_tokens], dim=1))
        return _Logprobs(rows, self.arrays.download(values), self.arrays.download(top_tokens))

    def _index(self, rows: list[int]) -> Tensor:
        return self.arrays.upload(np.array(rows, np.int64))

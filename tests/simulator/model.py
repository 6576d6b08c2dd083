"""A fake model in which every output depends on every KV slot that a token attends to.

Each head is a chain of hashes through the layers. Hashes of integer tuples are the same in every process.
"""

from dataclasses import dataclass
from functools import cache

from baton.common import messages as m
from baton.common.speculation.drafter import Guess
from baton.common.speculation.length import Prices
from baton.common.speculation.speculator import Speculator
from baton.common.speculation.verify import verify
from baton.common.stage.model import Forward

LAYERS, HEADS, VOCABULARY = 3, 2, 5
NAN_TOKEN, RAISING_TOKEN, KILLING_TOKEN = 100, 101, 102
SHORT_ROPE_OFFSET = 1000
NAN = 0  # absorbs everything that it touches


class KilledError(BaseException):
    """The process died inside a step."""


class StepError(Exception):
    """A step failed for another reason than memory."""


def mix(values):
    return NAN if NAN in values else hash(values) | 1


def embed(token, position):
    return NAN if token == NAN_TOKEN else mix((token + 1, position + 1))


def logprob(digest, token):
    return m.Logprob(float("nan") if digest == NAN else -(hash((digest, token)) % 100_003) / 1000)


def draw(digest, sampling, choice, history):
    """`history` is every token before the one drawn."""
    if digest == NAN:
        return m.Sample(0, error=m.NOT_FINITE)
    memory = hash(tuple(history)) if sampling.reads_history else 0
    token = hash((digest, sampling.seed, choice, len(history), memory)) % VOCABULARY
    return m.Sample(token, logprob(digest, token))


@cache
def _state(tokens, rope_offset):
    """The keys of every layer and head, and the digest after the last token, computed with no pool at all."""
    before = _state(tokens[:-1], rope_offset)[0] if len(tokens) > 1 else [()] * (LAYERS * HEADS)
    keys, lanes = [], []
    for head in range(HEADS):
        hidden = embed(tokens[-1], rope_offset + len(tokens) - 1)
        for layer in range(LAYERS):
            keys.append((*before[len(keys)], mix((hidden, layer + 1, head + 1))))
            hidden = mix(keys[-1])
        lanes.append(hidden)
    return keys, mix(tuple(lanes))


def digest_after(tokens, short_context, length=None):
    """As in a forward pass over `length` tokens, of which these are the first. By default they are all."""
    is_short = (length or len(tokens)) <= short_context
    return _state(tuple(tokens), SHORT_ROPE_OFFSET if is_short else 0)[1]


forget_digests = _state.cache_clear


class FakeDrafter:
    """Knows the answers. It tells them if it is "right", never if "wrong", and does anything at all if "erratic"."""

    def __init__(self, kind, rng, short_context):
        self.kind, self.rng, self.short_context = kind, rng, short_context
        self.opened, self.histories = {}, {}

    def begin(self, opened):
        self.opened[opened.request], self.histories[opened.request] = opened, list(opened.tokens)

    def end(self, request):
        self.opened.pop(request, None)
        self.histories.pop(request, None)

    def follow(self, progress, taps):
        for each in progress:
            known = self.opened[each.request].tokens
            history = self.histories[each.request][: each.start] + each.tokens + [each.following]
            self.histories[each.request] = max(history, list(known), key=len)

    def guess(self, requests):
        return [self._guess(request) for request in requests]

    def _guess(self, request):
        kind = self.kind
        if kind == "erratic":
            kind = self.rng.choice(("right",) * 6 + ("wrong", "silent", "raises"))
        if kind == "raises":
            raise StepError
        if kind == "silent":
            return None
        opened, history = self.opened[request], self.histories[request]
        token = draw(digest_after(history, self.short_context), opened.sampling, opened.choice, history).token
        history.append(token if kind == "right" else (token + 1) % VOCABULARY)
        return Guess(history[-1], confidence=1.0)


@dataclass
class KV:
    values: tuple
    nbytes: int = 1


class FakeModel:
    """One shard. `group` is where the ranks of its stage leave their heads' results for rank 0, which runs last."""

    fingerprint = "fake"

    def __init__(self, shard, rank, page_size, group, hazards, drafter=None):
        self.shard, self.rank, self.page_size, self.group, self.hazards = shard, rank, page_size, group, hazards
        self.pool = {(layer, head): {} for layer in range(*shard.layers) for head in range(*shard.heads)}
        self.samples_here = shard.layers[1] == LAYERS and rank == 0
        self.streams = {}
        self.tables = {}
        self.compiling = set()
        self.previous = {}
        self.speculator = None
        if self.samples_here and drafter:
            fake = FakeDrafter(drafter, hazards.rng, hazards.scenario.short_context)
            self.speculator = Speculator(fake, Prices(knee_rows=100.0, stages=1), clock=lambda: 1.0)

    def begin(self, begin, prepared):
        if not self.samples_here:
            return
        self.streams[begin.request] = begin, list(begin.tokens), prepared
        if self.speculator:
            self.speculator.begin(begin)
        if begin.sampling.grammar is not None:
            self._compute_mask(begin, prepared)

    def _compute_mask(self, begin, prepared):
        self.compiling.add((begin.request, begin.attempt))

        def compiled():
            self.compiling.discard((begin.request, begin.attempt))
            prepared()

        self.hazards.later(compiled)

    def end(self, request):
        self.streams.pop(request, None)
        self.tables.pop(request, None)
        if self.speculator:
            self.speculator.end(request)

    def extend_tables(self, works):
        for work in works:
            table = self.tables.setdefault(work.request, [])
            assert work.first_block <= len(table), "a block table has a gap"
            table[work.first_block :] = work.blocks

    def _slots(self, blocks, start, end):
        page = self.page_size
        return [blocks[position // page] * page + position % page for position in range(start, end)]

    def forward(self, works, hidden):
        previous, self.previous = self.previous, {}
        self.hazards.before_forward(self, works)
        results = []
        for index, work in enumerate(works):
            slots = self._slots(self.tables[work.request], 0, work.start + len(work.tokens))
            short_context = self.hazards.scenario.short_context
            assert not work.rope_offset or len(slots) + work.draft_room <= short_context, "beyond the RoPE table"
            lanes = {}
            for head in range(*self.shard.heads):
                if hidden is None:
                    tokens = [previous.get(work.request, 0) if token == m.FEED else token for token in work.tokens]
                    rows = [embed(token, work.rope_offset + work.start + row) for row, token in enumerate(tokens)]
                else:
                    rows = hidden[index][head]
                for layer in range(*self.shard.layers):
                    pool = self.pool[layer, head]
                    for slot, row in zip(slots[work.start :], rows, strict=True):
                        pool[slot] = mix((row, layer + 1, head + 1))
                    seen = tuple([pool.get(slot, NAN) for slot in slots])
                    rows = [mix(seen[:end]) for end in range(work.start + 1, len(seen) + 1)]
                lanes[head] = self.group[index, head] = rows
            results.append(lanes)
        self.hazards.maybe_raise()
        if self.shard.layers[1] < LAYERS:
            return Forward(hidden=results)
        return self._sample(works) if self.samples_here else Forward()

    def _sample(self, works):
        scores, logits = [], []
        for index, work in enumerate(works):
            digests = [mix(lanes) for lanes in zip(*(self.group[index, head] for head in range(HEADS)), strict=True)]
            if work.targets:
                scores.append(tuple(map(logprob, digests, work.targets)))
            if work.sample:
                logits += digests[-1 - work.drafted :]
                held = len(self.tables[work.request]) * self.page_size
                assert not work.draft_room or work.start + len(work.tokens) + work.draft_room < held, "no room to draft"

        def draw_rows(rows, requests, positions):
            return list(map(self._draw, [logits[row] for row in rows], requests, positions))

        samples = verify([work for work in works if work.sample], draw_rows)
        if self.speculator:
            samples = self.speculator.after_step(works, samples, None, began=0.0)
        return Forward(prompt_logprobs=tuple(scores), samples=lambda: samples)

    def _draw(self, digest, request, position):
        begin, history, prepared = self.streams[request]
        assert (begin.request, begin.attempt) not in self.compiling, "sampled before its grammar was ready"
        if begin.sampling.grammar is not None and self.hazards.mask_is_late():
            self._compute_mask(begin, prepared)
            return m.Sample(0, late=True)
        sample = draw(digest, begin.sampling, begin.choice, history)
        history.append(sample.token)
        self.previous[request] = sample.token
        return sample

    def read_kv(self, blocks, tokens, layers, heads):
        self.hazards.maybe_raise()
        slots = self._slots(blocks, *tokens)
        cells = [self.pool[layer, head] for layer in range(*layers) for head in range(*heads)]
        return KV(tuple([cell.get(slot, NAN) for cell in cells for slot in slots]))

    def write_kv(self, blocks, tokens, layers, heads, kv):
        self.hazards.maybe_raise()
        slots, values = self._slots(blocks, *tokens), iter(kv.values)
        for layer in range(*layers):
            for head in range(*heads):
                self.pool[layer, head].update(zip(slots, values, strict=False))

    def checksum(self, kv):
        return hash(kv.values)

    def is_out_of_memory(self, error):
        return isinstance(error, MemoryError)

    def recover(self, error):
        if not isinstance(error, MemoryError | StepError):
            raise error  # a bug, not one of the simulator's faults
        return True

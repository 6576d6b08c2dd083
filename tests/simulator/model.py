"""A fake model in which every output depends on all the state that a token reads.

Each head is a chain of hashes through the layers. Hashes of integer tuples are the same in every process. A layer may
have any retention. A snapshot is a hash of all the inputs so far, so it never forgets one that was skipped or repeated.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import NamedTuple

from msgspec.structs import replace

from baton.common import messages as m
from baton.common.models.state import State
from baton.common.retention import Keeps, Retention
from baton.common.speculation.ahead import AheadSpeculator
from baton.common.speculation.drafter import Guess
from baton.common.speculation.length import Prices
from baton.common.speculation.speculator import Speculator
from baton.common.speculation.verify import verify
from baton.common.stage.model import Forward

LAYERS, HEADS, QUERY_HEADS, VOCABULARY = 3, 2, 4, 5
MOST_DRAFT_TOKENS = 8
SNAPSHOT_CELLS = 3 + MOST_DRAFT_TOKENS  # its position, its hash, and the inputs of tentative tokens
NAN_TOKEN, RAISING_TOKEN, KILLING_TOKEN = 100, 101, 102
SHORT_ROPE_OFFSET = 1000
EMPTY = 1  # the snapshot before the first token
NAN = 0  # absorbs everything that it touches


class KilledError(BaseException):
    """The process died inside a step."""


class StepError(Exception):
    """A step failed for another reason than memory."""


def mix(values):
    return NAN if NAN in values else hash(values) | 1


def fold(snapshot, inputs):
    for each in inputs:
        snapshot = mix((snapshot, each))
    return snapshot


def embed(token, position):
    return NAN if token == NAN_TOKEN else mix((token + 1, position + 1))


def project(hidden, layer, head, weights):
    return mix((hidden, weights * LAYERS + layer + 1, head + 1))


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
def _state(tokens, rope_offset, retentions, weights):
    """The inputs of every layer and head, and the digest after the last token, computed with no pool at all."""
    before = _state(tokens[:-1], rope_offset, retentions, weights)[0] if len(tokens) > 1 else [()] * (LAYERS * HEADS)
    inputs, lanes = [], []
    for head in range(HEADS):
        hidden = embed(tokens[-1], rope_offset + len(tokens) - 1)
        for layer, retention in enumerate(retentions):
            inputs.append((*before[len(inputs)], project(hidden, layer, head, weights)))
            if retention.keeps is Keeps.SNAPSHOT:
                hidden = fold(EMPTY, inputs[-1])
            else:
                hidden = mix(inputs[-1][-retention.window :])
        lanes.append(hidden)
    return inputs, mix(tuple(lanes))


def digest_after(tokens, scenario, weights, length=None):
    """As in a forward pass over `length` tokens, of which these are the first. By default they are all."""
    return _state_in(scenario, weights, tokens, length or len(tokens))[1]


def _state_in(scenario, weights, tokens, length):
    is_short = length <= scenario.short_context
    return _state(tuple(tokens), SHORT_ROPE_OFFSET if is_short else 0, scenario.retentions, weights)


def routed_experts(tokens, scenario, weights, start):
    """A byte of each row of every token stands for that layer's experts."""
    inputs = _state_in(scenario, weights, tokens, len(tokens))[0]
    layers = [inputs[index] for index, each in enumerate(scenario.retentions) if each.keeps is Keeps.EVERY_TOKEN]
    return bytes(rows[position] % 256 for position in range(start, len(tokens)) for rows in layers)


forget_digests = _state.cache_clear


class FakeDrafter:
    """Knows the answers. It tells them if it is "right", never if "wrong", and does anything at all if "erratic"."""

    def __init__(self, kind, rng, scenario, model):
        self.model = model
        self.kind, self.rng, self.scenario = kind, rng, scenario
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
        if kind == "wrong" and self.model.launches_ahead:  # any real token might be right at a later position
            return Guess(VOCABULARY, confidence=1.0)
        opened, history = self.opened[request], self.histories[request]
        token = draw(
            digest_after(history, self.scenario, self.model.weights), opened.sampling, opened.choice, history
        ).token
        history.append(token if kind == "right" else (token + 1) % VOCABULARY)
        return Guess(history[-1], confidence=1.0)


_KV = State("", 0, Retention(), HEADS, 1)


class Layer(NamedTuple):
    retention: Retention
    group: int
    page: int  # of its group's blocks
    place: int  # within that page


def place_layers(retentions, paging):
    groups = [group.retention for group in paging.groups]
    layers = []
    for index, retention in enumerate(retentions):
        group, earlier = groups.index(retention), retentions[:index].count(retention)
        place, page = divmod(earlier, paging.groups[group].pages)
        layers.append(Layer(retention, group, page, earlier if retention.keeps is Keeps.SNAPSHOT else place))
    return layers


class Tables:
    """For each group, the pages of each block by its number. A snapshot is block 0."""

    def __init__(self, paging, extents=()):
        self.paging, self.reach = paging, 0
        self.blocks = [{} for _ in paging.groups]
        self.extend(extents)

    def extend(self, extents):
        for extent in extents:
            group = self.paging.groups[extent.group]
            first = 0 if group.keeps is Keeps.SNAPSHOT else extent.start // self.paging.page_size
            for number, at in enumerate(range(0, len(extent.pages), group.pages), first):
                self.blocks[extent.group][number] = extent.pages[at : at + group.pages]
            self.reach = extent.end


@dataclass
class KV:
    values: tuple
    nbytes: int = 1


class Mask(NamedTuple):
    is_first: bool
    waiters: list


class FakeModel:
    """One shard. `group` is where the ranks of its stage leave their heads' results for rank 0, which runs last."""

    fingerprint = "fake"
    weights, released = 0, ()

    def __init__(self, shard, rank, paging, group, hazards, drafter=None):
        self.shard, self.rank, self.paging, self.group, self.hazards = shard, rank, paging, group, hazards
        self.heads = range(*_KV.heads_for(shard.heads, QUERY_HEADS))
        self.layers = place_layers(hazards.scenario.retentions, paging)
        self.groups = {layer.group for layer in self.layers[slice(*shard.layers)]}
        self.pages = defaultdict(dict)  # all groups use the same cells of a page, so one overwrites another
        self.samples_here = shard.layers[1] == LAYERS and rank == 0
        self.streams = {}
        self.tables = {}
        self.compiling = {}  # by request and attempt: who waits for the mask
        self.launches_ahead = hazards.scenario.limits["decode"].lookahead and shard.layers == (0, LAYERS)
        self.speculator = None
        if self.samples_here and drafter:
            fake = FakeDrafter(drafter, hazards.rng, hazards.scenario, self)
            prices = Prices(knee_rows=100.0, stages=1)
            self.speculator = Speculator(fake, prices, clock=lambda: 1.0)
            if self.launches_ahead:
                self.speculator = AheadSpeculator(fake, prices, clock=count(1).__next__)

    def refit(self, weights, released):
        self.weights, self.released = weights, released
        if "kv_cache" in released:
            self.pages.clear()

    def begin(self, begin, prepared):
        if not self.samples_here:
            return
        self.streams[begin.request] = begin, list(begin.tokens), prepared
        if self.speculator:
            self.speculator.begin(begin)
        if begin.sampling.grammar is not None:
            self._compute_mask(begin, prepared, is_first=True)

    def _compute_mask(self, begin, prepared, is_first):
        mask = self.compiling[begin.request, begin.attempt] = Mask(is_first, [prepared])

        def compiled():
            self.compiling.pop((begin.request, begin.attempt), None)
            for waiter in mask.waiters:
                waiter()

        self.hazards.later(compiled)

    def end(self, request):
        self.streams.pop(request, None)
        self.tables.pop(request, None)
        if self.speculator:
            self.speculator.end(request)

    def extend_tables(self, works):
        for work in works:
            if work.request not in self.tables:
                self.tables[work.request] = Tables(self.paging)
            self.tables[work.request].extend(work.new_blocks)

    def _cells(self, tables, layer, head, start, end):
        """The page and the key in it of each of a layer's rows in that range, or of each part of its snapshot."""
        blocks, pages, size = tables.blocks[layer.group], self.pages, self.paging.page_size
        if layer.retention.keeps is Keeps.SNAPSHOT:
            return [(pages[blocks[0][at % len(blocks[0])]], (layer.place, head, at)) for at in range(SNAPSHOT_CELLS)]
        return [(pages[blocks[at // size][layer.page]], (layer.place, head, at % size)) for at in range(start, end)]

    def _attend(self, work, layer, head, inputs):
        window, end = layer.retention.window, work.start + len(inputs)
        oldest = max(work.start + 1 - window, 0) if window else 0
        cells = self._cells(self.tables[work.request], layer, head, oldest, end)
        if window or not work.replays:
            for (page, key), value in zip(cells[work.start - oldest :], inputs, strict=True):
                page[key] = value
        seen = tuple([page.get(key, NAN) for page, key in cells])
        return [mix(seen[:at][-window:]) for at in range(work.start - oldest + 1, len(seen) + 1)]

    def _recur(self, work, layer, head, inputs):
        """It takes in the inputs of tentative tokens only when a later work starts after them."""
        cells = self._cells(self.tables[work.request], layer, head, 0, 0)
        position, snapshot, *tentative = [page.get(key, NAN) for page, key in cells]
        snapshot = fold(snapshot, tentative[: max(work.start - position, 0)]) if work.start else EMPTY
        settled = self.settled_tokens(work)
        kept = work.start + settled, fold(snapshot, inputs[:settled]), *inputs[settled:]
        for (page, key), value in zip(cells, kept, strict=False):
            page[key] = value
        return [snapshot := mix((snapshot, each)) for each in inputs]

    def settled_tokens(self, work):
        return len(work.tokens) - work.drafted - work.sample

    def _fed(self, works):
        """Rank 0, which runs last, has left each request's next token and its lag with the group."""
        left_off = self.group.pop("left off", {}) if self.rank == 0 else self.group.get("left off", {})
        real = []
        for work in works:
            if work.tokens[0] == m.FEED:
                assert self.launches_ahead, "a stage that does not draw cannot feed"
                token, lag = left_off.get(work.request, (0, 0))
                lag = min(lag, work.slack)
                self.hazards.seen["ahead: lag on the device"] += lag > 0
                work = replace(work, start=work.start - lag, tokens=[token, *work.draft], slack=0)
            real.append(work)
        return real

    def forward(self, works, hidden):
        assert not self.released, "it uses memory that has been lent"
        planned, works = works, self._fed(works)
        self.hazards.before_forward(self, planned)
        results = []
        for index, work in enumerate(works):
            end, short_context = work.start + len(work.tokens), self.hazards.scenario.short_context
            assert not work.rope_offset or end + work.draft_room <= short_context, "beyond the RoPE table"
            lanes = {}
            for head in self.heads:
                if hidden is None:
                    rows = [embed(token, work.rope_offset + at) for at, token in enumerate(work.tokens, work.start)]
                else:
                    rows = hidden[index][head]
                for number in range(*self.shard.layers):
                    layer = self.layers[number]
                    run = self._recur if layer.retention.keeps is Keeps.SNAPSHOT else self._attend
                    rows = run(work, layer, head, [project(row, number, head, self.weights) for row in rows])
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
                held = self.tables[work.request].reach
                assert not work.draft_room or work.start + len(work.tokens) + work.draft_room < held, "no room to draft"

        def draw_rows(rows, requests, positions):
            return list(map(self._draw, [logits[row] for row in rows], requests, positions))

        sampling = [work for work in works if work.sample]
        samples = verify(sampling, draw_rows)
        self.group["left off"] = {
            work.request: ([work.tokens[-1 - work.drafted], *sample.tokens][-1], 1 + work.drafted - len(sample.tokens))
            for work, sample in zip(sampling, samples, strict=True)
        }
        read = samples.copy
        if self.speculator and self.launches_ahead:
            read = self.speculator.launch(works, read, began=0.0)
        elif self.speculator:
            read = self.speculator.after_step(works, samples, None, began=0.0).copy
        return Forward(prompt_logprobs=tuple(scores), samples=read, real_works=works)

    def _draw(self, digest, request, position):
        begin, history, prepared = self.streams[request]
        if mask := self.compiling.get((begin.request, begin.attempt)):
            is_ahead = self.hazards.scenario.limits["decode"].lookahead and not mask.is_first
            assert is_ahead, "sampled before its grammar was ready"
            mask.waiters.append(prepared)
            return m.Sample(0, late=True)
        if begin.sampling.grammar is not None and self.hazards.mask_is_late():
            self._compute_mask(begin, prepared, is_first=False)
            return m.Sample(0, late=True)
        sample = draw(digest, begin.sampling, begin.choice, history)
        history.append(sample.token)
        return sample

    def _piece(self, extents, overlap):
        tables, heads = (
            Tables(self.paging, extents),
            _KV.heads_for(overlap.heads, QUERY_HEADS, with_shared=overlap.is_first),
        )
        return [
            cell
            for extent in extents
            for layer in self.layers[slice(*overlap.layers)]
            if layer.group == extent.group
            for head in range(*heads)
            for cell in self._cells(tables, layer, head, extent.start, extent.end)
        ]

    def read_routed_experts(self, request, start, end):
        layers = [each for each in self.layers[slice(*self.shard.layers)] if each.retention.keeps is Keeps.EVERY_TOKEN]
        cells = [self._cells(self.tables[request], layer, 0, start, end) for layer in layers]
        return bytes(page.get(key, NAN) % 256 for row in zip(*cells, strict=True) for page, key in row)

    def read_kv(self, extents, overlap):
        self.hazards.maybe_raise()
        return KV((EMPTY, *[page.get(key, NAN) for page, key in self._piece(extents, overlap)]))  # never of no bytes

    def write_kv(self, extents, overlap, kv):
        self.hazards.maybe_raise()
        for (page, key), value in zip(self._piece(extents, overlap), kv.values[1:], strict=True):
            page[key] = value

    def parts(self, group):
        """The layers and heads that it has of each of that group's blocks."""
        numbers = [number for number in range(*self.shard.layers) if self.layers[number].group == group]
        return [(number, head) for number in numbers for head in self.heads]

    def _blocks(self, group, pages):
        size, each = self.paging.page_size, self.paging.groups[group].pages
        for at in range(0, len(pages), each):
            tables = Tables(self.paging, [m.Extent(group, 0, size, pages[at : at + each])])
            yield [self._cells(tables, self.layers[number], head, 0, size) for number, head in self.parts(group)]

    def read_blocks(self, group, pages):
        self.hazards.maybe_raise()
        blocks = self._blocks(group, pages)
        rows = [[tuple([page.get(key, NAN) for page, key in part]) for part in block] for block in blocks]
        return lambda: rows

    def write_blocks(self, group, pages, rows):
        self.hazards.maybe_raise(times_likelier=15)
        for block, row in zip(self._blocks(group, pages), rows, strict=False):
            for part, values in zip(block, row, strict=True):
                for (page, key), value in zip(part, values, strict=True):
                    page[key] = value

    def copy(self, copy):
        self.hazards.maybe_raise()
        for source, target in zip(copy.sources, copy.targets, strict=True):
            self.pages[target] = dict(self.pages[source])

    def checksum(self, kv):
        return hash(kv.values)

    def is_out_of_memory(self, error):
        return isinstance(error, MemoryError)

    def recover(self, error):
        if not isinstance(error, MemoryError | StepError):
            raise error  # a bug, not one of the simulator's faults
        return True

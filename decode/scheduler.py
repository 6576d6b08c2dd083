"""The decode role. An `Open` waits until it can reserve its prompt and some headroom, and is then granted. The KV of
its prompt comes from prefill, from another choice of the same prompt, or from this pipeline's own steps. Decode runs
the last prompt token itself, and samples every token.

When a sequence needs a block and there is none, not even from a donor, the youngest is preempted. The oldest never is,
and it fits the pool by itself, so it always finishes.

A sample may bring a draft, which `drafts.py` adds to the next work. Only `_take_token` moves `done` over a token that
is sampled from, and it takes only what the sampler drew. So a rejected draft never reaches the client or the cache.

`lookahead.py` lets a sequence's next work be planned while its last one runs.
"""

import math

from msgspec.structs import replace

from baton.common import messages as m
from baton.common.scheduler.core import Scheduler
from baton.common.scheduler.donor import TIMES_LONGER
from baton.common.scheduler.inflight import InflightStep
from baton.common.scheduler.ledger import Chunk
from baton.common.scheduler.limits import Limits
from baton.common.scheduler.queues import OldestFirst
from baton.common.scheduler.sequence import Phase
from baton.common.scheduler.tables import Tables
from baton.common.tokens import Tokens
from baton.decode import lookahead
from baton.decode.drafts import add_drafts
from baton.decode.sequence import DecodeSequence

_PIPELINES_FED_BY_MAX_GRANTS = 8  # with more prefill pipelines than this for each decode pipeline, the limit grows


class DecodeScheduler(Scheduler[DecodeSequence]):
    sends_counted_as = "fetches"
    cause_when_full = "decode_memory"

    def __init__(self, layout: m.Layout, limits: Limits) -> None:
        super().__init__(layout, limits, max_forward_steps=layout.stages + limits.lookahead)
        self._grants: dict[DecodeSequence, int] = {}  # the pages that each RECEIVING sequence pins
        self._max_grants = limits.max_grants
        self._starved: OldestFirst[DecodeSequence] = OldestFirst()
        self._unforked: dict[int, list[DecodeSequence]] = {}  # choices that wait for their parent, by its request

    # Commands

    def _on_command(self, command: m.Command) -> None:
        if isinstance(command, m.Open):
            self._open(command)
            return
        assert isinstance(command, m.Regrant | m.Supply), f"decode got {type(command).__name__}"
        sequence = self._sequences.get(command.request)
        if sequence is None:
            return  # its last event is on the way to the router
        if isinstance(command, m.Regrant):
            self._regrant(sequence, command)
        else:
            self._supply(sequence, command)

    def _open(self, command: m.Open) -> None:
        rope_offset = self.limits.rope_offset(len(command.tokens))
        last_position = _end_of_answer(command)
        if rope_offset:  # neither a draft nor a step that is planned ahead may go beyond the short frequencies
            last_position = min(last_position, self.limits.short_context)
        sequence = DecodeSequence(
            request=command.request,
            attempt=command.attempt,
            call=command.call or m.Call(command.request),
            tokens=Tokens.copy_of(command.tokens, command.prompt_length),
            top_logprobs=command.top_logprobs,
            max_cached=len(command.tokens) if command.max_cached is None else command.max_cached,
            isolated=command.isolated,
            rope_offset=rope_offset,
            tables=Tables(self.pool, self._paging),
            opened=command,
            last_position=last_position,
            masks_awaited=0 if command.sampling.grammar is None else 1,
        )
        self._max_grants = self.limits.max_grants * math.ceil(command.prefill_pipelines / _PIPELINES_FED_BY_MAX_GRANTS)
        parent = self._parent(sequence)
        if parent and parent.done < sequence.prompt_end:
            sequence.phase = Phase.FOLLOWING
            self._unforked.setdefault(parent.request, []).append(sequence)
        self._add(sequence, in_front=command.resumed)

    def _regrant(self, sequence: DecodeSequence, command: m.Regrant) -> None:
        self._close_transfers(sequence)
        sequence.attempt = command.attempt
        remote = False
        if sequence.phase is Phase.RECEIVING:
            sequence.isolated = command.isolated
            remote = self._needs_prefill(sequence, sequence.cursor, command.local)
            if not remote:  # its windows have room to receive, which may be too little for whole chunks
                reach = min(sequence.cursor + self._paging.ahead_tokens, len(sequence.tokens))
                sequence.tables.grow(reach, self._spare_pages)
        self._grant(sequence, remote)

    def _supply(self, sequence: DecodeSequence, command: m.Supply) -> None:
        if sequence.phase is Phase.RECEIVING and sequence.attempt == command.attempt:
            self._owe_kv(sequence, command.to, (command.start, command.end), command.start - command.replay)
            self._wake(sequence)

    # Admission

    def _on_admission_round(self) -> None:
        self._feed_starved()

    def _try_to_admit(self, sequence: DecodeSequence, overdue: DecodeSequence | None) -> m.WaitCause | None:
        if self._starved:
            return "decode_memory"
        if parent := self._parent_to_fork(sequence):
            start = parent.tables.fork(sequence.prompt_end)
            sequence.block_keys = parent.block_keys[: sequence.prompt_end // self._paging.page_size]
        else:
            start = self._cache.look_up(sequence)
        remote = self._needs_prefill(sequence, start.resume, sequence.opened.local)
        tokens = self._tokens_to_reserve(sequence)
        own_pages = sequence.tables.pages_to_open(start, tokens, receives=remote)
        if remote and not self._may_pin(sequence, own_pages):
            return "prefill"
        spare = self._spare_pages  # or a newcomer might be preempted at once
        if overdue:
            spare += self._paging.pages_for(self._tokens_to_reserve(overdue)) + self._paging.row_pages
        if not self._take_blocks(sequence, start, tokens, spare, receives=remote):
            return "decode_memory"
        self._bookkeeping.begins[sequence.request] = sequence.opened
        if remote:
            self._grants[sequence] = own_pages
        self._grant(sequence, remote)
        return None

    def _tokens_to_reserve(self, sequence: DecodeSequence) -> int:
        return min(len(sequence.tokens) + self.limits.headroom_tokens, sequence.last_position)

    def _needs_prefill(self, sequence: DecodeSequence, start: int, local: bool) -> bool:
        return not local and sequence.prompt_end - start > self.limits.local_tokens

    def _may_pin(self, sequence: DecodeSequence, pages: int) -> bool:
        """A queue at prefill must not pin the memory that running sequences and short prompts need."""
        pinned = list(self._grants.values())
        if self._waiting.is_overdue(sequence):  # the grants that passed it do not count against it
            pinned = [pages for other, pages in self._grants.items() if other.request < sequence.request]
        if not pinned:
            return True
        most_grants = self._max_grants
        if sequence.call.number in self._holders_of_call:
            most_grants -= most_grants // 8  # like `Limits.places_for_other_calls`
        # Half the pool, but one very long prompt leaves room for short ones.
        most_pages = max(self.limits.pages // 2, max(pinned) + self.limits.pages // 8)
        if TIMES_LONGER * pages <= max(pinned):  # and so do several
            most_pages += self.limits.pages // 8
        return len(pinned) < most_grants and sum(pinned) + pages <= most_pages

    def _grant(self, sequence: DecodeSequence, remote: bool) -> None:
        start = sequence.rows_end
        self._events.append(m.Granted(sequence.request, sequence.attempt, start, remote, start - sequence.cursor))
        if remote:
            self._receiving.expect(sequence, end=sequence.prompt_end)
        elif sequence.receiver:
            sequence.receiver.expect_no_more()  # the chunks that are being written still commit
            self._receive(sequence)
        self._wake(sequence)

    def _on_received(self, sequence: DecodeSequence) -> None:
        self._cache.divide_between_roles(sequence, "decode")
        self._unpin(sequence)

    def _unpin(self, sequence: DecodeSequence) -> None:
        if sequence in self._grants:
            del self._grants[sequence]
            self._close_transfers(sequence)
            self._may_admit = True

    # Choices that share a prompt

    def _parent(self, sequence: DecodeSequence) -> DecodeSequence | None:
        if sequence.opened.parent is None:
            return None
        parent = self._sequences.get(sequence.opened.parent)
        if not isinstance(parent, DecodeSequence) or parent.rope_offset != sequence.rope_offset:
            return None
        return parent

    def _let_choices_in(self, parent: DecodeSequence) -> None:
        for choice in self._unforked.pop(parent.request, ()):
            if choice.phase is Phase.FOLLOWING:
                choice.phase = Phase.WAITING
                self._waiting.add(choice, in_front=True)

    def _parent_to_fork(self, sequence: DecodeSequence) -> DecodeSequence | None:
        """Its parent, if that has the state at the prompt's end. Otherwise it gets what the cache has."""
        parent = self._parent(sequence)
        if parent is None or parent not in self._holders or parent.done < sequence.prompt_end:
            return None
        is_still_there = parent.done == parent.prompt_end == sequence.prompt_end and not parent.unreturned
        return parent if is_still_there or not self._paging.has_points else None

    # Memory

    def _reserve_for(self, sequence: DecodeSequence, tokens: int) -> int:
        """The grant covered the prompt, so only a generated token can need another block."""
        end = sequence.cursor + tokens
        if end <= sequence.tables.reach or (not self._starved and sequence.tables.grow(end)):
            return tokens
        sequence.phase = Phase.STARVED
        self._starved.add(sequence)
        self._may_admit = True
        return 0

    def _grow_for_draft(self, sequence: DecodeSequence, end: int) -> None:
        """It does without those blocks, unless every other sequence could still get its next one."""
        if not self._starved:
            sequence.tables.grow(end, spare=self._spare_pages - self._paging.row_pages)

    def _feed_starved(self) -> None:
        while self._starved:
            sequence = self._starved.first
            tables, end = sequence.tables, sequence.cursor + 1
            if tables.grow(end) or (self._donor.give(tables.pages_to_grow(end), self._holders) and tables.grow(end)):
                self._starved.discard(sequence)
                sequence.phase = Phase.RUNNING
                self._wake(sequence)
                continue
            if any(holder.phase is Phase.CLOSED for holder in self._holders):
                return  # its blocks are about to come back
            if self.tiers.loader.give_way():
                continue
            youngest = max(self._holders, key=lambda holder: holder.request)
            if youngest is sequence:
                return  # the older sequences go first
            self._preempt(youngest)

    def _on_drop(self, sequence: DecodeSequence) -> None:
        self._starved.discard(sequence)
        self._unpin(sequence)
        self._let_choices_in(sequence)

    # Progress

    def _on_prepared(self, prepared: m.Prepared) -> None:
        sequence = self._sequences.get(prepared.request)
        if isinstance(sequence, DecodeSequence) and sequence.opened.attempt == prepared.attempt:
            sequence.masks_awaited -= 1
            self._wake(sequence)

    def _on_planning(self) -> None:
        """The oldest step's sequences may run again, unless others could fill a stage that would wait for them."""
        steps = self._forward_steps
        if not (self.limits.lookahead and steps) or (self._runnable and len(steps) < self.layout.stages):
            return
        for sequence, work in steps[0].works:
            must_be_forked = self._paging.has_points and sequence.request in self._unforked
            if lookahead.may_follow(sequence, work) and not must_be_forked:
                lookahead.follow(sequence, work)
                self._wake(sequence)

    def _on_issued(self, sequence: DecodeSequence, work: m.Work, step: InflightStep[DecodeSequence]) -> None:
        if work.tokens[0] == m.FEED:
            step.is_ahead = True
            if sequence.slack:
                step.works[-1] = sequence, replace(work, slack=sequence.slack)

    def _on_sampled(self, step: InflightStep[DecodeSequence], samples: tuple[m.Sample, ...]) -> None:
        after = self._held or next(iter(self._forward_steps), None)
        lookahead.fill_in(step, samples, after)
        if after and after.copies:
            self._cache.correct_saves(after)
        self._may_admit |= bool(self._starved)  # a lag may have taken one back into the blocks that it has

    def _on_planned(self, step: InflightStep[DecodeSequence], spare_tokens: int) -> None:
        if self.limits.draft_tokens:
            add_drafts(step, spare_tokens, self.limits, self._grow_for_draft)

    def _on_commit(self, sequence: DecodeSequence, chunk: Chunk) -> None:
        self._report_commit(sequence, chunk)

    def _on_transfer_failed(self, sequence: DecodeSequence, event: m.Closed) -> None:
        self._close_transfers(sequence)
        self._events.append(event)

    def _on_ran(
        self, sequence: DecodeSequence, work: m.Work, spans: m.Spans, sample: m.Sample | None, logprobs: m.Logprobs
    ) -> None:
        if work.start < sequence.prompt_end and not work.replays:
            # A chunk that never left its pipeline is issued, committed and released in one go.
            self.counters.update(("chunks_issued", "chunks_released"))
            end = min(sequence.done, sequence.prompt_end)
            chunk = Chunk(sequence.attempt, work.start, end, self.layout.pipeline, logprobs, spans)
            self._report_commit(sequence, chunk)
        if sample is None or sequence.closed:
            return
        if sequence.request in self._unforked:
            # Now, while the blocks are still held: this token may be the parent's last.
            self._let_choices_in(sequence)
            self._admit()
        if work.drafted:
            self.counters["draft_tokens"] += work.drafted
            self.counters["accepted_draft_tokens"] += len(sample.accepted)
        for each in (*sample.accepted, sample):
            if not sequence.closed:
                self._take_sample(sequence, each)
        sequence.draft = sample.draft

    def _report_commit(self, sequence: DecodeSequence, chunk: Chunk) -> None:
        if not all(math.isfinite(logprob.value) for logprob in chunk.prompt_logprobs):
            self._drop(sequence, m.Failed(sequence.request, sequence.attempt, m.NOT_FINITE))
            return
        self.counters["resume_points_committed" if chunk.is_point else "chunks_committed"] += 1
        self._events.append(chunk.committed(sequence.request, self._paging))

    def _take_sample(self, sequence: DecodeSequence, sample: m.Sample) -> None:
        if sample.error:
            self._drop(sequence, m.Failed(sequence.request, sequence.attempt, sample.error))
        elif sample.late:  # the token that it was to follow runs again
            if not self.limits.lookahead:  # which has moved the cursor already
                sequence.cursor = sequence.done
            sequence.masks_awaited += 1
            self._runnable.discard(sequence)
        else:
            self._take_token(sequence, sample)

    def _take_token(self, sequence: DecodeSequence, sample: m.Sample) -> None:
        position = sequence.done + 1
        sequence.tokens.put(position, sample.token)  # with lookahead it is there already
        sequence.cursor = max(sequence.cursor, position)  # an accepted draft has already run
        self._set_done(sequence, position)
        sequence.isolated = False
        finish: m.Finish | None = None
        if sample.token in sequence.opened.sampling.stop_token_ids:
            finish = "stop"
        elif position == sequence.last_position == _end_of_answer(sequence.opened):
            finish = "length"
        self._events.append(
            m.Generated(sequence.request, sequence.attempt, sample.token, sample.logprob, finish, sample.routed_experts)
        )
        if finish:
            self._drop(sequence)
        elif position == sequence.last_position:
            self._drop(sequence, m.Closed(sequence.request, sequence.attempt, "outgrown"))


def _end_of_answer(opened: m.Open) -> int:
    """The position of the last token that `max_tokens` allows."""
    return opened.prompt_length + opened.sampling.max_tokens - 1

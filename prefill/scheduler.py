"""The prefill role. A `Read` waits until it can take all its blocks at once, and then the pipeline:

1. fetches the KV that decode has and it lacks,
2. sends the KV that it has cached and decode lacks,
3. computes and sends the rest, chunk by chunk.

Windows and snapshots go only at resume points: at the prompt's end, where decode will cache one, where other
prompts part from it, and every so many tokens, which bounds what a crash costs.

Later chunks attend to earlier ones, so the blocks stay until the router, which hears of the last commit, aborts the
request here. Every request here already holds its blocks on decode. Memory is always taken in that order, so no two
requests wait for each other.
"""

from baton.common import messages as m
from baton.common.scheduler.core import Scheduler
from baton.common.scheduler.inflight import InflightStep
from baton.common.scheduler.ledger import Chunk, KvSender
from baton.common.scheduler.limits import Limits
from baton.common.scheduler.sequence import Sequence
from baton.common.scheduler.tables import Tables
from baton.common.tokens import Tokens


class PrefillScheduler(Scheduler[Sequence]):
    sends_counted_as = "chunks"
    cause_when_full = "prefill"

    def __init__(self, layout: m.Layout, limits: Limits) -> None:
        # One step more than there are stages, so that the first stage need not wait for the last one's reply.
        super().__init__(layout, limits, max_forward_steps=layout.stages + 1)

    def _on_command(self, command: m.Command) -> None:
        if isinstance(command, m.Read):
            self._read(command)
            return
        assert isinstance(command, m.Keep), f"prefill got {type(command).__name__}"
        if sequence := self._sequences.get(command.request):
            self._keep_point(sequence, command.position)

    def _keep_point(self, sequence: Sequence, position: int) -> None:
        sender = sequence.sender
        assert sender
        if position > max(sequence.cursor, sender.last_point):
            sender.points = sorted({*sender.points, position})
            sequence.cache_points = sorted({*sequence.cache_points, position})

    def _read(self, command: m.Read) -> None:
        sequence = Sequence(
            request=command.request,
            attempt=command.attempt,
            call=command.call or m.Call(command.request),
            tokens=Tokens.copy_of(command.tokens, len(command.tokens)),
            top_logprobs=command.top_logprobs,
            # The cache holds no logprobs, so a prompt that wants them skips only what decode has committed.
            max_cached=len(command.tokens) if command.top_logprobs is None else command.start,
            isolated=command.isolated,
            tables=Tables(self.pool, self._paging),
            rope_offset=self.limits.rope_offset(len(command.tokens)),
        )
        self._owe_kv(sequence, command.to, (command.start, sequence.prompt_end), command.start - command.replay)
        self._add(sequence, in_front=command.attempt > 1)

    def _try_to_admit(self, sequence: Sequence, overdue: Sequence | None) -> m.WaitCause | None:
        sender = sequence.sender
        assert sender
        if sender.link.blocked:  # it would only sit on blocks that others could use
            return "link"
        spare = self._pages_for_other_links(sender.link.to, sequence.prompt_end)
        if overdue:
            spare += self._paging.pages_for(overdue.prompt_end)
        if not self._take_blocks(sequence, self._cache.look_up(sequence), sequence.prompt_end, spare):
            return "prefill"
        if sequence.done < sender.last_point:
            self._receiving.expect(sequence, end=sender.last_point)
        if self._paging.has_points:
            self._choose_points(sequence, sender)
        self._events.append(
            m.Admitted(sequence.request, sequence.attempt, sequence.done, sequence.stored - sequence.done)
        )
        # That event tells the router that it waits to be read, unless it has cached KV to send first.
        sequence.waits_for = "prefill" if sequence.done <= sender.last_point else None
        self._wake(sequence)
        return None

    def _choose_points(self, sequence: Sequence, sender: KvSender) -> None:
        end = sequence.prompt_end
        kept = set(sender.points) - {end}  # while it waited
        sequence.cache_points = sorted({*sequence.cache_points, *kept})
        points = {end, *kept}
        sender.point_at_each_chunk = self._paging.points_are_free(sender.last_point, end)
        if not sender.point_at_each_chunk:
            between = self.limits.tokens_between_points
            points.update(range(between, end, between))
            points.update(self._cache.points_to_keep(sequence, sender.next, sender.last_point))
        sender.points = sorted(point for point in points if point > sender.last_point and point >= sequence.done)

    def _reserve_for(self, sequence: Sequence, tokens: int) -> int:
        assert sequence.sender
        if sequence.cursor < sequence.sender.next:  # decode has these rows
            return tokens
        return self.flow.claim_rows(sequence, tokens)

    def _on_issued(self, sequence: Sequence, work: m.Work, step: InflightStep[Sequence]) -> None:
        sender = sequence.sender
        assert sender and sender.next >= work.start
        if sender.next == work.start:
            self.flow.send_rows(step, sequence, len(work.tokens))
        if sender.point_at_each_chunk and not sender.owes_point_at(sequence.cursor):
            sender.points.insert(0, sequence.cursor)
        if sender.owes_point_at(sequence.cursor):  # if its link is full, `_wake` queues it
            self.flow.send_point(step, sequence)

    def _on_commit(self, sequence: Sequence, chunk: Chunk) -> None:
        if not chunk.is_point:
            self.counters["fetches_committed"] += 1
            self.counters["fetched_tokens"] += chunk.end - chunk.start
        self._events.append(chunk.committed(sequence.request, self._paging))

    def _on_drop(self, sequence: Sequence) -> None:
        self._cache.divide_between_roles(sequence, "prefill")

    def _on_transfer_failed(self, sequence: Sequence, event: m.Closed) -> None:
        self._drop(sequence, event)

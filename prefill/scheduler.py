"""The prefill role. A `Read` waits until it can take all its blocks at once, and then the pipeline:

1. fetches the KV that decode has and it lacks,
2. sends the KV that it has cached and decode lacks,
3. computes and sends the rest, chunk by chunk.

Later chunks attend to earlier ones, so the blocks stay until the router, which hears of the last commit, aborts the
request here. Every request here already holds its blocks on decode. Memory is always taken in that order, so no two
requests wait for each other.
"""

from baton.common import messages as m
from baton.common.scheduler.core import Scheduler
from baton.common.scheduler.inflight import InflightStep
from baton.common.scheduler.ledger import Chunk
from baton.common.scheduler.limits import Limits
from baton.common.scheduler.sequence import Sequence
from baton.common.tokens import Tokens


class PrefillScheduler(Scheduler[Sequence]):
    sends_counted_as = "chunks"
    cause_when_full = "prefill"

    def __init__(self, layout: m.Layout, limits: Limits) -> None:
        # One step more than there are stages, so that the first stage need not wait for the last one's reply.
        super().__init__(layout, limits, max_forward_steps=layout.stages + 1)

    def _on_command(self, command: m.Command) -> None:
        assert isinstance(command, m.Read), f"prefill got {type(command).__name__}"
        sequence = Sequence(
            request=command.request,
            attempt=command.attempt,
            call=command.call or m.Call(command.request),
            tokens=Tokens.copy_of(command.tokens, len(command.tokens)),
            top_logprobs=command.top_logprobs,
            # The cache holds no logprobs, so a prompt that wants them skips only what decode has committed.
            max_cached=len(command.tokens) if command.top_logprobs is None else command.start,
            isolated=command.isolated,
            rope_offset=self.limits.rope_offset(len(command.tokens)),
        )
        self._owe_kv(sequence, command.to, command.start, sequence.prompt_end)
        self._add(sequence, in_front=command.attempt > 1)

    def _try_to_admit(self, sequence: Sequence, overdue: Sequence | None) -> m.WaitCause | None:
        assert sequence.sender
        if sequence.sender.link.blocked:  # it would only sit on blocks that others could use
            return "link"
        spare = self._blocks_for_other_links(sequence)
        if overdue:
            spare += self.limits.blocks_for(overdue.prompt_end)
        if not self._take_blocks(sequence, sequence.prompt_end, self._cached_blocks(sequence), spare):
            return "prefill"
        if sequence.done < sequence.sender.next:
            self._expect_kv(sequence, end=sequence.sender.next)
        self._events.append(m.Admitted(sequence.request, sequence.attempt, cached=sequence.done))
        # That event tells the router that it waits to be read, unless it has cached KV to send first.
        sequence.waits_for = "prefill" if sequence.done <= sequence.sender.next else None
        self._wake(sequence)
        return None

    def _blocks_for_other_links(self, sequence: Sequence) -> int:
        """A link may stick at any time, and its prompts then sit on their blocks. So they never fill the pool.

        A short prompt need leave less, so that it can pass a long one.
        """
        assert sequence.sender
        link = sequence.sender.link
        if not any(holder.sender and holder.sender.link is link for holder in self._holders):
            return 0
        return min(self.limits.blocks // 4, 4 * self.limits.blocks_for(sequence.prompt_end))

    def _reserve_for(self, sequence: Sequence, tokens: int) -> int:
        assert sequence.sender
        return self.flow.links.claim(sequence.sender.link, tokens)

    def _on_issued(self, sequence: Sequence, work: m.Work, step: InflightStep[Sequence]) -> None:
        assert sequence.sender and sequence.sender.next == work.start
        self._send(step, sequence, len(work.tokens))

    def _on_commit(self, sequence: Sequence, chunk: Chunk) -> None:
        self.counters["fetches_committed"] += 1
        self.counters["fetched_tokens"] += chunk.end - chunk.start
        self._events.append(chunk.committed(sequence.request))

    def _on_transfer_failed(self, sequence: Sequence, event: m.Closed) -> None:
        self._drop(sequence, event)

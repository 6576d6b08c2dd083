"""The decode role.

    Open --> waiting --reserve prompt + headroom--> granted --commits--> generating --> finished
       `--> following a sibling --share its blocks--^   `--reads the prompt itself--^  `--> preempted

When a stream needs a block and there is none, the youngest request makes way. The oldest never does, and it
fits the pool by itself, so it always finishes.
"""

import math
from dataclasses import dataclass

from baton.common import messages as m
from baton.common.scheduler.core import Scheduler
from baton.common.scheduler.lanes import Line, by_age
from baton.common.scheduler.ledger import Chunk, Intake, Outlet
from baton.common.scheduler.state import Limits, Tenant


@dataclass(slots=True, eq=False, kw_only=True)
class Stream(Tenant):
    opened: m.Open
    last_position: int  # of the last token that it may generate
    compiling: bool  # its grammar


class DecodeScheduler(Scheduler[Stream]):
    sends_counted_as = "fetches"

    def __init__(self, layout: m.Layout, limits: Limits) -> None:
        stages = len(layout.shards) // layout.tp
        self._lookahead = limits.lookahead and len(layout.shards) == 1
        super().__init__(layout, limits, depth=stages + self._lookahead)
        self._grants: dict[Stream, int] = {}  # blocks pinned by requests that wait for prefill
        self._starved: Line[Stream] = by_age()
        self._followers: dict[int, list[Stream]] = {}

    def _request(self, command: m.Command) -> None:
        if isinstance(command, m.Open):
            self._open(command)
            return
        assert isinstance(command, m.Regrant | m.Supply), f"decode got {type(command).__name__}"
        stream = self._tenants.get(command.request)
        if stream is None:
            return  # its last event is on the way to the router
        if isinstance(command, m.Regrant):
            self._close_transfers(stream)
            stream.attempt = command.attempt
            if stream.intake:
                stream.alone = command.alone
            self._grant(stream, bool(stream.intake) and self._needs_prefill(stream, stream.cursor, command.local))
        elif stream.intake and stream.attempt == command.attempt:
            stream.outlet = Outlet(stream.request, stream.attempt, command.to, command.start, command.end)
            self._wake(stream)

    def letter(self, letter: m.Letter, now: float) -> None:
        if not isinstance(letter, m.Prepared):
            super().letter(letter, now)
        elif (stream := self._tenants.get(letter.request)) and stream.opened.attempt == letter.attempt:
            stream.compiling = False
            self._wake(stream)

    # Admission

    def _open(self, command: m.Open) -> None:
        stream = Stream(
            command.request,
            command.attempt,
            list(command.tokens),
            True,
            command.scores,
            len(command.tokens) if command.reuse is None else command.reuse,
            command.alone,
            opened=command,
            last_position=command.prompt_length + command.sampling.max_tokens - 1,
            compiling=command.sampling.grammar is not None,
        )
        self._enter(stream)
        parent = self._parent(stream)
        if parent and parent.done < stream.prompt_end:
            self._waiting.discard(stream)
            self._followers.setdefault(parent.request, []).append(stream)

    def _parent(self, stream: Stream) -> Stream | None:
        return None if stream.opened.parent is None else self._tenants.get(stream.opened.parent)

    def _let_followers_in(self, parent: Stream) -> None:
        for follower in self._followers.pop(parent.request, ()):
            if not follower.closed:
                self._waiting.add(follower)

    def _needs_prefill(self, stream: Stream, start: int, local: bool) -> bool:
        return not local and stream.prompt_end - start > self.limits.local_tokens

    def _admit(self) -> None:
        self._feed_starved()
        while self._waiting and not self._starved and self._reserve(self._waiting.first):
            pass

    def _reserve(self, stream: Stream) -> bool:
        page_size = self.limits.page_size
        parent = self._parent(stream)
        if parent and (parent not in self._holders or parent.done < stream.prompt_end):
            parent = None
        shared = parent.blocks[: stream.prompt_end // page_size] if parent else self._cached_blocks(stream)
        remote = not parent and self._needs_prefill(stream, len(shared) * page_size, stream.opened.local)
        tokens = min(len(stream.tokens) + self.limits.headroom_tokens, stream.last_position)
        if remote and self._grants:
            # A queue at prefill must not pin the memory that running streams and short prompts need.
            pinned = sum(self._grants.values()) + self._blocks_for(tokens) - len(shared)
            if len(self._grants) >= self.limits.max_grants or pinned > self.limits.blocks // 2:
                return False
        # A block to spare for each running stream keeps a newcomer from being preempted at once.
        if not self._hold(stream, tokens, shared, spare=len(self._holders)):
            return False
        opened = stream.opened
        self._chores.begins[stream.request] = m.Begin(
            stream.request, opened.attempt, opened.tokens, opened.prompt_length, opened.sampling, opened.choice
        )
        if parent and stream.cursor < stream.prompt_end:
            copy = m.Copy(parent.blocks[len(shared)], stream.blocks[len(shared)], stream.prompt_end - stream.cursor)
            self._chores.name(parent)
            self._chores.name(stream)
            self._chores.copies.append((stream, copy))
            stream.cursor = stream.prompt_end
        if remote:
            self._grants[stream] = len(stream.blocks) - len(shared)
        self._grant(stream, remote)
        return True

    def _grant(self, stream: Stream, remote: bool) -> None:
        if remote:
            stream.intake = Intake(stream.attempt, stream.cursor, stream.prompt_end, self.layout.shards)
        elif stream.intake and stream.done == stream.intake.end:
            stream.intake = None
        self._events.append(m.Granted(stream.request, stream.attempt, stream.cursor, remote))
        self._settle_grant(stream)
        self._wake(stream)

    def _settle_grant(self, stream: Stream) -> None:
        if stream in self._grants and (stream.closed or not stream.intake):
            del self._grants[stream]
            self._close_transfers(stream)
            self._may_admit = True

    # Memory

    def _has_room(self, tenant: Stream, end: int) -> bool:
        if end <= len(tenant.blocks) * self.limits.page_size:
            return True
        if not self._starved and self.pool.take(tenant, 1):
            return True
        self._starved.add(tenant)
        self._may_admit = True
        return False

    def _feed_starved(self) -> None:
        while self._starved:
            stream = self._starved.first
            if self.pool.take(stream, 1):
                self._starved.discard(stream)
                self._wake(stream)
                continue
            youngest = max(self._holders, key=lambda holder: (holder.closed, holder.request))
            if youngest.closed or youngest is stream:
                return  # blocks are about to come back, or the older streams go first
            self.counters["preemptions"] += 1
            self._drop(youngest, "preempted")

    def _drop(self, tenant: Stream, cause: m.Cause | None = None, detail: str = "", shrunk: bool = False) -> None:
        if tenant.closed:
            return
        if tenant in self._holders:
            self._chores.begins.pop(tenant.request, None)
            self._chores.ends.append(tenant.request)
        super()._drop(tenant, cause, detail, shrunk)
        self._starved.discard(tenant)
        self._settle_grant(tenant)
        self._let_followers_in(tenant)

    # Progress

    def _wake(self, tenant: Stream) -> None:
        if tenant.outlet or not (tenant.compiling or (self._starved and tenant in self._starved)):
            super()._wake(tenant)

    def _issued_work(self, tenant: Stream, work: m.Work) -> None:
        if work.sample:
            if not self._lookahead or tenant.alone or tenant.cursor == tenant.last_position:
                return
            if tenant.opened.sampling.reads_history:
                return
            tenant.tokens.append(m.FEED)
        self._wake(tenant)

    def _committed(self, tenant: Stream, chunk: Chunk) -> None:
        where = chunk.start, chunk.end, chunk.source
        self._commit(tenant, m.Committed(tenant.request, chunk.attempt, *where, chunk.scores, chunk.spans))
        self._settle_grant(tenant)

    def _commit(self, stream: Stream, commit: m.Committed) -> None:
        if not all(math.isfinite(score.value) for score in commit.scores):
            self._drop(stream, "invalid", "The model's logits were not finite.")
            return
        self.counters["chunks_committed"] += 1
        self._events.append(commit)

    def _ran(self, tenant: Stream, work: m.Work, spans: m.Spans, sample: m.Sample | None, scores: m.Scores) -> None:
        if work.start < tenant.prompt_end:
            # A chunk that never left its pipeline opens, commits and is released in one go.
            self.counters.update(("chunks_issued", "chunks_released"))
            where = work.start, min(tenant.done, tenant.prompt_end), self.layout.pipeline
            self._commit(tenant, m.Committed(tenant.request, tenant.attempt, *where, scores, spans))
        if sample is None or tenant.closed:
            return
        if tenant.request in self._followers:
            # Now, while the blocks are still held: this token may be the parent's last.
            self._let_followers_in(tenant)
            self._admit()
        if not tenant.closed:
            self._sampled(tenant, sample)

    def _sampled(self, stream: Stream, sample: m.Sample) -> None:
        if sample.error is not None:
            self._drop(stream, "invalid", sample.error)
            return
        position = stream.done
        stream.tokens[position : position + 1] = [sample.token]
        stream.alone = False
        finish: m.Finish | None = None
        if sample.token in stream.opened.sampling.stop_token_ids:
            finish = "stop"
        elif position == stream.last_position:
            finish = "length"
        self._events.append(m.Generated(stream.request, stream.attempt, sample.token, sample.logprob, finish))
        if finish:
            self._drop(stream)
        else:
            self._wake(stream)

    def _transfer_failed(self, tenant: Stream, detail: str) -> None:
        self._close_transfers(tenant)
        self._events.append(m.Closed(tenant.request, tenant.attempt, "transfer", detail))

"""One rank of one stage. It decides nothing: it runs numbered steps in order and passes each one on.

A step reaches a stage together with its activations, so a stage never waits inside a step for the one before.
A step that raised travels on with its error, and the stages after it do only its bookkeeping. The scheduler ends its
requests when it returns, but their later steps are already under way. Those send no state.
"""

import logging
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from baton.common import messages as m
from baton.common.payload import Payload
from baton.common.stage.model import Forward, Model
from baton.common.stage.routed import RoutedExperts, with_routed_experts
from baton.common.stage.tiers import ShardTiers
from baton.common.tiers.store import Store
from baton.common.tokens import unpack
from baton.common.transfer.routes import Overlap, overlap_for, routes

log = logging.getLogger(__name__)

Post = Callable[[m.Shard, m.StageMessage, Payload | None], None]


class _Outgoing(NamedTuple):
    """A piece that this shard must send."""

    send: m.Send
    receiver: m.Shard
    overlap: Overlap


class StageLostError(Exception):
    """This process can no longer be trusted, and its pipeline must be replaced."""


class Stage:
    def __init__(
        self,
        layout: m.Layout,
        index: int,
        model: Model,
        post: Post,
        close_link: Callable[[m.Shard], None],
        clock: Callable[[], float],
        stores: Mapping[m.TierName, Store] | None = None,
    ) -> None:
        """`post` must be safe on any thread when the message is `Prepared` or `TierDone`."""
        self.model = model
        self.staged: dict[int, tuple[m.Piece, Payload]] = {}  # bounded by the loans that its scheduler has made
        self._layout = layout
        self._index = index
        self._shard = layout.shards[index]
        self._head = layout.shards[0]
        is_last_stage = index // layout.tp == layout.stages - 1
        self._next = None if is_last_stage else layout.shards[index + layout.tp]
        self._routes = partial(routes, layout, index)
        self._post = post
        self._close_link = close_link
        self._open_loans = m.OpenLoans()
        self._spoiled: set[int] = set()  # the requests of failed steps, until they end
        self._routed_experts = RoutedExperts(model)
        self._clock = clock
        self.tiers = ShardTiers(stores or {}, model, lambda answer: post(self._head, answer, None), clock)
        self._tickets = 0
        self._steps = 0
        self._unsettled: deque[tuple[m.Relay, float, Forward]] = deque()

    def receive(self, piece: m.Piece, kv: Payload | None) -> None:
        """Keep a piece in staging until the scheduler says where it goes, or that it goes nowhere."""
        if (piece.target, piece.epoch) != (self._layout.pipeline, self._layout.epoch):
            log.debug("dropped a piece for %s epoch %d", piece.target, piece.epoch)
            return
        self._tickets += 1
        ticket = m.Ticket(self._index, self._tickets)
        if kv is None or piece.loan not in self._open_loans:
            self._post(self._head, m.Arrived(ticket, piece, "empty"), None)
            return
        intact = piece.fingerprint == self.model.fingerprint and piece.checksum == self.model.checksum(kv)
        self.staged[ticket.number] = piece, kv
        self._post(self._head, m.Arrived(ticket, piece, "intact" if intact else "corrupt"), None)

    def run(self, relay: m.Relay, hidden: Payload | None) -> None:
        step = relay.step
        error = relay.error
        sent_bytes = relay.sent_bytes
        self._steps += 1
        if step.number != self._steps:  # this step would read KV that the lost one never wrote
            raise StageLostError(f"step {self._steps} never reached {self._shard.name}")
        began = self._clock()
        forward = Forward()
        routed: tuple[m.Routed, ...] = ()
        pieces = self._bookkeep(step)
        unsent = deque(_Outgoing(send, *route) for send in step.sends for route in self._routes(send.to))
        if step.tier_work:
            try:
                self.tiers.run(step.tier_work)
            except Exception as raised:
                error = self._recover(step, raised)
        if error is None:
            try:
                for write, piece, kv in pieces:
                    self.model.write_kv(write.extents, overlap_for(self._shard, piece.layers, piece.heads), kv)
                if step.works:
                    forward = self.model.forward(step.works, hidden)
                    routed = self._routed_experts.after_step(forward.real_works or step.works, relay.routed)
                for copy in step.copies:
                    self.model.copy(copy)
                if unsent:
                    spans = (*relay.spans, (began, self._clock())) if step.works else ()
                    sent_bytes += self._send(unsent, _logprobs_by_request(step.works, forward), spans)
            except Exception as raised:
                forward, routed = Forward(), ()
                error = self._recover(step, raised)
        if error:
            self._spoiled.update(step.touched, (work.request for work in step.works))
        for outgoing in unsent:
            self._send_empty(outgoing)
        if self._next:
            spans = (*relay.spans, (began, self._clock()))
            self._post(self._next, m.Relay(step, error, spans, sent_bytes, routed), forward.hidden)
        else:
            self._unsettled.append((m.Relay(step, error, relay.spans, sent_bytes, routed), began, forward))

    @property
    def unsettled(self) -> int:
        """Steps that the last stage has launched and not yet answered. A GPU may still be working on them."""
        return len(self._unsettled)

    @property
    def is_ready(self) -> bool:
        """Whether `settle` would not have to wait."""
        return self._unsettled[0][2].is_ready()

    def settle(self) -> None:
        """Wait for the oldest launched step, and answer the scheduler."""
        relay, began, forward = self._unsettled.popleft()
        error = relay.error
        samples: tuple[m.Sample, ...] = ()
        try:
            samples = tuple(forward.samples())
            if relay.routed:
                samples = with_routed_experts(samples, relay.routed)
        except Exception as raised:
            error = self._recover(relay.step, raised)
        done = m.StepDone(
            number=relay.step.number,
            rank=self._index % self._layout.tp,
            error=error,
            spans=(*relay.spans, (began, self._clock())),
            sent_bytes=relay.sent_bytes,
            samples=samples,
            prompt_logprobs=forward.prompt_logprobs,
        )
        self._post(self._head, done, None)

    def _recover(self, step: m.Step, raised: Exception) -> m.StepError:
        """Returns the error for the scheduler, or raises if this process cannot go on."""
        error = f"{type(raised).__name__} on {self._shard.name}: {raised}"
        log.warning("step %d failed: %s", step.number, error)
        # A TP rank that left a step early has left the others inside a collective.
        if self._layout.tp > 1 or not self.model.recover(raised):
            raise StageLostError(error) from raised
        return m.StepError(error, self.model.is_out_of_memory(raised))

    def _bookkeep(self, step: m.Step) -> list[tuple[m.Write, m.Piece, Payload]]:
        """The part that happens even in a failed step. Returns the pieces to write, which have left staging."""
        for request in step.ends:
            self.model.end(request)
            self._routed_experts.end(request)
            self._spoiled.discard(request)
        for begin in unpack(step.begins):
            prepared = m.Prepared(begin.request, begin.attempt)
            self.model.begin(begin, partial(self._post, self._head, prepared, None))
            if self._index % self._layout.tp == 0:
                self._routed_experts.begin(begin)
        if step.works:  # a later step is already on its way, and brings only the blocks after these
            self.model.extend_tables(step.works)
        for ticket in step.discards:
            if ticket.shard == self._index:
                self.staged.pop(ticket.number, None)
        pieces = [
            (write, *self.staged.pop(ticket.number))
            for write in step.writes
            for ticket in write.tickets
            if ticket.shard == self._index
        ]
        if step.open_loans is not None:
            self._open_loans = step.open_loans
            self.staged = {number: each for number, each in self.staged.items() if each[0].loan in self._open_loans}
        for peer in step.closed_links:
            for shard in peer.shards:
                self._close_link(shard)
        return pieces

    def _send(self, unsent: deque[_Outgoing], prompt_logprobs: dict[int, m.Logprobs], spans: m.Spans) -> int:
        """Takes each piece off `unsent` once it has been posted. Returns the bytes."""
        sent_bytes = 0
        while unsent:
            send, receiver, overlap = unsent[0]
            if send.request in self._spoiled:
                self._send_empty(unsent.popleft())
                continue
            kv = self.model.read_kv(send.extents, overlap)
            logprobs = prompt_logprobs.pop(send.request, ())  # one copy is enough: a chunk commits with all its pieces
            self._post(receiver, self._header(unsent[0], self.model.checksum(kv), logprobs, spans), kv)
            unsent.popleft()
            sent_bytes += kv.nbytes
        return sent_bytes

    def _send_empty(self, outgoing: _Outgoing) -> None:
        """There is no good state to send, but the receiver must still repay the loan."""
        self._post(outgoing.receiver, self._header(outgoing, checksum=0), None)

    def _header(self, outgoing: _Outgoing, checksum: int, logprobs: m.Logprobs = (), spans: m.Spans = ()) -> m.Piece:
        send = outgoing.send
        return m.Piece(
            source=self._layout.pipeline,
            target=send.to.pipeline,
            epoch=send.to.epoch,
            fingerprint=self.model.fingerprint,
            request=send.request,
            attempt=send.attempt,
            tokens=(send.start, send.end),
            layers=outgoing.overlap.layers,
            heads=outgoing.overlap.heads,
            checksum=checksum,
            loan=send.loan,
            offset=send.offset,
            nbytes=send.nbytes,
            is_point=send.is_point,
            prompt_logprobs=logprobs,
            spans=spans,
        )


def _logprobs_by_request(works: Sequence[m.Work], forward: Forward) -> dict[int, m.Logprobs]:
    if not forward.prompt_logprobs:  # only the last stage has them
        return {}
    requests = [work.request for work in works if work.targets]
    return dict(zip(requests, forward.prompt_logprobs, strict=True))

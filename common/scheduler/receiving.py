"""A RECEIVING sequence's pieces, from staging to the step that writes them. `ledger.py` decides which are wanted."""

from collections import Counter
from typing import Generic

from baton.common import messages as m
from baton.common.retention import Paging
from baton.common.scheduler.cache import PrefixCache
from baton.common.scheduler.inflight import InflightStep
from baton.common.scheduler.ledger import Chunk, KvReceiver
from baton.common.scheduler.sequence import Phase, S


class Receiving(Generic[S]):
    """Each `step` is the next one that runs no tokens."""

    def __init__(self, layout: m.Layout, paging: Paging, cache: PrefixCache, counters: Counter[str]) -> None:
        self._shards = layout.shards
        self._paging = paging
        self._cache = cache
        self._counters = counters

    def expect(self, sequence: S, end: int) -> None:
        """What it lacks to go on from `end` will come from another pipeline. Chunks that are being written commit."""
        rows = sequence.rows_end, end
        points = (sequence.cursor, end) if self._paging.has_points else (end, end)
        sequence.phase = Phase.RECEIVING
        sequence.receiver = KvReceiver(sequence.attempt, rows, points, self._shards)

    def take_piece(self, step: InflightStep[S], sequence: S | None, arrival: m.Arrived) -> m.Closed | None:
        """Keep it for its chunk, or have the step discard it. Returns an event if the transfer has failed."""
        ticket, piece = arrival.ticket, arrival.piece
        if not sequence or not sequence.receiver or not sequence.receiver.wants(ticket, piece):
            self._counters["pieces_dropped"] += 1
            step.discards.append(ticket)
        elif arrival.state == "empty":
            # The sender's step failed, which ends the attempt. Its staged pieces would hold up the whole link.
            self._counters["pieces_dropped"] += 1
            step.discards += [ticket, *sequence.receiver.abandon()]
        elif arrival.state == "corrupt":
            self._counters["pieces_corrupt"] += 1
            step.discards.append(ticket)
            return m.Closed(sequence.request, sequence.attempt, "transfer", f"a piece from {piece.source} was corrupt")
        else:
            sequence.receiver.accept(ticket, piece)
        return None

    def write_chunks(self, step: InflightStep[S], sequence: S, spare_pages: int) -> None:
        """Those that are whole and next in order. The sequence's positions move now, so none is expected again."""
        receiver, tables = sequence.receiver, sequence.tables
        assert receiver
        while chunk := receiver.take_rows(tables.rows_reach):  # only a donor can lack the room for one
            sequence.stored = chunk.end
            if not self._paging.has_points:
                sequence.cursor = chunk.end
            _write(step, sequence, chunk, tables.chunk(chunk.start, chunk.end))
        last_point_has_committed = sequence.cursor == sequence.done  # its windows have room for one more
        if last_point_has_committed and (chunk := receiver.take_point()):
            sequence.cursor = chunk.end
            tables.make_room_for_point(chunk.start, chunk.end)
            _write(step, sequence, chunk, tables.point(chunk.start, chunk.end))
            self._cache.save_at(step, sequence, chunk.end, spare_pages)


def _write(step: InflightStep[S], sequence: S, chunk: Chunk, extents: tuple[m.Extent, ...]) -> None:
    step.reference(sequence)
    step.writes.append((sequence, chunk, m.Write(chunk.tickets, extents)))

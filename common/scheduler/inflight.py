"""A step, from when the scheduler begins to plan it until every stage has carried it out."""

from dataclasses import dataclass, field
from typing import Generic

from baton.common import messages as m
from baton.common.scheduler.ledger import Chunk
from baton.common.scheduler.lender import Account
from baton.common.scheduler.links import Link, OpenChunk
from baton.common.scheduler.sequence import S
from baton.common.tokens import pack


@dataclass(frozen=True, slots=True)
class PendingCopy:
    copy: m.Copy
    blocks: list[int]  # the end of it that is in no table, which is released when it returns
    points: range = range(0)  # of a snapshot for the cache: the positions that it can go on from


@dataclass(slots=True)
class InflightStep(Generic[S]):
    """A forward step has `works`. A bookkeeping step has none, and runs no token."""

    referenced: list[S] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    begins: dict[int, m.Open] = field(default_factory=dict)
    discards: list[m.Ticket] = field(default_factory=list)
    tier_work: m.TierWork | None = None
    writes: list[tuple[S, Chunk, m.Write]] = field(default_factory=list)
    copies: list[tuple[S, PendingCopy]] = field(default_factory=list)
    works: list[tuple[S, m.Work]] = field(default_factory=list)
    sends: list[tuple[OpenChunk, m.Send]] = field(default_factory=list)
    closed_links: list[Link] = field(default_factory=list)
    closed_loans: list[Account] = field(default_factory=list)
    open_loans: m.OpenLoans | None = None
    replies: list[m.StepDone] = field(default_factory=list)  # one from each rank of the last stage
    is_ahead: bool = False  # a work of it goes on from the oldest forward step in flight

    @property
    def reply(self) -> m.StepDone:
        """That of rank 0, which has the samples."""
        return min(self.replies, key=lambda reply: reply.rank)

    @property
    def error(self) -> m.StepError | None:
        return next((reply.error for reply in self.replies if reply.error), None)

    @property
    def empty(self) -> bool:
        of_links = self.discards or self.closed_links or self.closed_loans
        return not (self.referenced or self.ends or self.begins or self.tier_work or of_links)

    @property
    def tokens(self) -> int:
        return sum([len(work.tokens) for _, work in self.works])

    def reference(self, sequence: S) -> None:
        """Keep the sequence's blocks held until this step has returned."""
        sequence.references += 1
        sequence.unreturned += 1
        self.referenced.append(sequence)

    def leave_out_closed(self) -> None:
        """For a step that has been held. The stages may have forgotten those requests by now."""
        self.works = [(sequence, work) for sequence, work in self.works if not sequence.closed]

    def message(self, number: int) -> m.Step:
        touched = () if self.works else {sequence.request: None for sequence in self.referenced if not sequence.closed}
        return m.Step(
            number=number,
            ends=tuple(self.ends),
            begins=tuple(pack(self.begins.values())),
            discards=tuple(self.discards),
            tier_work=self.tier_work,
            writes=tuple([write for _, _, write in self.writes]),
            copies=tuple([pending.copy for _, pending in self.copies]),
            works=tuple([work for _, work in self.works]),
            sends=tuple([send for _, send in self.sends]),
            closed_links=tuple([link.to for link in self.closed_links]),
            open_loans=self.open_loans,
            touched=tuple(touched),
        )

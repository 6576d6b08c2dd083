"""The scheduler's part in lookahead: a sequence's next work is planned before its last one has returned.

That work begins with FEED, and starts where the sequence would be if all its draft were accepted. It really starts
earlier by a *lag*: one for each draft token that was rejected, and one more if a grammar mask was late. So the work
planned ahead is always the one that would have been planned afterwards, and none is ever undone, which a snapshot
could not do.

With one stage, the device has the token and the lag, so the work is launched at once: see `common/stage/feed.py`. With
more, they are on the last stage. The step is then held until its reply comes, and leaves before that reply is acted on.

A sequence has at most one work ahead, since only the oldest step in flight is followed.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from baton.common import messages as m
from baton.common.scheduler.inflight import InflightStep
from baton.decode.sequence import DecodeSequence


def may_follow(sequence: DecodeSequence, work: m.Work) -> bool:
    """Whether the sequence may get a work after this one, which is in flight."""
    if not work.sample or sequence.closed or sequence.isolated or len(sequence.tokens) > work.known_end:
        return False
    if work.drafted and work.end >= sequence.tables.reach:  # nobody is preempted for a block that only a draft needs
        return False
    return work.end < sequence.last_position


def follow(sequence: DecodeSequence, work: m.Work) -> None:
    """Give it a stand-in for each token that the work may draw."""
    sequence.tokens.replace_from(work.known_end, [m.FEED] * (1 + work.drafted))
    sequence.cursor = work.end
    may_be_late = sequence.opened.sampling.grammar is not None
    sequence.slack = work.drafted + may_be_late


def fill_in(
    step: InflightStep[DecodeSequence], samples: Sequence[m.Sample], after: InflightStep[DecodeSequence] | None
) -> None:
    """The step has returned. Put its tokens in the place of their stand-ins, also in the step planned `after` it."""
    sampling = [(sequence, work) for sequence, work in step.works if work.sample]
    for (sequence, work), sample in zip(sampling, samples, strict=True):
        if not sequence.closed:
            has_work_ahead = sequence.cursor > work.end
            sequence.tokens.replace_from(work.known_end, sample.tokens)
            sequence.cursor = len(sequence.tokens) - 1 + has_work_ahead
            sequence.draft = sample.draft
    if after is None:
        return
    for index, (sequence, work) in enumerate(after.works):
        if work.tokens[0] == m.FEED and not sequence.closed:
            start = sequence.cursor - 1
            tokens = [sequence.tokens[start], *work.draft]
            after.works[index] = sequence, replace(work, start=start, tokens=tokens, slack=0)

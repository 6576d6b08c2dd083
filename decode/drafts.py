"""The scheduler's part in speculation: drafts fill the room that a planned step leaves.

A draft lies beyond its sequence's cursor, in blocks that only that sequence holds. So nothing is rolled back when it
is rejected: the next work writes over its rows, and a snapshot takes in a token only once it is accepted.
"""

from collections.abc import Callable

from msgspec.structs import replace

from baton.common.scheduler.inflight import InflightStep
from baton.common.scheduler.limits import Limits
from baton.decode.sequence import DecodeSequence


def add_drafts(
    step: InflightStep[DecodeSequence],
    spare_tokens: int,
    limits: Limits,
    grow_if_spare: Callable[[DecodeSequence, int], None],
) -> None:
    """Add each sequence's draft to its work, and hold the blocks that its next draft may need."""
    spare_rows = min(spare_tokens, limits.sampled_rows - sum(work.sample for _, work in step.works))
    for index, (sequence, work) in enumerate(step.works):
        if not work.sample:
            continue
        # With lookahead, a draft may be older than the work before this one, and so may its room.
        held = sequence.tables.reach
        room = min(sequence.last_position, held) - sequence.cursor
        draft, sequence.draft = sequence.draft[: max(min(spare_rows, room), 0)], ()
        spare_rows -= len(draft)
        end = sequence.cursor + len(draft)
        # If all of this draft is accepted, the next one begins after the token at `end`. The last token never runs.
        reach = min(end + 1 + limits.draft_tokens, sequence.last_position)
        if reach > held:
            grow_if_spare(sequence, reach)
            reach = min(reach, sequence.tables.reach)
        extended = replace(
            work,
            tokens=[*work.tokens, *draft],
            new_blocks=work.new_blocks + sequence.tables.for_stages(reach),
            drafted=len(draft),
            draft_room=max(reach - end - 1, 0),
        )
        step.works[index] = sequence, extended

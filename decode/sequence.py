"""A request as a decode pipeline's scheduler sees it."""

from dataclasses import dataclass

from baton.common import messages as m
from baton.common.scheduler.sequence import Phase, Sequence


@dataclass(slots=True, eq=False, kw_only=True)
class DecodeSequence(Sequence):
    opened: m.Open
    last_position: int  # of the last token that it may generate in this stay
    masks_awaited: int  # from the sampler; -1 if a `Prepared` has overtaken the late sample that it answers
    draft: tuple[int, ...] = ()  # a guess at what follows `tokens`
    slack: int = 0  # for its next work, if `tokens` ends in stand-ins

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.cursor

    @property
    def runnable(self) -> bool:
        return self.phase is Phase.RUNNING and self.unread > 0 and self.masks_awaited <= 0

    @property
    def generating(self) -> bool:
        return self.unread == 1

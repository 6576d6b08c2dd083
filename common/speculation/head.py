"""Drafts from the model's hidden states. A head's row at position i reads those at i, and the token at i + 1.

So the last entry of a block depends on the first token of the next. `Limits.key_overlap` puts that token into the
block's key in the prefix cache, and no hidden state has to outlive its step.
"""

from collections.abc import Sequence

from torch import Tensor

from baton.common.batching.upload import upload
from baton.common.speculation.draft_model import DraftModel
from baton.common.speculation.drafter import Progress


class HeadDrafter(DraftModel):
    def _states_from(self, tapped: Tensor) -> Tensor:
        """`tapped` may be overwritten."""
        raise NotImplementedError

    def _settled_tokens(self, progress: Progress) -> list[int]:
        return [*progress.tokens[1:], progress.following]

    def _settled_states(self, progress: Sequence[Progress], taps: Tensor | None) -> Tensor:
        assert taps is not None
        rows = [each.first_row + offset for each in progress for offset in range(len(each.tokens))]
        return self._states_from(taps[upload(rows, taps.device)])

"""Weights that a trainer broadcasts, bucket by bucket. Once all have come, they are a checkpoint like any other."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from baton.common.checkpoints.config import tensor_name, text_tensors_among
from baton.common.checkpoints.files import HEAD
from baton.common.checkpoints.pinned import PinnedCheckpoint, with_digests
from baton.common.checkpoints.store_format import ALIGNMENT, RECEIVED_START, round_up
from baton.common.checkpoints.stored import Stored
from baton.common.checkpoints.successor import check_finite
from baton.common.checkpoints.tensors import ROPE_BUFFERS, check_tensor, expected_tensors, matched_tensors
from baton.common.errors import UserError
from baton.common.models.stacks import names_in_stack

Bucket = Sequence[tuple[str, str, tuple[int, ...]]]
"""The name, the type as safetensors spells it, and the shape of each tensor."""

_SOURCE = Path("the trainer's update")  # stands for each host's store, and appears in messages
_ITEM_BYTES = {"I64": 8, "F32": 4, "I32": 4, "F16": 2, "BF16": 2, "F8_E4M3": 1, "I8": 1, "U8": 1}


def sizes_of(bucket: Bucket) -> list[int]:
    return [_ITEM_BYTES[dtype] * math.prod(shape) for _, dtype, shape in bucket]


class Arrival:
    """The tensors of one update so far, and where each lies in the store that is being filled."""

    def __init__(self, serving: PinnedCheckpoint) -> None:
        self.tensors: dict[str, Stored] = {}  # by the trainer's names
        self.end = RECEIVED_START
        self._config = serving.config
        self._expected = expected_tensors(serving.config)
        self.missing = {name for name, each in self._expected.items() if not each.optional}

    def add(self, bucket: Bucket) -> list[int | None]:
        """The offset of each tensor, or None if the model has no use for it. After a UserError, discard the whole."""
        offsets: list[int | None] = []
        for (key, dtype, shape), nbytes in zip(bucket, sizes_of(bucket), strict=True):
            stored = Stored(_SOURCE, dtype, shape, self.end, nbytes)
            if not self._take(key, stored):
                offsets.append(None)
                continue
            if self.tensors.setdefault(key, stored) is not stored:
                raise UserError(f"The bucket names the tensor {key} twice.")
            offsets.append(self.end)
            self.end += round_up(nbytes, ALIGNMENT)
        return offsets

    def _take(self, key: str, stored: Stored) -> bool:
        """Checks what one tensor can show. A layer's stacks of experts tell their layout only together."""
        family, form = self._config.family, self._config.format
        name = tensor_name(key, family)
        if name is None or name.endswith(ROPE_BUFFERS) or (name == HEAD and self._config.tied):
            return False
        parts = {form.tensor_name(each): part for each, part in text_tensors_among({key: stored}, family).items()}
        if all(each not in self._expected and form.can_skip(each, part) for each, part in parts.items()):
            return False
        for each, part in parts.items():
            if each not in self._expected:
                raise UserError(f"The model has no tensor {key[:200]!r}; send them by their names in a checkpoint.")
            if not names_in_stack(name, family.stacks):
                check_tensor(self._expected[each], part)
        self.missing -= parts.keys()
        return True


def pin_received(serving: PinnedCheckpoint, arrival: Arrival, store: Path) -> PinnedCheckpoint:
    """On a host whose `store` has them all. Raises UserError. All else stays as it is served, the drafter too."""
    tensors = matched_tensors(arrival.tensors, serving.config, _SOURCE)
    tensors = with_digests(_at(store, tensors), "the trainer's weights", screens=True)
    check_finite(tensors, _SOURCE)
    return replace(serving, hub_id=None, tensors=_at(_SOURCE, tensors), stamps={}, received_end=arrival.end)


def within_store(checkpoint: PinnedCheckpoint, store: Path | None) -> PinnedCheckpoint:
    """For a stage on the host of that store. A checkpoint that has files stays as it is."""
    if not checkpoint.received_end:
        return checkpoint
    assert store, "only a store holds received weights"
    return replace(checkpoint, tensors=_at(store, checkpoint.tensors))


def _at(path: Path, tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    return {name: replace(stored, path=path) for name, stored in tensors.items()}

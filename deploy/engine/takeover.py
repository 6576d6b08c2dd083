"""How a new Ray driver takes over a cluster without a name from a frozen one.

Its stages end with the old driver. So the supervisor saves its state with the engine, as a named cluster's does in
Ray's head, and the next finds every pipeline lost and replaces it. Streams go on as after any other loss.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from baton.common.checkpoints.files import held_open
from baton.common.checkpoints.pinned import PinnedCheckpoint
from baton.deploy.cluster.registry import Registry
from baton.deploy.cluster.shares import Shares
from baton.deploy.cluster.state import State
from baton.deploy.engine.channel import Saved


class EnginesRegistry(Registry):
    def __init__(self, send: Callable[[Saved], None], saved: Mapping[str, bytes]) -> None:
        super().__init__("")
        self._send = send
        self._saved = saved  # by the last driver

    def _store(self, name: str, data: bytes, *, overwrite: bool) -> None:
        self._send(Saved(name, data))

    def _delete(self, name: str) -> None:
        self._send(Saved(name, None))

    def _fetch(self, name: str) -> bytes | None:
        return self._saved.get(name)


def hold_weights_again(state: State, stack: ExitStack) -> None:
    """Through the old driver's descriptors, since the files may have been deleted. So that must still be there."""
    for name, version in state.versions.items():
        state.versions[name] = replace(version, checkpoint=_held_again(version.checkpoint, stack))


def _held_again(checkpoint: PinnedCheckpoint, stack: ExitStack) -> PinnedCheckpoint:
    theirs = {stored.held for stored in checkpoint.tensors.values() if stored.held}
    ours = {path: stack.enter_context(held_open(path)) for path in theirs}
    tensors = {name: replace(each, held=each.held and ours[each.held]) for name, each in checkpoint.tensors.items()}
    return replace(checkpoint, tensors=tensors, draft=checkpoint.draft and _held_again(checkpoint.draft, stack))


def move_scratch(state: State, scratch: Path) -> None:
    """The plans stay, so that every request that was accepted still fits."""
    plans = state.shares.plans
    state.spec = replace(state.spec, scratch=scratch)
    state.shares = Shares(state.current.checkpoint.config, state.options, scratch)
    state.shares.plans = plans

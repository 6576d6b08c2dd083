"""A model as the router found it at start. Every stage, however late it starts, loads exactly this or nothing.

The small files travel with it. The weights stay on disk, and it holds digests of them,
against which `Stored` checks every byte that a stage reads.
"""

import fnmatch
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

import xxhash

from baton.common.checkpoints.config import read_config
from baton.common.checkpoints.draft import check_vocabulary, read_draft_config
from baton.common.checkpoints.files import INDEX, held_open, weight_files
from baton.common.checkpoints.formats.rounded import rounded_like, with_quantization
from baton.common.checkpoints.generation import GENERATION_CONFIG
from baton.common.checkpoints.mtp import read_mtp_config
from baton.common.checkpoints.progress import Progress
from baton.common.checkpoints.source import (
    CONFIG_FILES,
    TOKENIZER_FILES,
    VOCABULARY_FILES,
    is_folder,
    locate,
    locate_tokenizer,
)
from baton.common.checkpoints.stored import Stored
from baton.common.checkpoints.tensors import checked_tensors
from baton.common.errors import UserError
from baton.common.messages import PROTOCOL_VERSION
from baton.common.models.config import ModelConfig
from baton.common.options import ResolvedOptions

_READERS = 8  # enough to fill a network disk's bandwidth
_OTHER_VOCABULARIES = ["tokenizer.model.*"]  # transformers falls back on these


@dataclass(frozen=True)
class PinnedCheckpoint:
    folder: Path  # with no symbolic link in it
    hub_id: str | None  # if other hosts are to download it. The folder's name is then the commit.
    config: ModelConfig
    files: Mapping[str, bytes]  # configs, tokenizer and chat templates, by their names in the folder
    tensors: Mapping[str, Stored]
    stamps: Mapping[Path, tuple[int, int]]  # each file's size and time of change, from before anything was read
    draft: "PinnedCheckpoint | None" = None  # of the draft model or head
    has_own_tokenizer: bool = True  # and not that of --tokenizer
    received_end: int = 0  # if a trainer has sent the tensors, they lie in each host's store, up to this offset

    def fingerprint(self, options: ResolvedOptions) -> str:
        """Equal for two stages only if they can share KV. How the tensors are divided into files does not count.

        Nor does the generation config, whose EOS ids are in `config`. A rollout keeps the server's, and a restart on
        the same folder should find its cache.
        """
        long_rope = [rope.uses_long_factors(options.context_length) for rope in self.config.ropes]
        numbers = (options.dtype, options.kv_cache_dtype, options.arithmetic, options.enable_expert_parallel)
        arithmetic = (PROTOCOL_VERSION, self.config, numbers, any(long_rope))
        digest = xxhash.xxh3_128(repr(arithmetic).encode())
        for name in sorted(self.files.keys() - {GENERATION_CONFIG}):
            digest.update(repr((name, len(self.files[name]))).encode())
            digest.update(self.files[name])
        for name, stored in sorted(self.tensors.items()):
            digest.update(repr((name, stored.dtype, stored.shape)).encode())
            digest.update(stored.digests or b"")
        if self.draft:  # its KV travels with the model's
            digest.update(self.draft.fingerprint(options).encode())
        return digest.hexdigest()

    def weights_digest(self) -> str:
        """Unlike the fingerprint, it stays the same under other flags."""
        digest = xxhash.xxh3_64()
        for name, stored in sorted(self.tensors.items()):
            digest.update(name.encode() + (stored.digests or b""))
        return digest.hexdigest()

    def check_unchanged(self) -> None:
        """For those who read the folder during start-up: what they read belongs to this checkpoint."""
        if _stamps(self.folder) != self.stamps:
            raise UserError(f"{self.folder} changed while Baton was reading it; start again once it is complete.")

    @property
    def tokenizer_files(self) -> dict[str, bytes]:
        """With the chat templates."""
        return {name: content for name, content in self.files.items() if name not in CONFIG_FILES}

    def check_has_tokenizer(self) -> None:
        """Trainers often save none."""
        if not any(fnmatch.filter(self.files, pattern) for pattern in [*VOCABULARY_FILES, *_OTHER_VOCABULARIES]):
            raise UserError(f"{self.hub_id or self.folder} has no tokenizer; name one with --tokenizer.")

    def on_this_host(self, *, is_draft: bool = False) -> Self:
        """Each host keeps a hub model in a cache of its own, and downloads the same commit if that lacks it."""
        draft = self.draft and self.draft.on_this_host(is_draft=True)
        if self.hub_id is None:
            return replace(self, draft=draft)
        folder = locate(self.hub_id, self.folder.name, is_draft=is_draft)
        tensors = {name: replace(stored, path=folder / stored.path.name) for name, stored in self.tensors.items()}
        return replace(self, folder=folder, tensors=tensors, draft=draft)

    @contextmanager
    def with_weights_held(self) -> Iterator[Self]:
        """For stages on this host only. They can then load the weights even if the files are deleted or replaced."""
        if all(stored.held for stored in self.tensors.values()):  # a drafter that a rollout has taken over
            yield self
            return
        with ExitStack() as stack:
            paths = {stored.path for stored in self.tensors.values()}
            held = {path: stack.enter_context(held_open(path)) for path in paths}
            tensors = {name: replace(stored, held=held[stored.path]) for name, stored in self.tensors.items()}
            draft = self.draft and stack.enter_context(self.draft.with_weights_held())
            yield replace(self, hub_id=None, tensors=tensors, draft=draft)


def pin_checkpoint(
    model: str,
    revision: str | None = None,
    draft: str | None = None,
    draft_revision: str | None = None,
    *,
    mtp: bool = False,
    quantization: str | None = None,
    screens: bool = False,
) -> PinnedCheckpoint:
    """Finds the model and its drafter, checks them, and reads every byte of them.

    With `mtp`, the drafter is the multi-token-prediction layers of `draft`, or without one, of the model.
    With `screens`, each of the model's tensors says whether it is finite.
    """
    if quantization:  # a conflict is refused before the gigabytes are read
        with_quantization(read_config(locate(model, revision, weights=False)), quantization)
    if mtp and draft is None:
        folder = locate(model, revision, weights=False)
        read_mtp_config(read_config(folder), folder)  # refuses a model without them before its gigabytes are read
    checkpoint = _read(model, locate(model, revision), read_config, screens=screens)
    checkpoint = replace(checkpoint, config=with_quantization(checkpoint.config, quantization))
    if draft is not None:
        folder = locate(draft, draft_revision, is_draft=True)
        of_draft = _read(draft, folder, partial(read_draft_config, checkpoint.config, mtp=mtp))
    elif mtp:
        of_draft = pin_own_mtp(checkpoint)
    else:
        return checkpoint
    of_draft = replace(of_draft, config=rounded_like(checkpoint.config, of_draft.config))
    config = replace(checkpoint.config, draft=of_draft.config)
    check_vocabulary(config, checkpoint.files, of_draft.files)
    return replace(checkpoint, config=config, draft=of_draft)


def pin_own_mtp(checkpoint: PinnedCheckpoint) -> PinnedCheckpoint:
    """Its multi-token-prediction layers, as a drafter."""
    name = checkpoint.hub_id or str(checkpoint.folder)
    layers = _read(name, checkpoint.folder, partial(read_mtp_config, checkpoint.config))
    checkpoint.check_unchanged()
    return replace(layers, files={})


def _read(
    model: str, folder: Path, config_in: Callable[[Path], ModelConfig], *, screens: bool = False
) -> PinnedCheckpoint:
    folder = folder.resolve()
    try:
        stamps = _stamps(folder)
        config = config_in(folder)
        tensors = checked_tensors(folder, config)
        files = {str(path.relative_to(folder)): path.read_bytes() for path in _small_files(folder)}
        digested = with_digests(tensors, model, screens=screens)
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or folder}: {error.strerror}.") from None
    checkpoint = PinnedCheckpoint(
        folder=folder,
        hub_id=None if is_folder(model) else model,
        config=config,
        files=files,
        tensors=digested,
        stamps=stamps,
    )
    checkpoint.check_unchanged()
    return checkpoint


def with_digests(tensors: Mapping[str, Stored], model: str, *, screens: bool = False) -> dict[str, Stored]:
    progress = Progress(f"Checking {model}", sum(each.nbytes for each in tensors.values()))
    digested, nbytes = dict(tensors), 0
    in_file_order = sorted(tensors, key=lambda name: (str(tensors[name].path), tensors[name].offset))
    with ThreadPoolExecutor(_READERS) as readers:
        results = readers.map(lambda name: tensors[name].with_digests(screens=screens), in_file_order)
        for name, stored in zip(in_file_order, results, strict=True):
            digested[name] = stored
            nbytes += stored.nbytes
            progress.reach(nbytes)
    return digested


def with_tokenizer(checkpoint: PinnedCheckpoint, name: str) -> PinnedCheckpoint:
    """The same model, with the tokenizer and chat templates of another folder or hub id."""
    folder = locate_tokenizer(name)
    try:
        theirs = {str(path.relative_to(folder)): path.read_bytes() for path in _small_files(folder)}
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or folder}: {error.strerror}.") from None
    files = {file: content for file, content in checkpoint.files.items() if file in CONFIG_FILES}
    files |= {file: content for file, content in theirs.items() if file not in CONFIG_FILES}
    return replace(checkpoint, files=files, has_own_tokenizer=False)


def _small_files(folder: Path) -> list[Path]:
    patterns = [*CONFIG_FILES, *TOKENIZER_FILES, *_OTHER_VOCABULARIES]
    return [path for pattern in patterns for path in folder.glob(pattern) if path.is_file()]


def _stamps(folder: Path) -> dict[Path, tuple[int, int]]:
    stamps = {}
    for path in [*_small_files(folder), folder / INDEX, *(folder / name for name in weight_files(folder))]:
        if path.is_file():
            status = path.stat()
            stamps[path] = (status.st_size, status.st_mtime_ns)
    return stamps

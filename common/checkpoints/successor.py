"""Whether a checkpoint can take over from the one that is being served."""

import json
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path

from baton.common.checkpoints.config import read_config
from baton.common.checkpoints.files import WEIGHTS, listing
from baton.common.checkpoints.formats.rounded import rounded_like
from baton.common.checkpoints.generation import GENERATION_CONFIG, sampling_defaults
from baton.common.checkpoints.pinned import PinnedCheckpoint, pin_checkpoint, pin_own_mtp
from baton.common.checkpoints.source import CONFIG_FILES, VOCABULARY_FILES, fetch_configs, is_folder
from baton.common.checkpoints.stored import Stored
from baton.common.checkpoints.tokenizer import export
from baton.common.errors import UserError
from baton.common.models.config import ModelConfig
from baton.common.models.families.mtp import Mtp

_CURE = "a rollout changes only the weights, so start Baton again to serve it"
_OTHER_WEIGHTS = (
    "*model*.safetensors",
    "consolidated*.safetensors",
    "consolidated*.pth",
    "*model*.bin",
    "model*.pt",
    "model*.pth",
)


def take_successor(serving: PinnedCheckpoint, model: str, revision: str | None) -> PinnedCheckpoint:
    """Raises UserError unless it has the same architecture and tokenizer, and sound weights."""
    if not is_folder(model):
        folder = fetch_configs(model, revision)
        revision = folder.name
        _check_config(_as_stated(serving.config), _as_stated(read_config(folder)), model)  # before its gigabytes arrive
    new = pin_checkpoint(model, revision, screens=True)
    _check_config(serving.config, new.config, model)
    if new.hub_id is None:
        _check_none_is_newer(new)
        _check_saved_whole(serving, new)
    new = replace(new, files=_with_servers_sampling(serving, new, model))
    if not serving.has_own_tokenizer:
        configs = {name: content for name, content in new.files.items() if name in CONFIG_FILES}
        new = replace(new, files=configs | serving.tokenizer_files)
    elif new.files.keys().isdisjoint(VOCABULARY_FILES):  # trainers may save none
        new = replace(new, files={**serving.tokenizer_files, **new.files})
    if new.tokenizer_files != serving.tokenizer_files:  # saving a tokenizer again changes its files
        ours, theirs = _meaning(serving.files), _meaning(new.files)
        for part in ours:
            if ours[part] != theirs[part]:
                raise UserError(f"{model} differs from the serving model in its {part}; {_CURE}.")
    check_finite(new.tensors)
    draft = _drafter(serving, new)
    return replace(new, config=serving.config, draft=draft, has_own_tokenizer=serving.has_own_tokenizer)


def _drafter(serving: PinnedCheckpoint, new: PinnedCheckpoint) -> PinnedCheckpoint | None:
    """It stays, unless it is MTP layers and the new checkpoint has its own. Trainers often save none."""
    if serving.draft and isinstance(serving.draft.config.family, Mtp):
        with suppress(UserError):
            layers, ours = pin_own_mtp(new), serving.draft.config
            if replace(rounded_like(ours, layers.config), dtype=ours.dtype) == ours:
                return replace(layers, config=ours)
    return serving.draft


def _as_stated(config: ModelConfig) -> ModelConfig:
    """Without what only the weights settle."""
    return replace(config, tied=False, format=config.format.as_stored(None))


def _check_config(serving: ModelConfig, new: ModelConfig, model: str) -> None:
    # Stages convert the weights to the server's --dtype and --quantization.
    new = replace(rounded_like(serving, new), dtype=serving.dtype, draft=serving.draft)
    for field in fields(ModelConfig):
        ours, theirs = getattr(serving, field.name), getattr(new, field.name)
        if ours != theirs:
            values = f" ({theirs}, not {ours})" if len(f"{theirs}{ours}") < 60 else ""
            raise UserError(f"{model} differs from the serving model in its config's {field.name}{values}; {_CURE}.")


def _check_none_is_newer(new: PinnedCheckpoint) -> None:
    """Published folders hold copies in other formats. But a trainer that saved one has left ours stale."""
    ours = {stored.path for stored in new.tensors.values()}
    saved = max(new.stamps[path][1] for path in ours)
    others = {path for pattern in _OTHER_WEIGHTS for path in new.folder.glob(pattern)} - new.stamps.keys()
    if newer := [path.name for path in others if path.is_file() and path.stat().st_mtime_ns > saved]:
        raise UserError(
            f"Baton would load {listing(path.name for path in ours)} from {new.folder}, and not the newer "
            f"{listing(newer)}; save the weights as {WEIGHTS} or its shards, or move the newer files away."
        )


def _check_saved_whole(serving: PinnedCheckpoint, new: PinnedCheckpoint) -> None:
    """Halfway through saving over the serving folder, or after a crash there, the shards are of two models."""
    changed = {stored.path for name, stored in new.tensors.items() if stored.digests != serving.tensors[name].digests}
    rest = {stored.path for stored in new.tensors.values()} - changed
    untouched = [path.name for path in rest if new.stamps[path] == serving.stamps.get(path)]
    if changed and untouched:
        raise UserError(
            f"{new.folder} has new weights in {listing(path.name for path in changed)}, but still the old "
            f"{listing(untouched)}; wait until it is saved whole, or touch the files that are meant to stay."
        )


def _with_servers_sampling(serving: PinnedCheckpoint, new: PinnedCheckpoint, model: str) -> dict[str, bytes]:
    """The new one's files. Routers read the sampling defaults at their start, and one that joins must agree."""
    ours, theirs = (sampling_defaults(json.loads(each.files.get(GENERATION_CONFIG, b"{}"))) for each in (serving, new))
    for name, value in theirs.items():
        if value != ours.get(name):
            raise UserError(f"{model} differs from the serving model in its {GENERATION_CONFIG}'s {name}; {_CURE}.")
    files = {name: content for name, content in new.files.items() if name != GENERATION_CONFIG}
    if GENERATION_CONFIG in serving.files:
        files[GENERATION_CONFIG] = serving.files[GENERATION_CONFIG]
    return files


def _meaning(files: Mapping[str, bytes]) -> dict[str, object]:
    with tempfile.TemporaryDirectory(prefix="baton-tokenizer-") as folder:
        for name, content in files.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_bytes(content)
        exported = export(Path(folder))
    # Trainers set these for their batches, and a server uses none of them.
    tokenizer = json.loads(exported.tokenizer) | {"padding": None, "truncation": None}
    special_tokens = exported.special_tokens | {"pad_token": None}
    return {"tokenizer": tokenizer, "special tokens": special_tokens, "chat template": exported.templates}


def check_finite(tensors: Mapping[str, Stored], source: Path | None = None) -> None:
    """They must have been screened."""
    for name, stored in tensors.items():
        if stored.is_finite is False:
            raise UserError(f"The tensor {name} in {source or stored.path} holds NaN or infinity.")

"""A checkpoint's files, read without torch: its JSON, and where each tensor lies in its safetensors."""

import json
import math
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import msgspec

from baton.common.checkpoints.stored import Stored
from baton.common.errors import UserError
from baton.common.models.dtypes import DTYPE_BYTES, DTYPES

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER = "adapter_config.json"
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
_SAVED_BY_TRANSFORMERS = re.compile(r"model(.*-\d+-of-\d+)?\.safetensors")


MAX_HEADER_BYTES = 100_000_000  # the format's own limit
LFS_POINTER = b"version "

Size = Annotated[int, msgspec.Meta(ge=0)]


class _Header(msgspec.Struct):
    dtype: str
    shape: tuple[Size, ...]
    data_offsets: tuple[Size, Size]


@contextmanager
def held_open(path: Path) -> Iterator[Path]:
    """A second name for a file or socket. This user's processes on this host can open it even once `path` is gone."""
    descriptor = os.open(path, os.O_PATH)
    try:
        yield Path(f"/proc/{os.getpid()}/fd/{descriptor}")
    finally:
        os.close(descriptor)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} does not hold a JSON object.")
    return content


def weight_files(folder: Path) -> list[str]:
    """The names of the files that should hold the weights.

    Saving a model over another leaves some of the old files, and nothing in them tells which set is meant.
    So two sets are refused. Only an index whose shards are all gone is passed over.
    """
    present = {path.name for path in folder.glob("*.safetensors") if _SAVED_BY_TRANSFORMERS.fullmatch(path.name)}
    indexed = indexed_files(folder)
    has_shards = any((folder / name).exists() for name in indexed)
    if WEIGHTS in present and not has_shards:
        names = [WEIGHTS]
    elif indexed:
        names = indexed
    elif present:
        raise UserError(f"{folder} holds {listing(present)}, but no {INDEX}; is it still being saved?")
    else:
        return [WEIGHTS]
    if others := present - set(names):
        raise UserError(
            f"{folder} holds two sets of weights, {listing(names)} and also {listing(others)}; "
            "delete the stale set, or save each checkpoint in a folder of its own."
        )
    return names


def indexed_files(folder: Path) -> list[str]:
    if not (folder / INDEX).exists():
        return []
    files = read_json(folder / INDEX).get("weight_map")
    if not isinstance(files, dict) or not files:
        raise UserError(f"{folder / INDEX} has no weight_map.")
    for name in files.values():
        if not isinstance(name, str) or Path(name).name != name or not name.endswith(".safetensors"):
            raise UserError(f"{folder / INDEX} names {name!r}, which is not a safetensors file beside it.")
    return sorted(set(files.values()))


def listing(names: Iterable[str]) -> str:
    """For a message, however many shards there are."""
    ordered = sorted(names)
    if len(ordered) > 4:
        return f"{ordered[0]} to {ordered[-1]} ({len(ordered)} files)"
    return ", ".join(ordered)


def read_tensors(folder: Path) -> dict[str, Stored]:
    """Every tensor of a checkpoint, from the headers alone."""
    tensors: dict[str, Stored] = {}
    for file in weight_files(folder):
        if not (folder / file).is_file():
            if file == WEIGHTS:
                raise UserError(f"{folder} has no {WEIGHTS} or {INDEX}; Baton loads no pickled or GGUF weights.")
            raise UserError(f"The shard {file} is missing from {folder}; download it again.")
        for name, stored in _read_header(folder / file).items():
            if tensors.setdefault(name, stored) is not stored:
                raise UserError(f"The tensor {name!r} is in both {tensors[name].path.name} and {file} in {folder}.")
    return tensors


def _read_header(path: Path) -> dict[str, Stored]:
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            if (first := file.read(8)) == LFS_POINTER:
                raise UserError(f"{path} is only a Git LFS pointer; run `git lfs pull` in its folder.")
            length = int.from_bytes(first, "little")
            if length > min(MAX_HEADER_BYTES, size - 8):
                raise UserError(f"{path} is truncated or is not a safetensors file; download it again.")
            entries = msgspec.json.decode(file.read(length), type=dict[str, msgspec.Raw])
        entries.pop("__metadata__", None)
        headers = {name: msgspec.json.decode(entry, type=_Header) for name, entry in entries.items()}
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise UserError(f"{path} has a damaged safetensors header; download it again.") from None

    tensors = {}
    position = 0
    for name, header in sorted(headers.items(), key=lambda item: item[1].data_offsets):
        start, end = header.data_offsets
        known = DTYPES.get(header.dtype)
        if start != position or (known and end - start != math.prod(header.shape) * DTYPE_BYTES[known]):
            raise UserError(f"{path} has a damaged safetensors header at {name!r}; download it again.")
        tensors[name] = Stored(path, header.dtype, header.shape, 8 + length + start, end - start)
        position = end
    if size != (expected := 8 + length + position):
        fault = "truncated" if size < expected else "too long"
        raise UserError(f"{path} is {fault}: it has {size:,} bytes, not {expected:,}; download it again.")
    return tensors

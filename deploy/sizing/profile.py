"""The file that `baton profile` writes and `baton size` reads. Times are in seconds."""

from itertools import pairwise
from pathlib import Path
from typing import Annotated, Literal, Self

import msgspec

from baton.common.errors import UserError
from baton.common.models.config import ModelConfig
from baton.common.models.shard import model_shard
from baton.common.options import ResolvedOptions
from baton.deploy.sizing.kinds import kinds_of

VERSION = 1
MOST_BYTES = 4 << 20  # a real one has tens of kilobytes

SETTINGS = ("dtype", "kv_cache_dtype", "kernels", "cpu_arithmetic", "enforce_eager", "enable_deterministic_inference")
"""The flags that change the time of a step."""

Count = Annotated[int, msgspec.Meta(ge=1, le=1 << 30)]
Seconds = Annotated[float, msgspec.Meta(gt=0, le=3600)]
Rate = Annotated[float, msgspec.Meta(ge=1e3, le=1e15)]


class Curve(msgspec.Struct, frozen=True):
    """The time of a step against its rows, where each sequence has `context` tokens before them."""

    context: Annotated[int, msgspec.Meta(ge=0, le=1 << 30)]
    rows: Annotated[list[Count], msgspec.Meta(min_length=1)]
    seconds: list[Seconds]

    def __post_init__(self) -> None:
        if len(self.rows) != len(self.seconds) or not _rise(self.rows):
            raise ValueError("a curve needs rising rows, and one time for each")


Curves = Annotated[list[Curve], msgspec.Meta(min_length=1)]


class KindTimes(msgspec.Struct, frozen=True):
    """Of one layer, which stands for all these."""

    layers: list[int]
    chunks: Curves  # the rows are one prompt's
    streams: Curves  # each row is a sequence's next token

    def __post_init__(self) -> None:
        if not all(_rise([curve.context for curve in curves]) for curves in (self.chunks, self.streams)):
            raise ValueError("curves must be in the order of their contexts")


class Link(msgspec.Struct, frozen=True):
    seconds: Seconds  # for the smallest message
    bytes_per_second: Rate


class RankTimes(msgspec.Struct, frozen=True):
    """Of one of `tp` ranks."""

    tp: Count
    kinds: list[KindTimes]
    head: Curve
    python: Curve  # making the batch, and drawing its tokens
    read_bytes_per_second: Rate  # of state out of the pool, with its checksum
    write_bytes_per_second: Rate
    sums: Link | None = None  # over the ranks


class PythonSpeed(msgspec.Struct, frozen=True):
    """The time that the scheduler and the dispatcher take on this host."""

    step_seconds: Seconds  # for a step of one stream, after the model has swept the caches
    row_seconds: Seconds  # for each stream of a large step


class Device(msgspec.Struct, frozen=True):
    kind: Literal["cpu", "cuda"]
    name: str
    nbytes: Annotated[int, msgspec.Meta(ge=1, le=1 << 50)]
    cores: Annotated[int, msgspec.Meta(ge=1, le=1 << 16)]


class ModelShape(msgspec.Struct, frozen=True):
    """Models that agree in these take the same time, whatever their weights are."""

    model_type: str
    layers: int
    hidden_size: int
    heads: int
    kv_heads: int
    vocab_size: int
    weights: str
    weight_bytes: int
    bytes_read_by_a_token: int
    windows: list[int]

    @classmethod
    def of(cls, config: ModelConfig) -> Self:
        layers = model_shard(config, (0, config.layers)).layers
        return cls(
            model_type=config.model_type,
            layers=config.layers,
            hidden_size=config.hidden_size,
            heads=config.heads,
            kv_heads=config.kv_heads,
            vocab_size=config.vocab_size,
            weights=config.format.describe(config.dtype),
            weight_bytes=sum(layer.cost(config.dtype, rows=1 << 20) for layer in layers),
            bytes_read_by_a_token=sum(layer.cost(config.dtype) for layer in layers),
            windows=sorted(set(config.windows)),
        )


class Profile(msgspec.Struct, frozen=True):
    version: int
    model: str
    shape: ModelShape
    settings: dict[str, str | bool]
    device: Device
    ranks: Annotated[list[RankTimes], msgspec.Meta(min_length=1)]
    link: Link  # between two stages
    python: PythonSpeed

    def rank(self, tp: int) -> RankTimes:
        for times in self.ranks:
            if times.tp == tp:
                return times
        raise UserError(f"There are no times for TP {tp}; run `baton profile` with --tp-size {tp}.")


class _Versioned(msgspec.Struct):
    version: int
    device: msgspec.Raw


def settings_of(options: ResolvedOptions) -> dict[str, str | bool]:
    return {name: getattr(options, name) for name in SETTINGS} | {"cpu_arithmetic": options.arithmetic}


def encode(profile: Profile) -> bytes:
    return msgspec.json.encode(profile) + b"\n"


def read_profile(path: Path) -> Profile:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MOST_BYTES + 1)
        if len(text) > MOST_BYTES:
            raise ValueError(f"it has more than {MOST_BYTES >> 20} MiB")
        version = msgspec.json.decode(text, type=_Versioned).version
        if version != VERSION:
            raise UserError(f"{path} is a profile of version {version}, and this release reads version {VERSION}.")
        return msgspec.json.decode(text, type=Profile)
    except OSError as error:
        raise UserError(f"Could not read the profile {path}: {error.strerror}.") from None
    except UnicodeError:
        raise UserError(f"{path} is not UTF-8 text, so it is not as `baton profile` wrote it.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not a profile from `baton profile`: {error}.") from None


def check_model(profile: Profile, path: Path, config: ModelConfig) -> None:
    shape = ModelShape.of(config)
    for name in shape.__struct_fields__:
        theirs, ours = getattr(profile.shape, name), getattr(shape, name)
        if theirs != ours:
            cure = "give the same --quantization, or run" if name == "weights" else "run"
            raise UserError(
                f"{path} is a profile of another model, {profile.model!r}, with {name} {theirs!r} where this one has "
                f"{ours!r}; {cure} `baton profile` for this one."
            )
    kinds = kinds_of(config)
    for times in profile.ranks:
        if [kind.layers for kind in times.kinds] != kinds:
            raise UserError(f"{path} is a profile of another model, {profile.model!r}, with other kinds of layer.")


def check_settings(profile: Profile, path: Path, options: ResolvedOptions) -> None:
    for name, ours in settings_of(options).items():
        if (theirs := profile.settings.get(name)) != ours:
            flag = "--" + name.replace("_", "-")
            raise UserError(
                f"{path} was timed with {flag} {theirs!r}, but these flags give {ours!r}; "
                "give `baton profile` and `baton size` the same flags."
            )


def _rise(numbers: list[int]) -> bool:
    return all(earlier < later for earlier, later in pairwise(numbers))

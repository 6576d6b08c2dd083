"""The flags of `baton profile` and `baton size`."""

import math
from pathlib import Path
from typing import Annotated

from typer import Option

from baton.common.errors import UserError
from baton.deploy.config import Config, parse_seconds

_RATES = 1e-6, 1e6


def profile(
    config: Config,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="Where to write the profile, as JSON.")],
) -> None:
    """Time a model's steps, and the links between stages, on this device. `baton size` reads the result.

    It needs only the model's config, and takes a few minutes at most. Run it on an idle machine, with the flags that
    you will serve with, such as --quantization. On GPUs it times each TP width that the host allows, or --tp-size.
    """
    from baton.deploy.profiling.command import write_profile

    write_profile(config, output)


def size(
    config: Config,
    profile: Annotated[Path | None, Option(metavar="FILE", help="The step times that `baton profile` wrote.")] = None,
    card: Annotated[
        str | None,
        Option(
            "--card",
            "--gpu",
            metavar="NAME",
            help="Without a profile, the GPU whose published rates to estimate from, such as A100. Default: H100.",
        ),
    ] = None,
    input_len: Annotated[int | None, Option(min=1, metavar="N", help="Tokens in each prompt.")] = None,
    output_len: Annotated[int | None, Option(min=1, metavar="N", help="Tokens in each answer.")] = None,
    rate: Annotated[
        float | None, Option(metavar="F", help="Requests a second. With --trace, it replays the trace at that rate.")
    ] = None,
    trace: Annotated[Path | None, Option(metavar="FILE", help="The load, as a Mooncake JSONL trace.")] = None,
    ttft: Annotated[
        str | None, Option(metavar="SECONDS", help="The time to the first token that 99% of requests must meet.")
    ] = None,
    tpot: Annotated[
        str | None, Option(metavar="SECONDS", help="Likewise, the mean time between a request's tokens.")
    ] = None,
    devices: Annotated[
        int | None,
        Option("--devices", "--gpus", min=1, max=4096, metavar="N", help="The most GPUs or CPU hosts. Default: 64."),
    ] = None,
    requests: Annotated[
        int | None,
        Option(min=1, max=2_000_000, metavar="N", help="Requests in each simulation. Default: a few seconds' worth."),
    ] = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Also save the plot as PNG.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the layouts as JSON, best first.")] = False,
) -> None:
    """Find the layouts that serve a load within latency limits on the fewest devices.

    It runs the real schedulers against the times of a profile. With a layout's flags, such as --prefill-replicas or
    --tp-size, it predicts that layout alone. It takes the other flags of `baton serve` too.
    """
    if rate is not None and not _RATES[0] <= rate <= _RATES[1]:
        raise UserError("--rate should be from {:g} to {:g} requests a second.".format(*_RATES))
    limits = _limit("ttft", ttft), _limit("tpot", tpot)
    from baton.deploy.sizing.command import Question, size
    from baton.deploy.sizing.prediction import Targets

    question = Question(profile, card, input_len, output_len, rate, trace, Targets(*limits), devices, requests)
    size(config, question, plot, as_json)


def _limit(flag: str, text: str | None) -> float:
    if text is None:
        return math.inf
    try:
        return parse_seconds(text)
    except ValueError as error:
        raise UserError(f"--{flag} {error}, not {text!r}.") from None

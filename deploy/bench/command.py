"""`baton bench`. Its imports wait until it runs, so that they do not slow the other commands."""

import math
import os
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from baton.common.errors import UserError
from baton.deploy.bench.limits import DEFAULT_LIMITS, Limits
from baton.deploy.keys import first_key
from baton.deploy.output_files import check_plot, check_writable, writing


class Name(StrEnum):
    PREFILL = "prefill"
    SINGLE = "single"
    BATCH = "batch"
    INTERFERENCE = "interference"
    CONTROL_PLANE = "control-plane"
    POISSON = "poisson"
    TRACE = "trace"
    TEXT = "text"


_WORKLOADS_OF_FLAG = {
    "repeats": (Name.PREFILL, Name.SINGLE),
    "trace": (Name.TRACE,),
    "as_is": (Name.TRACE,),
    "rate": (Name.POISSON, Name.TRACE),
    "requests": (Name.POISSON, Name.TRACE),
    "prompt_tokens": (Name.POISSON,),
    "output_tokens": (Name.POISSON, Name.TEXT),
    "prompts": (Name.TEXT,),
    "temperature": (Name.TEXT,),
    "max_concurrency": (Name.BATCH, Name.CONTROL_PLANE, Name.POISSON, Name.TRACE, Name.TEXT),
}


def _was_given(context: typer.Context, flag: str) -> bool:
    source = context.get_parameter_source(flag)
    return source is not None and source.name == "COMMANDLINE"


def _refuse_unused_flags(context: typer.Context, names: list[Name]) -> None:
    """If such a flag were ignored, its user would think that it had shaped the measurement."""
    for flag, workloads in _WORKLOADS_OF_FLAG.items():
        if _was_given(context, flag) and not set(workloads) & set(names):
            raise UserError(f"--{flag.replace('_', '-')} needs the workload {' or '.join(workloads)}.")


def bench(
    context: typer.Context,
    names: Annotated[
        list[Name] | None,
        Argument(
            metavar="[WORKLOAD]...",
            help="Any of the workloads above. Default: the first four.",
            show_default=False,
        ),
    ] = None,
    url: Annotated[str, Option(help="The address of any OpenAI-compatible server.")] = "http://127.0.0.1:8000",
    model: Annotated[str | None, Option(help="The model to ask for. Default: the first one listed.")] = None,
    api_key: Annotated[str | None, Option(envvar="BATON_API_KEY", help="Sent as a bearer token.")] = None,
    vocab_size: Annotated[int, Option(min=2, max=1 << 31, help="Random token ids stay below this.")] = 32_000,
    repeats: Annotated[int, Option(min=1, max=1000, help="How many requests prefill and single send.")] = 3,
    trace: Annotated[Path | None, Option(help="The Mooncake JSONL file that the trace workload replays.")] = None,
    as_is: Annotated[
        bool,
        Option(
            "--as-is",
            help="Replay the trace unshrunk: every row, unless --requests is given, at its full lengths.",
        ),
    ] = False,
    rate: Annotated[
        list[float] | None,
        Option(
            help="Requests per second in poisson and trace. Give several to find the highest that is served in time."
        ),
    ] = None,
    requests: Annotated[int, Option(min=1, max=100_000, help="How many requests poisson and trace send.")] = 60,
    prompt_tokens: Annotated[int, Option(min=1, max=1 << 20, help="Prompt length in poisson.")] = 256,
    output_tokens: Annotated[
        int, Option(min=1, max=1 << 20, help="Output length in poisson, and the longest answer in text.")
    ] = 128,
    prompts: Annotated[Path | None, Option(help="The JSONL file of prompts that the text workload sends.")] = None,
    temperature: Annotated[float, Option(min=0, max=2, help="The temperature in text. 0 is greedy.")] = 0,
    max_concurrency: Annotated[
        int | None,
        Option(min=1, max=10_000, help="The most requests at a time in batch, control-plane, poisson, trace and text."),
    ] = None,
    first_token_limit: Annotated[
        float, Option(help="Seconds within which a request's first token must come.")
    ] = DEFAULT_LIMITS.first_token,
    gap_limit: Annotated[float, Option(help="Seconds that a gap between two tokens may last.")] = DEFAULT_LIMITS.gap,
    seed: Annotated[int, Option(help="The seed of arrival times, and of sampling in text.")] = 0,
    timeout: Annotated[int, Option(min=1, max=86_400, help="Seconds after which a request has failed.")] = 600,
    json: Annotated[Path | None, Option(help="Save the results, with every event's time, as JSON.")] = None,
    plot: Annotated[Path | None, Option(help="Save a timeline of the requests as PNG.")] = None,
) -> None:
    """Measure a running server.

    \b
    A workload is a set of requests. All but text have random tokens.
      prefill        Long prompts, one at a time, for one token each.
      single         One stream at a time.
      batch          16 streams at a time.
      interference   Four streams, and two long prompts that arrive meanwhile.
      control-plane  256 streams at once, with short prompts.
      poisson        Equal requests that arrive at random, at --rate.
      trace          A recorded --trace, shrunk to 1/16 of its prompts and 1/4
                     of its answers unless --as-is is given.
      text           One chat at a time, on the real prompts in --prompts.

    The exit status is 1 if any request fails.
    """
    import msgspec
    from rich.console import Console

    from baton.deploy.bench.client import Client
    from baton.deploy.bench.prompts import read_prompts
    from baton.deploy.bench.results import goodput, print_results
    from baton.deploy.bench.runner import run
    from baton.deploy.bench.workloads import MOST_PROMPT_TOKENS, Workloads

    names = names or [Name.PREFILL, Name.SINGLE, Name.BATCH, Name.INTERFERENCE]
    _refuse_unused_flags(context, names)
    rates = rate or []
    limits = Limits(first_token_limit, gap_limit)
    for flag, values in (("rate", rates), ("first-token-limit", [first_token_limit]), ("gap-limit", [gap_limit])):
        if not all(0 < value < math.inf for value in values):
            raise UserError(f"--{flag} must be a finite number above 0.")
    if json:
        check_writable(json)
    if plot:
        check_plot(plot)
    files = [os.path.realpath(path) for path in (trace, prompts, json, plot) if path]
    if len(set(files)) < len(files):
        raise UserError("--trace, --prompts, --json and --plot must name different files.")

    make = Workloads(vocab_size, repeats, seed, max_concurrency)
    workloads = []
    for name in names:
        if name is Name.POISSON:
            if not rates:
                raise UserError("The poisson workload needs --rate.")
            if len(rates) * requests * prompt_tokens > MOST_PROMPT_TOKENS:
                raise UserError(f"The poisson workload takes at most {MOST_PROMPT_TOKENS:,} prompt tokens in all.")
            workloads += [make.poisson(requests, value, prompt_tokens, output_tokens) for value in rates]
        elif name is Name.TRACE:
            if trace is None:
                raise UserError("The trace workload needs --trace FILE.")
            rows = None if as_is and not _was_given(context, "requests") else requests
            workloads += [make.trace(trace, rows, value, as_is=as_is) for value in rates]
            if not rates:
                workloads.append(make.trace(trace, rows, rate=None, as_is=as_is))
        elif name is Name.TEXT:
            if prompts is None:
                raise UserError("The text workload needs --prompts FILE.")
            workloads.append(make.text(read_prompts(prompts), output_tokens, temperature))
        else:
            workloads.append(make.fixed(name))

    client = Client(url, model, first_key(api_key), timeout)
    results = []
    try:
        for workload in workloads:
            results.append(run(client, replace(workload, limits=limits), make.warm_up()))
    finally:
        # A server that dies, or a Ctrl-C, must not take the finished workloads with it.
        if results:
            print_results(Console(), results)
        if results and json:
            settings = {"url": url, "model": client.model, "limits": limits._asdict(), "concurrency": max_concurrency}
            report = settings | {"goodput": goodput(results), "results": results}
            with writing(json):
                json.write_bytes(msgspec.json.encode(report))
        if results and plot:
            from baton.deploy.bench.plot import save_plot

            with writing(plot):
                save_plot(results, plot, gap_limit)
    if any(result.failed for result in results):
        raise typer.Exit(1)

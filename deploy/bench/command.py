"""`baton bench`. Its imports wait until it runs, so that they do not slow the other commands."""

import math
import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from baton.common.errors import UserError


class Name(StrEnum):
    PREFILL = "prefill"
    SINGLE = "single"
    BATCH = "batch"
    INTERFERENCE = "interference"
    CONTROL_PLANE = "control-plane"
    POISSON = "poisson"
    TRACE = "trace"


def bench(
    names: Annotated[
        list[Name] | None,
        Argument(
            metavar="[WORKLOAD]...",
            help=f"Any of {', '.join(Name)}. Default: the first four.",
            show_default=False,
        ),
    ] = None,
    url: Annotated[str, Option(help="Any OpenAI-compatible server.")] = "http://127.0.0.1:8000",
    model: Annotated[str | None, Option(help="Default: the first model that the server lists.")] = None,
    api_key: Annotated[str | None, Option(envvar="BATON_API_KEY", help="Sent as a bearer token.")] = None,
    vocab_size: Annotated[int, Option(min=2, max=1 << 31, help="Random token ids stay below this.")] = 32_000,
    repeats: Annotated[int, Option(min=1, max=1000, help="Requests in prefill and single.")] = 3,
    trace: Annotated[Path | None, Option(help="The Mooncake JSONL file that the trace workload replays.")] = None,
    rate: Annotated[
        list[float] | None, Option(help="Requests/s in poisson and trace. Repeat it to find the goodput.")
    ] = None,
    requests: Annotated[int, Option(min=1, max=100_000, help="Requests in poisson and trace.")] = 60,
    prompt_tokens: Annotated[int, Option(min=1, max=1 << 20, help="Prompt length in poisson.")] = 256,
    output_tokens: Annotated[int, Option(min=1, max=1 << 20, help="Output length in poisson.")] = 128,
    seed: Annotated[int, Option(help="Fixes the arrival times. Tokens are always fresh.")] = 0,
    timeout: Annotated[int, Option(min=1, max=86_400, help="Seconds after which a request has failed.")] = 600,
    json: Annotated[Path | None, Option(help="Save the results, with every event's time, as JSON.")] = None,
    plot: Annotated[Path | None, Option(help="Save a timeline of the requests as PNG.")] = None,
) -> None:
    """Measure a running server. Exits with status 1 if any request fails."""
    import msgspec
    from rich.console import Console

    from baton.deploy.bench.client import Client
    from baton.deploy.bench.results import goodput, print_results
    from baton.deploy.bench.runner import run
    from baton.deploy.bench.workloads import Workloads

    rates = rate or []
    if not all(0 < value < math.inf for value in rates):
        raise UserError("--rate must be a finite number above 0.")
    for path in filter(None, (json, plot)):
        if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise UserError(f"Cannot write to {path}.")

    make = Workloads(vocab_size, repeats, seed)
    workloads = []
    for name in names or [Name.PREFILL, Name.SINGLE, Name.BATCH, Name.INTERFERENCE]:
        if name is Name.POISSON:
            if not rates:
                raise UserError("The poisson workload needs --rate.")
            workloads += [make.poisson(requests, value, prompt_tokens, output_tokens) for value in rates]
        elif name is Name.TRACE:
            if trace is None:
                raise UserError("The trace workload needs --trace FILE.")
            workloads += [make.trace(trace, requests, value) for value in rates] or [make.trace(trace, requests, None)]
        else:
            workloads.append(make.fixed(name))

    client = Client(url, model, api_key, timeout)
    results = []
    try:
        for workload in workloads:
            results.append(run(client, workload, make.warm_up()))
    finally:
        # A server that dies, or a Ctrl-C, must not take the finished workloads with it.
        if results:
            print_results(Console(), results)
        if results and json:
            report = {"url": url, "model": client.model, "goodput": goodput(results), "results": results}
            json.write_bytes(msgspec.json.encode(report))
        if results and plot:
            from baton.deploy.bench.plot import save_plot

            save_plot(results, plot)
    if any(result.failed for result in results):
        raise typer.Exit(1)

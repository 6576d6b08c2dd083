"""Sends a workload to a server and times it."""

import asyncio
from collections.abc import Callable
from time import perf_counter

import uvloop
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from baton.common.errors import UserError
from baton.deploy.bench.client import Client, Outcome
from baton.deploy.bench.results import Result, summarise
from baton.deploy.bench.workloads import Chat, Request, TraceRequest, Workload


def run(client: Client, workload: Workload, warm_up: Request) -> Result:
    """Send `warm_up` and then the workload, with a progress bar on a terminal."""
    console = Console(stderr=True)
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    # Drawing takes time from a server on the same cores, so it is rare.
    with Progress(*columns, console=console, refresh_per_second=1, disable=not console.is_terminal) as progress:
        bar = progress.add_task(workload.name, total=len(workload.requests))
        return uvloop.run(_run(client, workload, warm_up, lambda: progress.advance(bar)))


async def _run(client: Client, workload: Workload, warm_up: Request, advance: Callable[[], None]) -> Result:
    await client.find_model()
    warmed = await client.complete(warm_up.prompt, warm_up.output_tokens, perf_counter())
    if warmed.error:
        raise UserError(f"The warm-up request to {client.url} failed: {warmed.error}.")
    slots = asyncio.Semaphore(workload.concurrency or len(workload.requests))
    origin = perf_counter()

    async def send(request: Request | TraceRequest | Chat) -> Outcome:
        await asyncio.sleep(origin + request.arrival - perf_counter())
        async with slots:
            if isinstance(request, Chat):
                outcome = await client.chat(
                    request.text, request.most_tokens, request.temperature, request.seed, origin
                )
            else:
                outcome = await client.complete(request.prompt, request.output_tokens, origin)
        advance()
        return outcome

    outcomes = await asyncio.gather(*map(send, workload.requests))
    return summarise(workload, outcomes, perf_counter() - origin)

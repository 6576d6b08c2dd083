"""For fronts that have the engine to themselves, and more work than it can hold. To them, a full queue means "wait"."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from baton.deploy.config import Config
from baton.router.intake.errors import REFUSALS, explain

Result = TypeVar("Result")

RETRY_SECONDS = 0.1
_TRY_AGAIN = (429, 503)


def requests_at_once(config: Config) -> int:
    """Enough to fill every decode pipeline, with as many again on their way to it."""
    running = config.max_running_requests * config.decode_replicas
    return running + min(running, config.max_queued_requests)


async def patiently(attempt: Callable[[], Awaitable[Result]]) -> Result:
    """Repeats it while the engine has no room or no pipeline. Cancel this if the engine fails for good."""
    while True:
        try:
            return await attempt()
        except REFUSALS as refusal:
            if explain(refusal).status not in _TRY_AGAIN:
                raise
        await asyncio.sleep(RETRY_SECONDS)

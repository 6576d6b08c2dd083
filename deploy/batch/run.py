"""Sends the lines of a batch down the request path, by the same code as the HTTP routes of their names."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial

import msgspec
import xxhash

from baton.deploy.batch.input_file import InputFile, Line
from baton.deploy.batch.output_file import OutputFile
from baton.deploy.cluster.tasks import run_all
from baton.deploy.config import Config
from baton.deploy.engine.pacing import RETRY_SECONDS, patiently, requests_at_once
from baton.router.backend import Prompt
from baton.router.front import chat, completions, responses
from baton.router.front.fragments import encode_in_parts
from baton.router.front.reply import StreamedRefusal, Writer, gather
from baton.router.generate.service import Service
from baton.router.intake.budget import Lease
from baton.router.intake.errors import RequestError, explain

log = logging.getLogger(__name__)

ROUTES: dict[str, Callable[[Service, bytes], Writer | StreamedRefusal]] = {
    "/v1/chat/completions": chat.prepare,
    "/v1/completions": completions.prepare,
    "/v1/responses": responses.prepare,
}


class Batch:
    """One task reads lines, as fast as the others take them. Each of those runs one line at a time."""

    def __init__(self, config: Config, service: Service, results: OutputFile, on_result: Callable[[], object]) -> None:
        self._service = service
        self._results = results
        self._on_result = on_result
        self._seed = config.seed
        self._workers = requests_at_once(config)
        self._next: asyncio.Queue[tuple[Line, Lease] | None] = asyncio.Queue(self._workers)
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self.completion_tokens = 0

    async def run(self, requests: InputFile) -> None:
        """Cancel it if the engine fails for good. The lines that were running then stay to be done."""
        await run_all([self._read(requests), *(self._work() for _ in range(self._workers))])

    async def _read(self, requests: InputFile) -> None:
        windows = requests.windows()
        while window := await asyncio.to_thread(next, windows, None):
            window.reverse()
            while window:
                line = window.pop()
                lease = Lease(self._service.bodies)
                await lease.wait_for_room(len(line.body))
                lease.add(len(line.body))
                await self._next.put((line, lease))
        for _ in range(self._workers):
            await self._next.put(None)

    async def _work(self) -> None:
        while taken := await self._next.get():
            line, lease = taken
            with lease:
                await self._finish(line)
            self._on_result()

    async def _finish(self, line: Line) -> None:
        if line.fault:
            self._results.add_error(line, line.fault)
            return
        try:
            request_id, body = await patiently(partial(self._reply, line))
        except Exception as error:
            refusal = explain(error)
            if refusal is not error:
                log.exception("Line %d failed", line.number)
            # If the engine as a whole is failing, this is not the line's result.
            while refusal.status >= 500 and not self._service.backend.ready:
                await asyncio.sleep(RETRY_SECONDS)
            self._results.add_error(line, refusal)
        else:
            self._results.add_reply(line, request_id, body)

    async def _reply(self, line: Line) -> tuple[str, bytes]:
        service = self._service
        if line.url not in ROUTES:
            raise RequestError(f"The line's url must be one of {', '.join(ROUTES)}.", "url", code="invalid_url")
        writer = await service.threads.run(partial(ROUTES[line.url], service), line.body)
        if isinstance(writer, StreamedRefusal) or writer.generation.streamed:
            raise RequestError("A request in a batch cannot be streamed.", "stream")
        generation = writer.generation
        if self._seed is not None and not line.has_seed:
            for prompt in generation.prompts:
                self._give_seed(prompt, line)
        async with service.admit(generation):
            with generation:
                await gather(writer)
            body = b"".join(encode_in_parts(writer.whole()))
        self.prompt_tokens += generation.prompt_tokens
        self.cached_tokens += generation.cached_tokens
        self.completion_tokens += generation.completion_tokens
        return generation.id, body

    def _give_seed(self, prompt: Prompt, line: Line) -> None:
        """The service's series of seeds follows the order of arrival, which a resumed run would not repeat."""
        seed = xxhash.xxh3_64_intdigest(f"{self._seed} {line.number} {prompt.index}".encode()) >> 1
        prompt.sampling = msgspec.structs.replace(prompt.sampling, seed=seed)

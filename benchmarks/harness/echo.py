"""An engine with the real request path and no model, for the fronts that open an engine of their own."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from baton.common.checkpoints.pinned import PinnedCheckpoint, pin_checkpoint
from baton.common.checkpoints.tokenizer import Exported
from baton.common.errors import UserError
from baton.common.messages import Error, Failed, Generated, Logprob
from baton.deploy.config import Config
from baton.router.backend import Listener, OverloadedError, Prompt
from baton.router.generate.service import Service
from baton.router.intake.keys import Keys


def score(token: int, alternatives: int | None) -> Logprob | None:
    """Each token is the second likeliest."""
    if alternatives is None:
        return None
    top = ((token + 1, -0.5), (token, -1.0), (token + 2, -2.0))
    return Logprob(-1.0, top[:alternatives])


class EchoEngine:
    """It is its own backend. Each answer repeats its prompt, a token for each turn of the event loop."""

    model = problem = None
    holds_calls = False
    context_length = pool_tokens = 256

    def __init__(self, folder: Path, tokenizer: Exported, vocab_size: int, eos: int) -> None:
        self._model: dict[str, Any] = {"folder": folder, "exported": tokenizer, "vocab_size": vocab_size}
        self._eos = eos
        self._stopped: UserError | None = None
        self.ready = False
        self.configs: list[Config] = []
        self.running: dict[tuple[str, int, int], asyncio.Task[None]] = {}
        self.most_running = 2**30  # beyond which it is overloaded
        self.held = False  # answers stop after their first token
        self.error: Error | None = None  # ends every answer after its first token

    @cached_property
    def checkpoint(self) -> PinnedCheckpoint:
        return pin_checkpoint(str(self._model["folder"]))

    @asynccontextmanager
    async def open(self, config: Config) -> AsyncIterator["EchoEngine"]:
        """Stands in for `open_engine`."""
        self.configs.append(config)
        self.service = Service(
            self,
            **self._model,
            model=config.model,
            served_name=config.served_name,
            eos_token_ids=[self._eos],
            chat_template=None,
            keys=Keys((), ()),
            seed=config.seed,
        )
        try:
            yield self
        finally:
            self.ready = False
            self.service.close()

    async def start(self) -> None:
        self.ready, self._stopped = True, None

    def stop(self, cause: str) -> None:
        """As a real engine does, it ends its requests with errors before it says why."""
        self.ready, self._stopped = False, UserError(cause)
        self.error, self.held = Error("internal", "The server shut down."), False

    async def failure(self) -> None:
        while not self._stopped:
            await asyncio.sleep(0.02)
        await asyncio.sleep(0.02)
        raise self._stopped

    def submit(self, prompts: Sequence[Prompt], listener: Listener) -> None:
        if len(self.running) >= self.most_running:
            raise OverloadedError
        for prompt in prompts:
            for choice in range(prompt.n):
                answering = asyncio.create_task(self._answer(prompt, choice, listener))
                self.running[prompt.call_id, prompt.index, choice] = answering

    async def _answer(self, prompt: Prompt, choice: int, listener: Listener) -> None:
        sampling = prompt.sampling
        if prompt.top_logprobs is not None:
            prompt.logprobs = [each for token in prompt.tokens[1:] if (each := score(token, prompt.top_logprobs))]
        for position in range(sampling.max_tokens):
            token = prompt.tokens[position % len(prompt.tokens)]
            event: Generated | Failed = Generated(0, 1, token, score(token, sampling.logprobs), None)
            if position and self.error:
                event = Failed(0, 1, self.error)
            elif token in sampling.stop_token_ids:
                event = Generated(0, 1, token, score(token, sampling.logprobs), "stop")
            elif position + 1 == sampling.max_tokens:
                event = Generated(0, 1, token, score(token, sampling.logprobs), "length")
            if isinstance(event, Failed) or event.finish:
                del self.running[prompt.call_id, prompt.index, choice]
                listener(prompt, choice, event)
                return
            listener(prompt, choice, event)
            await asyncio.sleep(0)
            while self.held:
                await asyncio.sleep(0.005)

    def abort(self, call_id: str, index: int | None = None, choice: int | None = None) -> None:
        for key in list(self.running):
            if key[0] == call_id and (index is None or key[1:] == (index, choice)):
                self.running.pop(key).cancel()

    async def flush_cache(self) -> None:
        """It has none."""

    async def state(self) -> dict[str, Any]:
        return {}

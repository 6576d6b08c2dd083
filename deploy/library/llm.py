"""`LLM` and `AsyncLLM`. Prompts are tokenized on the caller's side, and then run on the engine's thread."""

import asyncio
import itertools
import os
import threading
import weakref
from collections import deque
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property, partial
from queue import SimpleQueue
from typing import Any, ClassVar, Self

import msgspec
from tqdm.auto import tqdm

from baton.deploy.cluster.tasks import run_all
from baton.deploy.library.background import Background
from baton.deploy.library.inputs import Conversation, PromptType, SamplingParams, as_python_errors
from baton.deploy.library.outputs import RequestOutput
from baton.deploy.library.requests import Request, Template, as_conversations, as_prompts, check_grammars, running
from baton.deploy.library.settings import config_of
from baton.router.generate.generation import Delta
from baton.router.generate.service import Service

Prepare = Callable[[Template, str, object], Request]
Tools = Sequence[Mapping[str, Any]]

_INSTEAD = {
    "lora_request": "merge the adapter into the weights, and load that folder",
    "chat_template": "give LLM its file, as chat_template",
}


class _Model:
    """What both forms have: an engine that ends with this object or with the program, whichever goes first."""

    def __init__(self, model: str | os.PathLike[str] | None, settings: Mapping[str, object]) -> None:
        self._config = config_of({"model": model, **settings})
        self._background = Background(self._config)
        self._request_ids = map(str, itertools.count())
        weakref.finalize(self, self._background.close_as_garbage)

    def get_default_sampling_params(self) -> SamplingParams:
        """Those of the model's generation config, which a call uses if it is given none."""
        defaults = msgspec.structs.asdict(self._background.started.result().defaults)
        return SamplingParams(**{name: value for name, value in defaults.items() if value is not None})

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, as transformers loads it."""
        return self._tokenizer

    @cached_property
    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        config = self._config
        name = config.tokenizer or config.model
        revision = config.revision if name == config.model else None
        cache = config.hub_environment().get("HF_HUB_CACHE")
        return AutoTokenizer.from_pretrained(os.path.expanduser(name), revision=revision, cache_dir=cache)

    def _template(self, service: Service, params: SamplingParams | None) -> Template:
        with as_python_errors():
            return Template(service, self.get_default_sampling_params() if params is None else params)


def _chat(tools: Tools | None, prompts: bool, continues: bool, variables: Mapping[str, Any] | None) -> Prepare:
    options = {
        "tools": tools,
        "add_generation_prompt": prompts,
        "continue_final_message": continues,
        "chat_template_kwargs": variables,
    }
    return partial(Template.of_conversation, options=options)


def _refuse_if_given(**arguments: object) -> None:
    """Scripts for vLLM pass these on even when they are None."""
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} must be None; {_INSTEAD[name]}.")


def _progress_bar(prompts: int, *, shown: bool) -> Any:
    """It shares nothing with other bars, since Ctrl-C can leave tqdm's lock held, which would hang other threads."""

    class Bar(tqdm):  # type: ignore[misc]
        monitor_interval = 0
        _instances: ClassVar[weakref.WeakSet[Any]] = weakref.WeakSet()

    Bar.set_lock(threading.RLock())
    return Bar(total=prompts, desc="Processed prompts", unit="prompt", miniters=1, disable=not shown)


class LLM(_Model):
    """A model in processes of its own, with no HTTP port. `settings` are the flags of `baton serve`.

    Bad settings or prompts raise ValueError, and a failure of the engine raises RuntimeError.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: object) -> None:
        super().__init__(model, settings)
        try:
            self._service = self._background.started.result()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Returns once the model's processes have ended."""
        self._background.close()

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        lora_request: None = None,
    ) -> list[RequestOutput]:
        """Continues each prompt. The outputs are in the prompts' order."""
        _refuse_if_given(lora_request=lora_request)
        return self._run(self._prepare(Template.of_prompt, as_prompts(prompts), sampling_params), use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = True,
        *,
        tools: Tools | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        chat_template: None = None,
        lora_request: None = None,
    ) -> list[RequestOutput]:
        """Answers each conversation, which is a list of OpenAI's messages."""
        _refuse_if_given(chat_template=chat_template, lora_request=lora_request)
        prepare = _chat(tools, add_generation_prompt, continue_final_message, chat_template_kwargs)
        return self._run(self._prepare(prepare, as_conversations(messages), sampling_params), use_tqdm)

    def reset_prefix_cache(self) -> bool:
        self._background.submit(self._service.backend.flush_cache).result()
        return True

    def _prepare(
        self, prepare: Prepare, prompts: Sequence[object], params: SamplingParams | Sequence[SamplingParams] | None
    ) -> list[Request]:
        """All of them first, so that a bad one costs no work, and in order, so that `seed` gives each the same seed."""
        if not isinstance(params, Sequence):
            templates = [self._template(self._service, params)] * len(prompts)
        elif len(params) == len(prompts):
            templates = [self._template(self._service, own) for own in params]
        else:
            raise ValueError(f"There are {len(prompts)} prompts, but {len(params)} sampling_params.")
        requests = []
        for index, (template, prompt) in enumerate(zip(templates, prompts, strict=True)):
            with as_python_errors(f"Prompt {index}: "):
                requests.append(prepare(template, next(self._request_ids), prompt))
        return requests

    def _run(self, requests: list[Request], use_tqdm: bool) -> list[RequestOutput]:
        service, background = self._service, self._background
        outputs: dict[str, RequestOutput | None] = dict.fromkeys(request.id for request in requests)
        waiting = deque(requests)
        requests.clear()  # each is freed as it ends
        finished: SimpleQueue[RequestOutput | None] = SimpleQueue()

        async def work() -> None:
            while waiting:
                request = waiting.popleft()
                async with background.places, running(service, request) as generation:
                    answers = request.answers(service)
                    while deltas := await generation.read():
                        for delta in deltas:
                            answers.add(delta)
                finished.put(answers.so_far())

        async def run() -> None:
            await check_grammars(service, waiting)
            workers = min(len(waiting), background.most_requests)
            await run_all(work() for _ in range(workers))

        call = background.submit(run)
        try:
            call.add_done_callback(lambda _: finished.put(None))
            with _progress_bar(len(outputs), shown=use_tqdm) as bar:
                while output := finished.get():
                    outputs[output.request_id] = output
                    bar.update()
            call.result()
        finally:
            call.cancel()  # after Ctrl-C, this aborts the requests
        return [output for output in outputs.values() if output]


class AsyncLLM(_Model):
    """`LLM` for asyncio. The model loads in the background, and `async with` or the first call waits for it."""

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: object) -> None:
        super().__init__(model, settings)

    async def __aenter__(self) -> Self:
        try:
            await asyncio.wrap_future(self._background.started)
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Returns once the model's processes have ended."""
        self._background.begin_to_close()
        await asyncio.wrap_future(self._background.ended)

    def generate(
        self, prompt: PromptType, sampling_params: SamplingParams | None = None, request_id: str | None = None
    ) -> AsyncGenerator[RequestOutput, None]:
        """Streams the answers to one prompt. Leaving the loop, or cancelling its task, aborts the request."""
        return self._stream(Template.of_prompt, prompt, sampling_params, request_id)

    def chat(
        self,
        messages: Conversation,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        tools: Tools | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Streams the answers to one conversation."""
        prepare = _chat(tools, add_generation_prompt, continue_final_message, chat_template_kwargs)
        return self._stream(prepare, messages, sampling_params, request_id)

    async def _stream(
        self, prepare: Prepare, prompt: object, params: SamplingParams | None, request_id: str | None
    ) -> AsyncGenerator[RequestOutput, None]:
        background = self._background
        service = await asyncio.wrap_future(background.started)
        with as_python_errors():
            request = prepare(self._template(service, params), request_id or next(self._request_ids), prompt)
        mailbox = _Mailbox()

        async def work() -> None:
            async with background.places, running(service, request) as generation:
                while deltas := await generation.read():
                    mailbox.put(deltas)

        answers = request.answers(service)
        call = background.submit(work)
        try:
            call.add_done_callback(mailbox.close)
            while deltas := await mailbox.take():
                for delta in deltas:
                    answers.add(delta)
                yield answers.take_news() if request.params.output_kind == "delta" else answers.so_far()
            call.result()
        finally:
            call.cancel()


class _Mailbox:
    """Carries deltas from the engine's loop to the caller's. A slow reader gets more at a time."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._deltas: deque[Delta] = deque()
        self._is_closed = False
        self._has_news = asyncio.Event()

    def put(self, deltas: list[Delta]) -> None:
        self._deltas += deltas
        with suppress(RuntimeError):  # the reader's loop has closed
            self._loop.call_soon_threadsafe(self._has_news.set)

    def close(self, _: Future[None]) -> None:
        self._is_closed = True
        self.put([])

    async def take(self) -> list[Delta]:
        """None are left once it returns none."""
        while not (self._is_closed or self._deltas):
            await self._has_news.wait()
            self._has_news.clear()
        return [self._deltas.popleft() for _ in range(len(self._deltas))]

"""A scripted backend behind the real fronts, on loopback."""

import asyncio
import functools
import json
import socket
import threading
import time
from array import array
from contextlib import contextmanager
from unittest import mock

import httpx
import openai
import uvicorn
import uvloop
from llguidance import LLTokenizer

from baton.common.checkpoints.tokenizer import export
from baton.common.grammar.matchers import compile_grammar
from baton.common.grammar.protocol import Source
from baton.common.messages import Error, Failed, Generated, Logprob
from baton.router.front.app import create_app
from baton.router.front.connection import http_config
from baton.router.generate import service as service_module
from baton.router.generate.service import Service
from baton.router.grammars.grammar import for_byte_vocabulary
from baton.router.intake.keys import Keys
from benchmarks.harness.checkpoints import EOS, VOCAB_SIZE

BROKE = Error("internal", "It broke.")
export_once = functools.cache(export)


def score(token, top):
    value = -1 - token / 1000
    return None if top is None else Logprob(value, tuple((token + rank, value - rank) for rank in range(top)))


def experts_of(tokens):
    return array("h", [token + each for token in tokens for each in (0, 700)])


class FakeBackend:
    """Plays `script`, a list of token ids, to every choice. An `Error` in it fails the choice. It then falls silent.

    A string in it names the weights that draw the tokens after it.
    """

    def __init__(self):
        self.reset()

    def reset(self):
        self.ready, self.context_length, self.pool_tokens = True, 2048, 4096
        self.script = [40, 41, 42, EOS]
        self.refusal = self.problem = self.model = None
        self.cached_tokens = self.turned_away = 0
        self.holds_calls = False
        self.listeners = {}
        self.prompts, self.aborts, self.live, self.flushes = [], [], {}, 0

    def note_turned_away(self):
        self.turned_away += 1

    def submit(self, prompts, listener):
        if self.refusal:
            raise self.refusal
        self.prompts += prompts
        self.listeners[prompts[0].call_id] = listener
        for prompt in prompts:
            for choice in reversed(range(prompt.n)):  # choice 0, which brings the prompt's logprobs, speaks last
                self.live[prompt.call_id, prompt.index, choice] = asyncio.create_task(self.play(prompt, choice))

    async def play(self, prompt, choice):
        sampling, key = prompt.sampling, (prompt.call_id, prompt.index, choice)
        count = 0
        for token in self.script:
            if isinstance(token, str):
                prompt.weight_version = token
                continue
            count += 1
            if isinstance(token, Error):
                event = Failed(0, 1, token)
            else:
                finish = "length" if count == sampling.max_tokens else None
                finish = "stop" if token in sampling.stop_token_ids else finish
                before = (prompt.tokens if count == 1 else [self.script[count - 2]]) * sampling.routed_experts
                event = Generated(0, 1, token, score(token, sampling.logprobs), finish, experts_of(before).tobytes())
            if count == 1 and choice == 0 and isinstance(event, Generated):
                prompt.cached_tokens = self.cached_tokens
                if prompt.top_logprobs is not None:
                    prompt.logprobs = [score(token, prompt.top_logprobs) for token in prompt.tokens[1:]]
            if isinstance(event, Failed) or event.finish:
                del self.live[key]
            self.listeners[prompt.call_id](prompt, choice, event)
            if key not in self.live:
                return
            await asyncio.sleep(0)

    def abort(self, call_id, index=None, choice=None):
        self.aborts.append((call_id, index, choice))
        for key in [key for key in self.live if key[0] == call_id and (index is None or key[1:] == (index, choice))]:
            self.live.pop(key).cancel()

    async def flush_cache(self):
        self.flushes += 1

    async def state(self):
        return {"requests": {"queued": 0, "running": len(self.live)}}


def make_service(folder, edit_tokenizer=lambda exported: exported, **options):
    fixed = {"model": "org/tiny", "served_name": "tiny", "vocab_size": VOCAB_SIZE, "eos_token_ids": [EOS]}
    fixed["routed_experts"] = len(experts_of([0]))
    with mock.patch.object(service_module, "export", lambda folder: edit_tokenizer(export_once(folder))):
        return Service(FakeBackend(), folder=folder, **{**fixed, "chat_template": None, "keys": Keys(), **options})


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.002)


def events_of(response):
    """The events of a stream, which must hold nothing else but pings."""
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    *frames, done, rest = response.content.decode().split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    frames = [frame for frame in frames if frame]
    assert all(frame.startswith("data: ") and len(frame.splitlines()) == 1 for frame in frames)
    return [json.loads(frame.removeprefix("data: ")) for frame in frames]


def named_events_of(response):
    """The events of a stream in which each is sent under its type's name."""
    *frames, rest = response.text.split("\n\n")
    assert (response.status_code, rest) == (200, ""), response.text
    lines = [frame.splitlines() for frame in frames]
    events = [json.loads(data.removeprefix("data: ")) for _, data in lines]
    assert [name for name, _ in lines] == [f"event: {event['type']}" for event in events]
    return events


class Front:
    def __init__(self, service, app, port, loop):
        self.service, self.backend, self.app, self.port, self.loop = service, service.backend, app, port, loop
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False, verify=False)

    @functools.cached_property
    def openai(self):
        url = f"http://127.0.0.1:{self.port}/v1"
        return openai.OpenAI(base_url=url, api_key="none", max_retries=0, _strict_response_validation=True)

    def ids(self, text):
        return self.service.tokenizer.encode(text, add_special_tokens=False)

    def say(self, text):
        self.backend.script = [*self.ids(text), EOS]

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def stream(self, path, **body):
        return events_of(self.http.post(path, json={**body, "stream": True}))

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(60)

    @property
    def prompt(self):
        """The text of the last prompt that reached the backend."""
        return self.service.tokenizer.decode(self.backend.prompts[-1].tokens)


@contextmanager
def serving(service):
    app = create_app(service)
    server = uvicorn.Server(http_config(app, lifespan="off"))
    loop = uvloop.new_event_loop()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        front = Front(service, app, listener.getsockname()[1], loop)
        thread = threading.Thread(target=loop.run_until_complete, args=(server.serve([listener]),))
        thread.start()
        try:
            until(lambda: server.started)
            yield front
        finally:
            front.http.close()
            server.should_exit = server.force_exit = True
            thread.join()
            loop.close()


@contextmanager
def connection(front, path, **body):
    """A client that sends a request, reads only if told to, and hangs up at the end."""
    raw = json.dumps(body).encode()
    with socket.create_connection(("127.0.0.1", front.port), timeout=60) as client:
        client.sendall(b"POST %b HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b" % (path.encode(), len(raw), raw))
        yield client


@contextmanager
def stuck_tokenizer(front, monkeypatch):
    """Tokenizing any text blocks until the end of the block. Yields an event that says that it has begun."""
    entered, release, encode = threading.Event(), threading.Event(), front.service.tokenizer.encode

    def blocking(*arguments, **options):
        entered.set()
        release.wait(60)
        return encode(*arguments, **options)

    monkeypatch.setattr(front.service.tokenizer, "encode", blocking)
    try:
        yield entered
    finally:
        release.set()


def allows(grammar, text):
    """`grammar` is a constraint, or what `Sampling.grammar` holds."""
    source = Source.decode(grammar) if isinstance(grammar, str) else grammar.source
    matcher = compile_grammar(LLTokenizer("byte"), for_byte_vocabulary(source))
    assert not matcher.is_error()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

"""The router's processor time on each front, for a request and for a streamed token, on short and long inputs.

    python -m benchmarks.fronts [--only NAME]

The router is real and its pipelines are scripted, so grammars are built and checked, but mask nothing.
A request's time lasts until its first token. The stall is the event loop's longest turn, in a second run.
A token's time includes its share of a step's, which 32 streams divide on short inputs, and only 4 on long ones.
"""

import argparse
import asyncio
import json
import re
import sys
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import grpc
import tokenizers
import uvloop

from baton.common.errors import UserError
from baton.router.front.baton_pb2 import GenerateRequest
from benchmarks import servers
from benchmarks.harness.lone_router import LoneRouter, lone_router

SENTENCE = "A runner hands the baton to the next one, and every chunk has exactly one owner at any moment. "
SCHEMA = {
    "type": "object",
    "properties": {name: {"type": "string", "description": SENTENCE} for name in ("path", "old", "new", "why")},
    "required": ["path", "old", "new", "why"],
    "additionalProperties": False,
}
FUNCTIONS = [{"name": f"edit_{number}", "description": SENTENCE} for number in range(20)]
TOKENS = 64  # of each answer
TOP = 5


class Input(NamedTuple):
    name: str
    messages: int
    tokens: int  # about, in all the messages
    streams: int


INPUTS = [Input("short", messages=1, tokens=20, streams=32), Input("100,000", messages=201, tokens=100_000, streams=4)]
Case = tuple[str, str, dict[str, Any]]  # its name, its route and its fields


def cases(texts: list[str], ids: list[int]) -> Iterator[Case]:
    roles = ("user", "assistant")
    messages = [{"role": roles[index % 2], "content": text} for index, text in enumerate(texts)]
    text, schema = "".join(texts), json.dumps(SCHEMA)
    functions = [function | {"parameters": SCHEMA} for function in FUNCTIONS]
    named_schema = {"name": "edit", "schema": SCHEMA}

    route, plain = "/v1/completions", {"max_tokens": TOKENS, "stream": True}
    yield "completions", route, plain | {"prompt": text}
    yield "completions, ids", route, plain | {"prompt": ids}
    yield "completions, logprobs", route, plain | {"prompt": text, "logprobs": TOP}

    route, chat = "/v1/chat/completions", plain | {"messages": messages}
    yield "chat", route, chat
    yield "chat, tools", route, chat | {"tools": [{"type": "function", "function": each} for each in functions]}
    yield "chat, schema", route, chat | {"response_format": {"type": "json_schema", "json_schema": named_schema}}
    yield "chat, logprobs", route, chat | {"logprobs": True, "top_logprobs": TOP}

    route = "/v1/messages"
    yield "Messages", route, chat
    yield "Messages, tools", route, chat | {"tools": [each | {"input_schema": SCHEMA} for each in FUNCTIONS]}
    yield "Messages, schema", route, chat | {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}

    route, response = "/v1/responses", {"input": messages, "max_output_tokens": TOKENS, "stream": True}
    yield "Responses", route, response
    yield "Responses, tools", route, response | {"tools": [each | {"type": "function"} for each in functions]}
    yield "Responses, schema", route, response | {"text": {"format": named_schema | {"type": "json_schema"}}}

    route, params = "/generate", {"max_new_tokens": TOKENS}
    generate = {"text": text, "sampling_params": params, "stream": True}
    yield "/generate", route, generate
    yield "/generate, schema", route, generate | {"sampling_params": params | {"json_schema": schema}}
    yield "/generate, logprobs", route, generate | {"return_logprob": True, "top_logprobs_num": TOP}

    call = {"text": text, "sampling": {"max_tokens": TOKENS}}
    yield "gRPC", "grpc", call
    yield "gRPC, schema", "grpc", call | {"json_schema": schema}
    yield "gRPC, logprobs", "grpc", call | {"logprobs": TOP}


class Clients:
    def __init__(self, router: LoneRouter, http: aiohttp.ClientSession, channel: grpc.aio.Channel) -> None:
        self._router = router
        self._http = http
        self._generate = channel.unary_stream("/baton.v1.Baton/Generate", GenerateRequest.SerializeToString)

    async def _stream(self, route: str, fields: dict[str, Any]) -> AsyncIterator[bytes]:
        if route == "grpc":
            async for reply in self._generate(GenerateRequest(**fields)):
                yield reply
            return
        async with self._http.post(route, json=fields) as response:
            if response.status != 200:
                raise UserError(f"{route} answered {response.status}: {await response.text()}")
            async for part in response.content.iter_any():
                if b'"error":{' in part:
                    raise UserError(f"{route} failed: {part.decode()}")
                yield part

    async def measure(self, route: str, fields: dict[str, Any], count: int, stalls: bool) -> tuple[float, ...]:
        """Seconds for a request, for a token, and of the longest turn."""

        async def finish(stream: AsyncIterator[bytes]) -> None:
            async for _ in stream:
                pass

        router, streams = self._router, [self._stream(route, fields) for _ in range(count)]
        router.pipelines.held = True
        router.read_meter(then_watch_stalls=stalls)
        await asyncio.gather(*map(anext, streams))
        first = router.read_meter(then_watch_stalls=stalls)
        router.pipelines.held = False
        await asyncio.gather(*map(finish, streams))
        rest = router.read_meter()
        longest_turn = max(first.longest_turn, rest.longest_turn)
        return first.processor / count, rest.processor / count / (TOKENS - 1), longest_turn


async def run(router: LoneRouter, folder: Path, only: str) -> None:
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    sentence = router.pipelines.script = tokenizer.encode(SENTENCE.strip(), add_special_tokens=False).ids
    print(f"{'':24}{'input':>8}{'ms a request':>14}{'µs a token':>12}{'stall, ms':>11}")
    async with (
        aiohttp.ClientSession(router.server.url) as http,
        grpc.aio.insecure_channel(router.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        clients = Clients(router, http, channel)
        for given in INPUTS:
            sentences = max(round(given.tokens / given.messages / len(sentence)), 1)
            texts = [SENTENCE * sentences] * given.messages
            for name, route, fields in cases(texts, sentence * sentences * given.messages):
                if re.search(only, f"{name} {given.name}"):
                    if given is INPUTS[0]:  # a route's first request builds what the later ones share
                        await clients.measure(route, fields, 1, stalls=False)
                    request, token, _ = await clients.measure(route, fields, given.streams, stalls=False)
                    *_, turn = await clients.measure(route, fields, given.streams, stalls=True)
                    print(f"{name:24}{given.name:>8}{request * 1e3:14.2f}{token * 1e6:12.1f}{turn * 1e3:11.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=servers.DEFAULT_MODEL, help="for its tokenizer (default: %(default)s)")
    parser.add_argument("--only", default="", help="a regular expression for the rows to measure")
    arguments = parser.parse_args()
    print(servers.machine())
    folder = servers.model_folder(arguments.model)
    with lone_router(folder) as router:
        uvloop.run(run(router, folder, arguments.only))


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(str(error))

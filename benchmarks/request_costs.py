"""What each size that a client controls costs the router: at its usual value, at ten times that, and at its limit.

    python -m benchmarks.request_costs [--only NAME]

It runs a real server on a tiny random model, so the router's work is a large part of all the work. For each request it
reports the router's processor time, the growth of the router's peak memory, and the longest that /health took
meanwhile, which bounds how long the event loop was held. Memory that the router has freed but kept is not counted
again, so a small figure means "no more than an earlier row".
"""

import argparse
import http.client
import json
import re
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from baton.router.front.baton_pb2 import GenerateRequest
from baton.router.intake import limits
from benchmarks.harness.checkpoints import VOCAB_SIZE, write_checkpoint
from benchmarks.harness.cluster import Server

CONTEXT = 2**15
LETTER_A = 67  # in the tiny model's vocabulary
Request = tuple[str, dict[str, Any]]


def completion(**fields: Any) -> Request:
    return "/v1/completions", {"prompt": "Hi", "max_tokens": 1, "ignore_eos": True, "temperature": 0} | fields


def chat(**fields: Any) -> Request:
    return "/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1} | fields


def rendered(**fields: Any) -> Request:
    """A chat's parsing, rendering and tokenizing, without the model's time for so long a prompt."""
    return "/tokenize", chat(**fields)[1]


def ids(count: int) -> list[int]:
    return [3 + index * 7 % 380 for index in range(count)]


def tool(number: int) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {name: {"type": "string"} for name in "abcd"}}
    return {"function": {"name": f"f{number}", "description": "Does a thing.", "parameters": parameters}}


def past_call(size: int) -> list[dict[str, Any]]:
    call = {"function": {"name": "f", "arguments": json.dumps({"a": [1.5] * size})}}
    return [{"role": "assistant", "tool_calls": [call]}]


def only_a(**fields: Any) -> Request:
    return completion(logit_bias={LETTER_A: 100}, **fields)


def near_stops(count: int, length: int) -> list[str]:
    return ["a" * (length - 4) + f"{number:03x}a" for number in range(count)]


def generate(tokens: int) -> Request:
    params = {"max_new_tokens": tokens, "ignore_eos": True}
    return "/generate", {"text": "Hi", "sampling_params": params, "stream": True, "return_logprob": True}


def scored_grpc(tokens: int) -> Request:
    return "grpc", {"token_ids": ids(tokens), "prompt_logprobs": 64, "sampling": {"max_tokens": 1}}


@dataclass
class Size:
    name: str
    usual: int
    largest: int  # the limit, or as near as this model can run in seconds
    make: Callable[[int], Request]


SIZES = [
    Size("bytes of an ignored field", 100_000, limits.BODY_BYTES - 200, lambda size: completion(user="a" * size)),
    Size("escapes in a string", 10_000, limits.BODY_BYTES // 2 - 200, lambda size: completion(user="\\" * size)),
    Size(
        "keys of an object",
        1000,
        limits.JSON_STRINGS - 20,
        lambda size: completion(metadata=dict.fromkeys(range(size))),
    ),
    Size("arrays", 1000, limits.JSON_CONTAINERS - 20, lambda size: completion(metadata=[[]] * size)),
    Size("characters to tokenize", 20_000, 2**21, lambda size: ("/tokenize", {"prompt": "1" * size})),
    Size("emoji to tokenize", 2000, 2**20, lambda size: ("/tokenize", {"prompt": "😀" * size})),
    Size("ids to detokenize", 5000, 2**21 - 20, lambda size: ("/detokenize", {"tokens": ids(size)})),
    Size("prompt tokens", 1000, 30_000, lambda size: completion(prompt=ids(size))),
    Size("prompts of 100 tokens", 32, limits.CHOICES, lambda size: completion(prompt=[ids(100)] * size)),
    Size("prompts of 1,000 tokens", 32, 2000, lambda size: completion(prompt=[ids(1000)] * size)),
    Size("n", 4, limits.N, lambda size: completion(n=size, max_tokens=64)),
    Size("n of a 10,000-token prompt", 4, limits.N, lambda size: completion(prompt=ids(10_000), n=size, max_tokens=2)),
    Size("output tokens, streamed", 200, 4000, lambda size: completion(max_tokens=size, stream=True)),
    Size("output tokens, whole", 200, 4000, lambda size: completion(max_tokens=size)),
    Size("output tokens, /generate stream", 200, 4000, generate),
    Size(
        "alternatives in chat, n 16", 5, 64, lambda size: chat(logprobs=True, top_logprobs=size, n=16, max_tokens=200)
    ),
    Size(
        "echoed tokens, 64 alternatives", 500, 16_000, lambda size: completion(prompt=ids(size), echo=True, logprobs=64)
    ),
    Size("n of 500 such tokens", 4, limits.N, lambda size: completion(prompt=ids(500), echo=True, logprobs=64, n=size)),
    Size("near stop strings", 4, 1024, lambda size: only_a(stop=near_stops(size, 1024), max_tokens=1200)),
    Size("length of 1,024 of them", 16, 1024, lambda size: only_a(stop=near_stops(1024, size), max_tokens=1200)),
    Size("n with 1,024 of them", 4, limits.N, lambda size: only_a(stop=near_stops(1024, 1024), n=size, max_tokens=100)),
    Size("logit_bias entries", 30, VOCAB_SIZE, lambda size: completion(logit_bias=dict.fromkeys(range(size), 1))),
    Size("messages", 50, limits.MESSAGES, lambda size: rendered(messages=[{"role": "user", "content": "Hi"}] * size)),
    Size("tools", 20, limits.TOOLS, lambda size: rendered(tools=[tool(number) for number in range(size)])),
    Size("values in a past call", 100, 100_000, lambda size: rendered(messages=past_call(size))),
    Size("gRPC scored tokens", 500, 16_000, scored_grpc),
    Size("gRPC ids, refused", 100_000, 2**24 - 20, lambda size: ("grpc", {"token_ids": [5] * size})),
    Size("gRPC stops, refused", 2000, 2**23 - 20, lambda size: ("grpc", {"sampling": {"stop": [""] * size}})),
]


class Router:
    def __init__(self, server: Server) -> None:
        self._address = server.url.removeprefix("http://")
        self._proc = Path(f"/proc/{server.process.pid}")
        options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
        channel = grpc.insecure_channel(re.findall(r"gRPC API listens on (\S+)", server.log)[0], options)
        self._generate = channel.unary_stream("/baton.v1.Baton/Generate")

    def _seconds(self) -> float:
        nanoseconds = 0
        for thread in self._proc.glob("task/*/schedstat"):
            with suppress(OSError):
                nanoseconds += int(thread.read_text().split()[0])
        return nanoseconds / 1e9

    def _peak(self) -> int:
        return int(re.findall(r"VmHWM:\s*(\d+)", (self._proc / "status").read_text())[0]) * 1024

    def _send(self, path: str, body: bytes) -> str:
        if path == "grpc":
            call = self._generate(body)
            with suppress(grpc.RpcError):
                list(call)
            return "200" if call.code() == grpc.StatusCode.OK else call.code().name[:7]
        connection = http.client.HTTPConnection(self._address)
        connection.request("POST", path, body)
        response = connection.getresponse()
        while response.read(2**18):
            pass
        connection.close()
        return str(response.status)

    def _probe(self, done: threading.Event, waits: list[float]) -> None:
        connection = http.client.HTTPConnection(self._address)
        while not done.wait(0.005):
            began = time.perf_counter()
            connection.request("GET", "/health")
            connection.getresponse().read()
            waits.append(time.perf_counter() - began)
        connection.close()

    def measure(self, path: str, fields: dict[str, Any]) -> tuple[str, float, float, float]:
        """Status, milliseconds, MiB and the longest wait. The request is sent twice, as the probe costs time too."""
        body = GenerateRequest(**fields).SerializeToString() if path == "grpc" else json.dumps(fields).encode()
        (self._proc / "clear_refs").write_text("5")  # resets the peak
        peak, seconds = self._peak(), self._seconds()
        status = self._send(path, body)
        seconds, peak = self._seconds() - seconds, self._peak() - peak
        done, waits = threading.Event(), [0.0]
        probe = threading.Thread(target=self._probe, args=(done, waits))
        probe.start()
        self._send(path, body)
        done.set()
        probe.join()
        return status, seconds * 1e3, peak / 2**20, max(waits) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="a regular expression for the names of the sizes to measure")
    only = parser.parse_args().only
    flags = ["--prefill-pp", 1, "--max-total-tokens", 2**17, "--grpc-port", 0]
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(folder, num_hidden_layers=1, max_position_embeddings=CONTEXT)
        with Server(folder, *flags) as server:
            assert server.http.post("/tokenize", json={"prompt": "a"}).json()["tokens"] == [LETTER_A]
            router = Router(server)
            router.measure(*completion())
            print(f"{'':32}{'value':>12}{'status':>8}{'ms':>9}{'MiB':>7}{'/health ms':>12}")
            for size in SIZES:
                if re.search(only, size.name):
                    for name, value in ((size.name, size.usual), ("", 10 * size.usual), ("", size.largest)):
                        status, spent, grown, wait = router.measure(*size.make(value))
                        print(f"{name:32}{value:12,}{status:>8}{spent:9.1f}{grown:7.1f}{wait:12.0f}", flush=True)


if __name__ == "__main__":
    main()

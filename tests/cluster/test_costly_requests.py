"""Requests that are legal but costly, on one real server. Each may cost its sender, and must harm nobody else."""

import json
import re
import resource
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import grpc
import httpx
import psutil
import pytest

from baton.router.front.baton_pb2 import GenerateRequest
from baton.router.intake import limits
from benchmarks.harness.checkpoints import random_prompt
from benchmarks.harness.cluster import BATON, Server, wait_for
from tests.support.grammars import chained_definitions, fork_servers, optional_properties
from tests.support.streams import bits

COMPLETIONS = "/v1/completions"
OPEN_FILES = 1024
MOST_GROWTH = 512 * 2**20
BYSTANDER = {"prompt": random_prompt(20, seed=13), "max_tokens": 16}


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("costly") / "model")
    command = ("sh", "-c", f'ulimit -n {OPEN_FILES} && exec "$@"', "sh", *BATON)
    with Server(folder, "--prefill-pp", 1, "--max-total-tokens", 2**17, "--grpc-port", 0, command=command) as server:
        server.bystander_bits = bits(server.complete(**BYSTANDER))
        yield server


def tree_memory(server):
    total = 0
    for process in (psutil.Process(server.process.pid), *server.descendants()):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


@contextmanager
def unharmed(server):
    """Throughout the block and once after it: /health answers, streams keep their bits, and memory stays bounded."""
    done = threading.Event()
    before = tree_memory(server)

    def repeat(check):
        while not done.wait(0.1):
            check()
        check()

    def memory():
        assert tree_memory(server) - before < MOST_GROWTH

    def health():  # on a new connection each time, as a probe does
        assert httpx.get(f"{server.url}/health", timeout=20, trust_env=False, verify=False).status_code == 200

    def stream():
        assert bits(*server.stream(**BYSTANDER)) == server.bystander_bits

    with ThreadPoolExecutor(3) as threads:
        checks = [threads.submit(repeat, check) for check in (memory, health, stream)]
        try:
            yield
        finally:
            done.set()
    for check in checks:
        check.result()
    assert {pipeline["epoch"] for pipeline in server.assert_clean()["pipelines"]} == {1}
    assert "Traceback" not in server.log


def address(server):
    return server.http.base_url.host, server.http.base_url.port


def grpc_port(server):
    return int(re.search(r"gRPC API listens on \S+:(\d+)", server.log)[1])


def test_120_bodies_of_the_largest_size_take_turns(server):
    good = json.dumps({"prompt": "Hi", "max_tokens": 1, "user": "a" * (limits.BODY_BYTES - 100)}).encode()
    bad = b"[" * 100 + good[100:]  # as large to receive, and quicker to parse

    def send(body):
        with socket.create_connection(address(server), timeout=240) as client:
            client.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % len(body))
            client.sendall(body)
            return int(client.recv(4096).split()[1])

    with unharmed(server), ThreadPoolExecutor(120) as threads:
        statuses = set(threads.map(send, [good, *[bad] * 9] * 12))
    assert statuses - {429} == {200, 400}


def test_grpc_messages_of_the_largest_size_take_turns(server):
    message = GenerateRequest(text="a" * (limits.BODY_BYTES - 100)).SerializeToString()
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]  # a connection for each channel
    with unharmed(server), ExitStack() as stack:
        channels = [
            stack.enter_context(grpc.insecure_channel(f"127.0.0.1:{grpc_port(server)}", options)) for _ in range(40)
        ]
        calls = [channel.stream_unary("/baton.v1.Baton/Generate").future(iter([message])) for channel in channels]
        codes = {call.code().name for call in calls}
    assert codes - {"RESOURCE_EXHAUSTED"} == {"INVALID_ARGUMENT"}


def test_128_choices_share_the_logprobs_of_their_prompt(server):
    body = {"prompt": random_prompt(500), "echo": True, "logprobs": 64, "max_tokens": 0}
    one = server.http.post(COMPLETIONS, json=body).content
    choice = one[one.index(b'"text"') : one.index(b'}],"usage"')]
    with unharmed(server):
        many = server.http.post(COMPLETIONS, json=body | {"n": 128}).content
    assert len(json.loads(one)["choices"][0]["logprobs"]["tokens"]) == 500
    assert many.count(choice) == 128


def test_stop_strings_that_all_nearly_match_hold_back_the_text_and_nothing_else(server):
    (letter,) = server.http.post("/tokenize", json={"prompt": "a"}).json()["tokens"]
    stops = ["a" * length + "b" for length in range(limits.STOP_CHARACTERS)]
    with unharmed(server):
        reply = server.complete("Hi", 300, stop=stops, logit_bias={letter: 100})
    assert reply["choices"][0]["text"] == "a" * 300


def test_more_silent_connections_than_open_files_are_closed_oldest_first(server):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with ExitStack() as stack, unharmed(server):
        silent = [stack.enter_context(socket.create_connection(address(server), timeout=20)) for _ in range(1100)]
        for _ in range(400):
            stack.enter_context(socket.create_connection(("127.0.0.1", grpc_port(server)), timeout=20))
        assert [client.recv(1) for client in silent[:300]] == [b""] * 300
        wait_for(lambda: psutil.Process(server.process.pid).num_fds() < OPEN_FILES * 7 // 8, "files to be closed")


def test_the_router_never_returns_to_the_models_folder(server, tmp_path):
    chat = {"messages": [{"role": "user", "content": "Hi é"}], "seed": 1, "max_tokens": 8, "logprobs": True}
    before = server.http.post("/v1/chat/completions", json=chat).json()["choices"]
    moved = shutil.move(server.model, tmp_path / "moved")
    try:
        assert server.http.post("/v1/chat/completions", json=chat).json()["choices"] == before
    finally:
        shutil.move(moved, server.model)


def test_a_long_chain_of_definitions_is_served_and_one_that_overflows_the_stack_is_refused(server):
    def chat(definitions):
        response_format = {"type": "json_schema", "json_schema": {"schema": chained_definitions(definitions)}}
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "response_format": response_format}
        return server.http.post("/v1/chat/completions", json=body)

    with unharmed(server):
        served, refused = chat(1200), chat(2600)
    assert served.json()["choices"][0]["message"]["content"].startswith("{")
    assert refused.status_code == 400
    assert refused.json()["error"]["message"].endswith("cannot be compiled: it is nested too deeply")


def test_128_choices_of_a_regex_whose_automaton_explodes_are_served(server):
    regex = ".*[aeiou].{20}"
    with unharmed(server):
        choices = server.complete("Hi", 500, guided_regex=regex, n=128, temperature=1, seed=1, logprobs=None)["choices"]
    finished = [choice["text"] for choice in choices if choice["finish_reason"] == "stop"]
    assert len(choices) == 128 and finished
    assert all(re.fullmatch(regex, text) for text in finished)


def test_a_regex_that_allocates_gigabytes_is_refused(server):
    with unharmed(server):
        reply = server.http.post(COMPLETIONS, json={"prompt": "Hi", "guided_regex": "a?" * 32_000})
    assert reply.status_code == 400
    assert reply.json()["error"]["param"] == "guided_regex"
    assert "MiB of memory" in reply.json()["error"]["message"]


def test_slow_schemas_hold_up_no_other_grammar_and_a_hang_up_ends_their_work(server):
    server.complete("Hi", guided_choice=["flow"])
    [fork_server] = fork_servers(server.process.pid)

    def workers():
        for worker in fork_server.children():
            with suppress(psutil.NoSuchProcess):
                yield worker.as_dict(["status", "nice", "cpu_times"])

    def busy_workers():
        return [worker for worker in workers() if worker["status"] == psutil.STATUS_RUNNING]

    def grammar_seconds():
        return fork_server.cpu_times().children_user + sum(worker["cpu_times"].user for worker in workers())

    with unharmed(server):
        with ExitStack() as clients:
            for prefix in "abcd":
                body = json.dumps({"prompt": "Hi", "guided_json": optional_properties(10_000, prefix)}).encode()
                client = clients.enter_context(socket.create_connection(address(server), timeout=240))
                client.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % len(body))
                client.sendall(body)
            wait_for(
                lambda: any(each["nice"] > fork_server.nice() for each in busy_workers()), "a schema to reach tier 1"
            )
            assert server.complete("Hi", guided_choice=["ebb"])["choices"][0]["text"] == "ebb"
            wait_for(busy_workers, "the schemas to be compiling still")
        spent = grammar_seconds()
        wait_for(lambda: not busy_workers(), "the work to end")
    assert not busy_workers()
    assert grammar_seconds() - spent < 5  # each of the four needs about twice that


def test_a_stream_keeps_its_bits_when_its_grammars_processes_die_and_the_models_folder_is_gone(server, tmp_path):
    request = {"prompt": "Hi", "max_tokens": 600, "guided_regex": "([a-z]+[0-9]){1000}", "temperature": 1, "seed": 1}
    expected = bits(server.complete(**request))
    [fork_server] = fork_servers(server.process_of("decode-0/0").pid)
    moved = shutil.move(server.model, tmp_path / "moved")
    try:
        with unharmed(server):
            events = server.stream(**request)
            first = next(events)
            fork_server.kill()
            assert bits(first, *events) == expected
            assert bits(server.complete(**request)) == expected
    finally:
        shutil.move(moved, server.model)

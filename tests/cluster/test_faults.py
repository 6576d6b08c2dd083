"""Real processes under faults. Every answer is compared, bit for bit, with that of an undisturbed server."""

import functools
import itertools
import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import pytest

from benchmarks.harness.checkpoints import random_prompt
from benchmarks.harness.cluster import is_alive, wait_for
from benchmarks.harness.replies import assert_tiles, bits, positions_run
from tests.support.faults import NAN_TOKEN, FaultyServer

POOL = 512
FLAGS = f"""--kv-cache-dtype float32 --chunked-prefill-size 16 --local-prefill-tokens 0 --max-total-tokens {POOL}
    --watchdog-timeout 3 --max-queued-requests 40"""
SEEDED = {"temperature": 1.0, "seed": 11}
SHARDS = ("prefill-0/0", "prefill-0/1", "decode-0/0")
# A rule that stops a prompt of 100 tokens there, and how many chunks decode has committed by then.
PHASES = {
    "prefill": ("pause", "prefill-*/0", 48, 2),  # the first stage runs the scheduler too, so it plans nothing more
    "transfer": ("hold", "prefill-*/1", 48, 3),
    "decode": ("pause", "decode-*/0", 108, 7),
}
seeds = itertools.count(1000)


@pytest.fixture(scope="module")
def server_over(tiny_model, tmp_path_factory):
    with ExitStack() as stack:

        @functools.cache
        def start(transport):
            folder = tmp_path_factory.mktemp("rules")
            return stack.enter_context(FaultyServer(folder, tiny_model, *FLAGS.split(), "--kv-transport", transport))

        yield start


@pytest.fixture
def transport():
    return "zmq"


@pytest.fixture
def server(server_over, transport):
    started = server_over(transport)
    started.rules.take_steps()
    logged = len(started.log)
    yield started
    started.rules.clear()
    print(started.log[logged:])
    started.assert_clean()


@pytest.fixture
def clients():
    with ThreadPoolExecutor(48) as pool:
        yield pool


both_transports = pytest.mark.parametrize("transport", ["zmq", "torch"])


def fresh_prompt(length=100):
    return random_prompt(length, seed=next(seeds))


def epochs(server):
    return {pipeline["id"]: pipeline["epoch"] for pipeline in server.assert_clean()["pipelines"]}


def counter(server, pipeline, name):
    return server.pipeline(pipeline)["counters"].get(name, 0)


def stop_in(server, phase, begin):
    """Call `begin`, and return its result and the shard that has stopped it in that phase."""
    kind, shards, at, commits = PHASES[phase]
    before = server.metric("baton_chunks_committed_total")
    server.rules.set(kind, shards, at=at)
    begun = begin()
    shard = server.rules.struck(kind)
    if phase != "decode":
        wait_for(lambda: server.metric("baton_chunks_committed_total") >= before + commits, "the first commits")
    return begun, shard


def lose_a_stage(server, cluster, clients, phase, victim, number, tokens=16, **fields):
    prompt, before = fresh_prompt(), epochs(server)
    process = server.process_of(victim)
    stream, _ = stop_in(server, phase, lambda: clients.submit(list, server.stream(prompt, tokens, **fields)))
    process.send_signal(number)
    server.rules.clear()
    events = stream.result()
    assert bits(*events) == bits(cluster.complete(prompt, tokens, **fields))
    wait_for(lambda: not is_alive(process), "the stage to be gone")
    before[victim.split("/")[0]] += 1
    wait_for(lambda: epochs(server) == before, "one replacement")
    return events


def kills(every):
    """Each kill costs a pipeline's start. So by default the signals alternate, and still meet every phase and stage."""
    signals = (signal.SIGKILL, signal.SIGSTOP)
    if every:
        return list(itertools.product(("zmq", "torch", "ipc"), signals, PHASES, SHARDS))
    places = itertools.product(PHASES, SHARDS)
    over_zmq = [("zmq", number, *place) for number, place in zip(itertools.cycle(signals), places)]
    # The transport matters to the stages that are sending or receiving. Here they get their other signal.
    others = zip(itertools.cycle(signals), SHARDS)
    return [*over_zmq, *(("torch", number, "transfer", victim) for number, victim in others)]


def pytest_generate_tests(metafunc):
    if "victim" in metafunc.fixturenames:
        metafunc.parametrize(("transport", "number", "phase", "victim"), kills(metafunc.config.option.every_kill))


def test_a_stream_survives_the_loss_of_any_stage(server, cluster, clients, number, phase, victim):
    events = lose_a_stage(server, cluster, clients, phase, victim, number, **SEEDED)
    if victim.startswith("prefill"):
        assert_tiles(server.trace(events[0]["id"])["chunks"], 0, 99)
        committed = 16 * PHASES[phase][3]
        for positions in positions_run(server.rules.take_steps()).values():
            early = [position for position in positions if position < committed]
            assert len(early) == len(set(early)), "a committed chunk was computed again"


def test_choices_with_penalties_and_a_schema_survive_a_killed_decode_stage(server, cluster, clients):
    schema = {"type": "array", "items": {"type": "integer"}, "minItems": 40}
    fields = {"n": 3, "presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.2, **SEEDED}
    fields["response_format"] = {"type": "json_schema", "json_schema": {"name": "numbers", "schema": schema}}
    events = lose_a_stage(server, cluster, clients, "decode", "decode-0/0", signal.SIGKILL, 40, **fields)
    assert len({tuple(choice) for choice in bits(*events).values()}) == 3
    assert server.trace(events[0]["id"])["attempts"] > 1


def test_other_pipelines_take_over_a_prompt_and_then_its_stream(server, cluster, clients):
    server.http.post("/admin/scale", json={"prefill": 2, "decode": 2}).raise_for_status()
    processes = {
        shard: server.process_of(shard) for shard in ("prefill-0/0", "prefill-1/0", "decode-0/0", "decode-1/0")
    }
    prompt = fresh_prompt()
    stream, first = stop_in(server, "prefill", lambda: clients.submit(list, server.stream(prompt, 16, **SEEDED)))
    server.rules.set("pause", first, at=0)
    processes[first].kill()
    server.rules.set("pause", "decode-*", at=108)
    decode = server.rules.struck("pause")
    (running,) = (each["id"] for each in server.get("/admin/requests")["requests"] if not each["outcome"])
    chunks = server.trace(running)["chunks"]
    assert_tiles(chunks, 0, 99)
    assert chunks[0]["computed_by"] == first.split("/")[0] != chunks[-1]["computed_by"]
    processes[decode].kill()
    server.rules.clear()
    assert bits(*stream.result()) == bits(cluster.complete(prompt, 16, **SEEDED))
    assert {step["shard"] for step in server.rules.take_steps()} >= {"decode-0/0", "decode-1/0"}
    server.assert_clean()
    server.http.post("/admin/scale", json={"prefill": 1, "decode": 1}).raise_for_status()


def connect(server, prompt, tokens, stream):
    """A request whose client hangs up when the socket is closed."""
    body = json.dumps({"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "stream": stream})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    connection = socket.create_connection((server.http.base_url.host, server.http.base_url.port))
    connection.sendall(f"{head}\r\n\r\n{body}".encode())
    return connection


@both_transports
@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("phase", PHASES)
def test_a_hang_up_frees_the_blocks_of_a_queued_or_running_request(server, phase, stream):
    before, steps = epochs(server), counter(server, "decode-0", "steps")
    running, _ = stop_in(server, phase, lambda: connect(server, fresh_prompt(), 400, stream))
    with connect(server, fresh_prompt(400), 100, stream):  # too large to be granted beside the first
        wait_for(lambda: server.metric("vllm:num_requests_waiting") == 1, "a request to queue")
    wait_for(lambda: server.metric("vllm:num_requests_waiting") == 0, "the router to hear of it")
    running.close()
    wait_for(lambda: server.metric("vllm:num_requests_running") == 0, "the router to hear of it")
    server.rules.clear()
    assert epochs(server) == before
    assert counter(server, "decode-0", "steps") - steps < 100


@both_transports
def test_a_hang_up_frees_the_blocks_of_a_request_that_is_fetching(server):
    prompt = fresh_prompt(20)
    greedy = {"max_new_tokens": 100, "temperature": 0, "ignore_eos": True}
    answer = server.http.post("/generate", json={"input_ids": prompt, "sampling_params": greedy}).json()["output_ids"]
    before = counter(server, "prefill-0", "pieces_dropped")
    server.rules.set("hold", "decode-0/0", at=48)
    with connect(server, prompt + answer + fresh_prompt(20), 8, True):
        server.rules.struck("hold")
    server.assert_clean()
    server.rules.clear()
    wait_for(lambda: counter(server, "prefill-0", "pieces_dropped") > before, "the late pieces to be dropped")


@both_transports
def test_pieces_held_back_until_their_blocks_are_reused_are_dropped(server, cluster, clients):
    before = counter(server, "decode-0", "pieces_dropped")
    first, _ = stop_in(server, "transfer", lambda: connect(server, fresh_prompt(), 8, True))
    first.close()
    server.assert_clean()
    server.http.post("/flush_cache").raise_for_status()  # so that the next request gets the same blocks
    prompt = fresh_prompt(48)
    server.rules.set("slow", "decode-*", seconds=0.01)
    stream = server.stream(prompt, 200)
    events = list(itertools.islice(stream, 60))
    server.rules.clear("hold")
    events += stream
    assert counter(server, "decode-0", "pieces_dropped") > before
    assert bits(*events) == bits(cluster.complete(prompt, 200))


def test_a_pipeline_lost_while_operators_poll_swallows_no_later_request(server, clients):
    done = threading.Event()

    def poll():
        """httpx is too slow to keep the router busy."""
        with closing(HTTPConnection(server.url.removeprefix("http://"), timeout=60)) as connection:
            while not done.is_set():
                connection.request("GET", "/admin/state")
                connection.getresponse().read()

    before, process = epochs(server), server.process_of("prefill-0/1")
    pollers = [clients.submit(poll) for _ in range(12)]
    try:
        server.complete(fresh_prompt(), 1)
        process.kill()
        wait_for(lambda: server.pipeline("prefill-0")["epoch"] > before["prefill-0"], "the router to hear of it")
    finally:
        done.set()
    for poller in pollers:
        poller.result()
    wait_for(lambda: epochs(server) == before | {"prefill-0": before["prefill-0"] + 1}, "one replacement")
    for reply in list(clients.map(server.complete, [fresh_prompt() for _ in range(8)])):
        assert server.trace(reply["id"])["attempts"] == 1
    assert "bug in Baton" not in server.log


def test_a_piece_that_never_comes_meets_a_deadline(server, cluster, clients):
    prompt, before = fresh_prompt(), epochs(server)
    timeouts = counter(server, "prefill-0", "transfer_timeouts")
    reply, _ = stop_in(server, "transfer", lambda: clients.submit(server.complete, prompt))
    wait_for(lambda: counter(server, "prefill-0", "transfer_timeouts") > timeouts, "the deadline")
    server.rules.clear()
    assert bits(reply.result()) == bits(cluster.complete(prompt))
    assert_tiles(server.trace(reply.result()["id"])["chunks"], 0, 99)
    assert epochs(server) == before


def test_32_requests_share_pools_that_fit_one(server, cluster, clients):
    # Half of them start small and grow, so that decode must preempt.
    asks = [(fresh_prompt(length), POOL - length) for length in [POOL - 12] * 16 + [200] * 4 + [POOL - 40] * 12]
    preemptions = counter(server, "decode-0", "preemptions")
    server.rules.set("pause", "decode-*", at=0)
    small = [clients.submit(server.complete, *ask, **SEEDED) for ask in asks[16:20]]
    wait_for(lambda: sum(server.metric(f"vllm:num_requests_{state}") for state in ("waiting", "running")) == 4, "four")
    server.rules.clear()
    rest = [clients.submit(server.complete, *ask, **SEEDED) for ask in asks[:16] + asks[20:]]
    for ask, reply in zip(asks, [*rest[:16], *small, *rest[16:]], strict=True):
        assert bits(reply.result()) == bits(cluster.complete(*ask, **SEEDED))
    assert counter(server, "decode-0", "preemptions") > preemptions


def test_a_full_queue_answers_429_and_loses_nothing(server, clients):
    server.rules.set("slow", "decode-*", seconds=0.2)
    with connect(server, fresh_prompt(400), 100, True):
        wait_for(lambda: server.metric("vllm:num_requests_running") == 1, "the pool to be taken")
        queued = [clients.submit(server.complete, fresh_prompt(100), 1) for _ in range(40)]
        wait_for(lambda: server.metric("vllm:num_requests_waiting") == 40, "the queue to fill")
        refused = server.http.post("/v1/completions", json={"prompt": "Hello"})
        server.rules.clear()
    assert (refused.status_code, int(refused.headers["Retry-After"]) > 0) == (429, True)
    assert [reply.result()["usage"]["completion_tokens"] for reply in queued] == [1] * 40


def test_a_request_that_yields_nan_fails_alone(server, cluster, clients):
    prompts = [fresh_prompt(21) for _ in range(6)]
    server.rules.set("nan", "prefill-0/0")
    mates = [clients.submit(server.complete, prompt, 30) for prompt in prompts]
    failed = server.http.post("/v1/completions", json={"prompt": [NAN_TOKEN, *fresh_prompt(20)]})
    assert failed.status_code == 500
    assert "not finite" in failed.json()["error"]["message"]
    assert [bits(mate.result()) for mate in mates] == [bits(cluster.complete(prompt, 30)) for prompt in prompts]


def test_an_audit_that_fails_while_serving_replaces_the_pipeline(server, cluster, clients):
    prompt, before = fresh_prompt(), epochs(server)
    server.rules.set("slow", "decode-*", seconds=0.05)
    stream = server.stream(prompt, 300)
    events = [next(stream)]
    server.rules.set("leak", "decode-0/0")
    server.complete(fresh_prompt(20), 1)
    wait_for(lambda: "its audit failed" in server.log, "the audit")  # with no query to prompt one
    server.rules.clear()
    assert bits(*events, *stream) == bits(cluster.complete(prompt, 300))
    assert epochs(server) == before | {"decode-0": before["decode-0"] + 1}
    assert counter(server, "decode-0", "audit_failures") == 1


def test_a_step_that_never_ends_replaces_the_pipeline(server, cluster, clients):
    prompt, process = fresh_prompt(), server.process_of("decode-0/0")
    reply, _ = stop_in(server, "decode", lambda: clients.submit(server.complete, prompt, 16))
    wait_for(lambda: not is_alive(process), "the watchdog")
    server.rules.clear()
    assert bits(reply.result()) == bits(cluster.complete(prompt, 16))
    assert "inside one step" in server.log


def test_fault_chunk_run_twice(server, clients):
    edges = [edge + offset for edge in (16, 32, 48) for offset in range(-2, 4)]
    lengths = [length for pair in zip([19] * 200, itertools.cycle([1, 2, 3, *edges, 150])) for length in pair]
    before = server.assert_clean()["chunks"]
    with ThreadPoolExecutor(8) as few:
        replies = list(few.map(lambda prompt: server.complete(prompt, 2), map(fresh_prompt, lengths)))
    after = server.assert_clean()["chunks"]
    runs = positions_run(server.rules.take_steps())
    for shard in SHARDS[:2]:
        ran = sorted(positions for (name, _), positions in runs.items() if name == shard)
        assert ran == sorted(list(range(length - 1)) for length in lengths if length > 1)
    traces = [server.trace(reply["id"]) for reply in replies]
    for length, trace in zip(lengths, traces, strict=True):
        assert trace["attempts"] == 1
        assert_tiles(trace["chunks"], 0, length - 1)
    chunks = sum(len(trace["chunks"]) for trace in traces)
    assert after["committed"] - before["committed"] == after["released"] - before["released"] == chunks


@pytest.mark.parametrize("shard", SHARDS)
def test_fault_leak_after_a_failed_step(server, cluster, clients, shard):
    pipeline, prompts, before = shard.split("/")[0], [fresh_prompt(30) for _ in range(6)], epochs(server)
    failed = counter(server, pipeline, "steps_failed")
    server.rules.set("slow", "decode-*", seconds=0.01)  # so that the streams meet in one step
    server.rules.set("fail", shard, above=2 if pipeline == "decode-0" else 5)
    replies = list(clients.map(lambda prompt: server.complete(prompt, 30, echo=True), prompts))
    assert [bits(reply) for reply in replies] == [bits(cluster.complete(prompt, 30, echo=True)) for prompt in prompts]
    assert counter(server, pipeline, "steps_failed") > failed
    assert epochs(server) == before


def test_thinking_is_closed_at_its_budget_with_the_same_bits_after_a_kill_inside_the_closer(server, cluster, clients):
    messages = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "<think>"}]
    body = {"messages": messages, "continue_final_message": True, "separate_reasoning": True, "logprobs": True}
    body |= {"thinking_token_budget": 20, "max_tokens": 40, "n": 2, "ignore_eos": True, **SEEDED}
    body["logit_bias"] = {"40": 100, "50": 100}  # it repeats itself, so drafts run into the budget

    def answer(of):
        reply = of.http.post("/v1/chat/completions", json=body).raise_for_status().json()
        return reply["choices"], reply["usage"]["completion_tokens_details"]["reasoning_tokens"]

    prompt_length = cluster.http.post("/tokenize", json=body).json()["count"]
    process, before = server.process_of("decode-0/0"), epochs(server)
    server.rules.set("pause", "decode-0/0", at=prompt_length + 21)
    reply = clients.submit(answer, server)
    server.rules.struck("pause")
    process.kill()
    server.rules.clear()
    choices, thinking_tokens = reply.result()
    assert (choices, thinking_tokens) == answer(cluster)
    assert thinking_tokens == 2 * 20
    for choice in choices:
        assert "".join(entry["token"] for entry in choice["logprobs"]["content"][20:]).startswith("</think>")
        assert choice["message"]["reasoning_content"] and choice["message"]["content"]
    assert epochs(server)["decode-0"] == before["decode-0"] + 1

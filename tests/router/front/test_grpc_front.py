import socket
import threading
from contextlib import ExitStack
from pathlib import Path

import grpc
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_tools import protoc

from baton.common.errors import UserError
from baton.router.backend import OverloadedError, UnavailableError
from baton.router.front import baton_pb2
from baton.router.front.baton_pb2 import GenerateReply, GenerateRequest
from baton.router.front.grpc_front import start_grpc
from baton.router.intake import limits
from baton.router.intake.keys import Keys
from tests.router.front.fake import BROKE, make_service, score, serving, stuck_tokenizer, until

KEY = [("authorization", "Bearer secret")]
Status = health_pb2.HealthCheckResponse


@pytest.fixture(scope="module")
def running_front(folder):
    with serving(make_service(folder, keys=Keys(("secret",)))) as front:
        front.http.headers.update(KEY)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            front.grpc_port = probe.getsockname()[1]
        server = front.run(start_grpc(front.service, "127.0.0.1", front.grpc_port))
        with grpc.insecure_channel(f"127.0.0.1:{front.grpc_port}", [("grpc.enable_http_proxy", 0)]) as front.channel:
            yield front
        front.run(server.stop(None))


def call(front, metadata=KEY, **fields):
    method = front.channel.unary_stream(
        "/baton.v1.Baton/Generate", GenerateRequest.SerializeToString, GenerateReply.FromString
    )
    return method(GenerateRequest(**fields), metadata=metadata, timeout=60)


def failure(replies):
    with pytest.raises(grpc.RpcError) as caught:
        list(replies)
    return caught.value.code().name, caught.value.details()


def test_grpc_submits_the_same_job_and_gives_the_same_text_as_http(front):
    front.say("Hello, é STOP no")
    sampling = {"seed": -(2**63), "temperature": 0, "stop": ["STOP"], "logit_bias": {5: 1.5}, "max_tokens": 40}
    replies = list(call(front, text="Hi", sampling=sampling, logprobs=2))
    whole = front.post("/v1/completions", prompt="Hi", logprobs=2, **sampling)
    by_grpc, by_http = front.backend.prompts
    assert (by_grpc.tokens, by_grpc.sampling) == (by_http.tokens, by_http.sampling)
    assert "".join(reply.text for reply in replies) == whole["choices"][0]["text"] == "Hello, é "
    assert [reply.logprob.value for reply in replies] == whole["choices"][0]["logprobs"]["token_logprobs"]
    assert [reply.finish_reason for reply in replies[-2:]] == ["", "stop"]
    assert [reply.usage.completion_tokens for reply in replies if reply.HasField("usage")] == [len(replies)]
    assert {reply.id for reply in replies} == {by_grpc.call_id}


def test_prompt_logprobs_come_once_and_first(front):
    first, *rest = call(front, token_ids=[5, 6, 7], prompt_logprobs=1, sampling={"n": 2})
    assert [(entry.token_id, entry.value) for entry in first.prompt_logprobs] == [
        (token, score(token, 1).value) for token in (6, 7)
    ]
    assert not any(reply.prompt_logprobs for reply in rest)
    assert {reply.index for reply in rest} == {0, 1}


def test_cancelling_a_call_aborts_its_request(front):
    front.backend.script = [40]
    replies = call(front, text="Hi")
    request_id = next(replies).id
    replies.cancel()
    until(lambda: front.backend.aborts == [(request_id, None, None)])


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({}, "text"),
        ({"text": "a", "token_ids": [1]}, "token_ids"),
        ({"token_ids": [10**6]}, "token_ids"),
        ({"text": "a", "sampling": {"temperature": float("nan")}}, "temperature"),
        ({"text": "a", "sampling": {"logit_bias": {1: float("nan")}}}, "logit_bias"),
        ({"text": "a", "sampling": {"n": 0}}, "n"),
        ({"text": "a", "prompt_logprobs": 1000}, "prompt_logprobs"),
        ({"text": "a", "regex": "("}, "regex"),
        ({"text": "a", "json_schema": "{"}, "json_schema"),
        ({"text": "a", "choice": {}}, "choice"),
        ({"token_ids": [5] * (limits.JSON_VALUES_WITH_TOKEN_IDS + 1)}, "more than"),
        ({"text": "a", "cache_salt": "a" * (limits.CACHE_SALT_CHARACTERS + 1)}, "cache_salt"),
        ({"text": "a", "sampling": {"stop": ["a"] * (limits.STOP_STRINGS + 1)}}, "stop"),
    ],
)
def test_a_bad_request_is_an_invalid_argument_that_names_the_field(front, fields, named):
    code, details = failure(call(front, **fields))
    assert code == "INVALID_ARGUMENT" and named in details
    assert not front.backend.prompts


def test_priority_and_cache_salt_reach_the_backend(front):
    list(call(front, text="Hi", priority=-(2**63), cache_salt="tenant"))
    assert [(prompt.priority, prompt.cache_salt) for prompt in front.backend.prompts] == [(-100, "tenant")]


def test_the_logprobs_of_a_long_prompt_are_one_reply(front):
    tokens = [5 + index % 300 for index in range(500)]
    first, *_ = call(front, token_ids=tokens, prompt_logprobs=64)
    assert [(entry.token_id, len(entry.alternatives)) for entry in first.prompt_logprobs] == [
        (token, 64) for token in tokens[1:]
    ]


def test_bytes_that_are_no_request_and_a_call_without_one_are_invalid(front):
    method = front.channel.stream_stream("/baton.v1.Baton/Generate")
    for messages in ([b"\xff\xff"], []):
        assert failure(method(iter(messages), metadata=KEY))[0] == "INVALID_ARGUMENT"


def test_a_call_whose_request_never_comes_is_ended(front, monkeypatch):
    monkeypatch.setattr(limits, "SENDING_SECONDS", 0.05)
    done = threading.Event()
    silent = iter(lambda: done.wait(60), True)
    try:
        code, details = failure(front.channel.stream_stream("/baton.v1.Baton/Generate")(silent, metadata=KEY))
    finally:
        done.set()
    assert code == "RESOURCE_EXHAUSTED" and "did not arrive" in details


@pytest.fixture
def silent_calls(front, monkeypatch):
    """Makes one call more than there are slots, each on its own connection. Returns how the first of them ends."""
    monkeypatch.setattr(limits, "SENDING_SECONDS", 600)
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    done = threading.Event()

    def silent_calls():
        calls = []
        for _ in range(limits.GRPC_RECEIVING + 1):
            channel = stack.enter_context(grpc.insecure_channel(f"127.0.0.1:{front.grpc_port}", options))
            calls.append(channel.stream_stream("/baton.v1.Baton/Generate")(iter(done.wait, True), metadata=KEY))
        until(lambda: any(each.done() for each in calls))
        return failure(next(each for each in calls if each.done()))

    with ExitStack() as stack:
        yield silent_calls
    done.set()


def test_silent_calls_give_up_their_slots_to_calls_that_wait(front, monkeypatch, silent_calls):
    monkeypatch.setattr(limits, "GRPC_TURN_SECONDS", 0.5)
    code, details = silent_calls()
    assert code == "RESOURCE_EXHAUSTED" and "did not arrive" in details
    assert len(list(call(front, token_ids=[5]))) == 4


def test_the_wait_for_a_slot_is_bounded(monkeypatch, silent_calls):
    monkeypatch.setattr(limits, "GRPC_TURN_SECONDS", 600)
    monkeypatch.setattr(limits, "GRPC_WAITING_SECONDS", 0.05)
    code, details = silent_calls()
    assert code == "RESOURCE_EXHAUSTED" and "busy receiving" in details


def test_a_connection_that_sends_nothing_is_closed(front, monkeypatch):
    monkeypatch.setattr(limits, "SENDING_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = front.run(start_grpc(front.service, "127.0.0.1", port))
    try:
        with socket.create_connection(("127.0.0.1", port), timeout=30) as silent:
            until(lambda: silent.recv(4096) == b"")
    finally:
        front.run(server.stop(None))


def test_a_client_that_stops_reading_frees_its_request(front, monkeypatch):
    monkeypatch.setattr(limits, "READING_SECONDS", 0.05)
    front.backend.script = [40] * 1000
    with grpc.insecure_channel(
        f"127.0.0.1:{front.grpc_port}", [("grpc.enable_http_proxy", 0), ("grpc.http2.bdp_probe", 0)]
    ) as channel:
        method = channel.unary_stream("/baton.v1.Baton/Generate", GenerateRequest.SerializeToString)
        unread = method(GenerateRequest(text="Hi", logprobs=64, sampling={"max_tokens": 2000}), metadata=KEY)
        until(lambda: front.backend.aborts and not front.service.replies.used)
        unread.cancel()


def test_messages_share_the_budget_of_bodies_and_a_cancelled_one_leaves_the_queue(front, monkeypatch):
    service, text = front.service, "a" * 2**21
    monkeypatch.setattr(service.bodies, "capacity", 3 * len(text) + 100)
    front.backend.context_length = len(text)
    with stuck_tokenizer(front, monkeypatch) as entered:
        running = call(front, text=text)
        assert entered.wait(60)
        waiting = call(front, text=text)
        until(lambda: service.threads.pending == 2)
        assert failure(call(front, text=text))[0] == "RESOURCE_EXHAUSTED"
        assert len(list(call(front, token_ids=[5]))) == 4
        waiting.cancel()
        running.cancel()
        until(lambda: service.threads.pending == service.bodies.used == 0)


def test_each_failure_has_its_status_code(front):
    assert failure(call(front, (), text="Hi"))[0] == "UNAUTHENTICATED"
    assert failure(call(front, [("authorization", "Bearer wrong")], text="Hi"))[0] == "UNAUTHENTICATED"
    front.backend.script = [40, BROKE]
    assert failure(call(front, text="Hi")) == ("INTERNAL", "It broke.")
    for front.backend.refusal, code in ((OverloadedError(), "RESOURCE_EXHAUSTED"), (UnavailableError(), "UNAVAILABLE")):
        assert failure(call(front, text="Hi"))[0] == code


def test_health_follows_readiness_and_needs_no_key(front):
    health = health_pb2_grpc.HealthStub(front.channel)
    watching = health.Watch(health_pb2.HealthCheckRequest(service="baton.v1.Baton"), timeout=60)
    for front.backend.ready, status in ((True, Status.SERVING), (False, Status.NOT_SERVING)):
        assert health.Check(health_pb2.HealthCheckRequest()).status == next(watching).status == status
    watching.cancel()
    with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
        health.Check(health_pb2.HealthCheckRequest(service="other"))


def test_a_busy_port_is_one_sentence(front):
    with pytest.raises(UserError, match=f"{front.grpc_port}: Address already in use; choose another --grpc-port"):
        front.run(start_grpc(front.service, "127.0.0.1", front.grpc_port))


def test_the_generated_module_matches_the_proto_file(tmp_path):
    source = f"-Ibaton/router/front={Path(baton_pb2.__file__).parent}"
    assert protoc.main(["protoc", source, f"-o{tmp_path / 'set'}", "baton/router/front/baton.proto"]) == 0
    (compiled,) = FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    for message in compiled.message_type:
        for field in (*message.field, *(field for nested in message.nested_type for field in nested.field)):
            field.ClearField("json_name")  # derived, and left out of generated code
    assert compiled == type(compiled).FromString(baton_pb2.DESCRIPTOR.serialized_pb)


def test_a_field_that_the_proto_lacks_is_refused_by_its_number(front):
    sampling = baton_pb2.SamplingParams.FromString(b"\xf8\x01\x01")
    code, message = failure(call(front, text="Hi", sampling=sampling))
    assert (code, message) == ("INVALID_ARGUMENT", "Field 31 of SamplingParams is not supported.")

"""A server as it would face strangers: a key, both fronts, and a pool smaller than the context."""

import os
import re
from collections import Counter
from copy import deepcopy

import grpc
import pytest
import requests
import schemathesis
from grpc_health.v1 import health_pb2, health_pb2_grpc
from hypothesis import HealthCheck, Phase, given, settings

from baton.router.front.baton_pb2 import GenerateReply, GenerateRequest
from benchmarks.harness.checkpoints import CHAT_TEMPLATE, EOS, random_prompt
from benchmarks.harness.cluster import Server, wait_for

KEY = {"authorization": "Bearer secret"}
POOL = 256
EXAMPLES = int(os.environ.get("BATON_TEST_EXAMPLES", 25))
QUICK = settings(derandomize=True, deadline=None, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
GOOD = {"prompt": "Hello", "text": "Hello", "messages": [{"role": "user", "content": "Hello"}]}
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def running(tiny_model, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "picky.jinja"
    template.write_text("{% if picky %}{{ raise_exception('Not today.') }}{% endif %}" + CHAT_TEMPLATE)
    flags = ["--prefill-pp", 1, "--max-total-tokens", POOL, "--grpc-port", 0, "--chat-template", template]
    with Server(tiny_model, *flags, "--local-prefill-tokens", 0, env={"BATON_API_KEY": "secret"}) as server:
        server.http.headers.update(KEY)
        address = re.search(r"gRPC API listens on (\S+)", server.log)[1]
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as server.channel:
            yield server


@pytest.fixture
def server(running):
    yield running
    state = running.assert_clean()
    assert {pipeline["epoch"] for pipeline in state["pipelines"]} == {1}
    assert "Traceback" not in running.log


def generate(server, metadata=KEY, **fields):
    method = server.channel.unary_stream(
        "/baton.v1.Baton/Generate", GenerateRequest.SerializeToString, GenerateReply.FromString
    )
    return method(GenerateRequest(**fields), metadata=list(metadata.items()), timeout=240)


def test_the_key_guards_all_but_the_probes_metrics_and_pages(server):
    paths = server.get("/openapi.json")["paths"]
    routes = [(method, re.sub(r"\{.*\}", "x", path)) for path in paths for method in paths[path]]
    stranger = {"authorization": "Bearer wrong"}
    unguarded = {path for verb, path in routes if server.http.request(verb, path, headers=stranger).status_code != 401}
    assert {"/health", "/ready"} <= unguarded <= {"/", "/health", "/ready", "/ping", "/metrics", "/static/x"}
    for metadata in ({}, stranger):
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            list(generate(server, metadata, text="Hello"))
    health = health_pb2_grpc.HealthStub(server.channel).Check(health_pb2.HealthCheckRequest(), timeout=240)
    assert health.status == health.SERVING
    assert "secret" not in server.log


def test_grpc_gives_the_same_bits_as_http(server):
    prompt, sampling = random_prompt(40), {"temperature": 0.8, "seed": 9, "n": 2, "ignore_eos": True, "max_tokens": 8}
    replies = list(generate(server, token_ids=prompt, sampling=sampling, logprobs=1, prompt_logprobs=1))
    scored = [entry.value for entry in replies[0].prompt_logprobs]
    for choice in server.complete(prompt, echo=True, **sampling)["choices"]:
        new = [reply.logprob.value for reply in replies if reply.index == choice["index"]]
        assert [None, *scored, *new] == choice["logprobs"]["token_logprobs"]
    assert (replies[-1].usage.prompt_tokens, replies[-1].usage.completion_tokens) == (40, 16)
    assert "".join(reply.text for reply in generate(server, text="Hi", choice={"options": ["yes"]})) == "yes"


def test_cancelling_a_grpc_call_ends_its_request(server):
    replies = generate(server, text="Hello", sampling={"n": 128, "max_tokens": POOL - 16, "ignore_eos": True})
    request_id = next(replies).id
    replies.cancel()
    wait_for(lambda: f"{request_id} aborted" in server.log, "the abort")


def test_a_prompt_within_the_context_but_beyond_the_pool_is_refused_with_both_numbers(server):
    reply = server.http.post("/v1/completions", json={"prompt": random_prompt(3000)})
    assert reply.status_code == 400
    assert re.search(f"pool holds {POOL}\\. The prompt has 3000 tokens", reply.json()["error"]["message"])


def test_a_chat_without_max_tokens_runs_to_eos_or_to_the_end_of_the_pool(server):
    def chat(eos_bias):
        body = {"messages": [{"role": "user", "content": "#" * (POOL - 60)}], "logit_bias": {EOS: eos_bias}}
        return server.http.post(CHAT, json=body).raise_for_status().json()

    assert chat(100)["choices"][0]["finish_reason"] == "stop"
    reply = chat(-100)
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["total_tokens"]) == ("length", POOL)


def test_a_template_that_raises_is_a_400_with_its_message(server):
    body = {"messages": [{"role": "user", "content": "Hi"}], "chat_template_kwargs": {"picky": True}, "stream": True}
    reply = server.http.post(CHAT, json=body)
    assert reply.status_code == 400 and "Not today." in reply.json()["error"]["message"]


@pytest.fixture(scope="module")
def spec(running):
    return schemathesis.openapi.from_dict(running.get("/openapi.json"))


def would_change_the_server(case):
    """Whether the server might take this case as an order to start or stop work, or to look for a model or a host."""
    if case.path in ("/pause_generation", "/release_memory_occupation", "/init_weights_update_group"):
        return True
    if case.path in ("/admin/rollout", "/admin/retire", "/update_weights_from_disk"):
        return True
    given = case.body.values() if isinstance(case.body, dict) else ()
    counts = [value for value in given if isinstance(value, int | float) and not isinstance(value, bool)]
    return case.path == "/admin/scale" and any(count >= 0 for count in counts)


def mend(body, field):
    """Take out the field that an error named, or put a good value there. False if there is no such field."""
    name = re.match(r"\w*", field.removeprefix("sampling_params."))[0]
    for fields in (body, None if name in GOOD else body.get("sampling_params")):
        if isinstance(fields, dict) and fields.get(name) != GOOD.get(name):
            fields[name] = GOOD.get(name)
            return True
    return False


@pytest.mark.slow
@pytest.mark.parametrize("mode", schemathesis.GenerationMode, ids=lambda mode: mode.value)
def test_schemathesis_finds_no_server_error(server, spec, mode):
    """Few random bodies are right in every field, so each is mended and sent again until it reaches a pipeline."""
    served = Counter()

    def send(case):
        case.body = deepcopy(case.body) if isinstance(case.body, dict) else case.body
        while not would_change_the_server(case):
            reply = case.call(base_url=server.url, headers=KEY, session=session, timeout=240)
            case.validate_response(reply, checks=[schemathesis.checks.not_a_server_error])
            assert b'"type":"server_error"' not in reply.content, "a stream failed after its headers"
            served[case.path] += reply.status_code == 200
            field = reply.json()["error"].get("param") if reply.status_code >= 400 else None
            if not (field and isinstance(case.body, dict) and mend(case.body, field)):
                break

    with requests.Session() as session:
        session.trust_env = False
        for operation in (result.ok() for result in spec.get_all_operations()):
            if mode.is_positive or operation.body:
                settings(QUICK, max_examples=EXAMPLES)(given(operation.as_strategy(generation_mode=mode))(send))()
    assert all(served[path] >= EXAMPLES / 10 for path in ("/v1/completions", CHAT, "/generate")), served

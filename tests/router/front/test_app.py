import logging
from concurrent.futures import ThreadPoolExecutor

import pytest

from baton.common.messages import Error
from baton.router.backend import OverloadedError, UnavailableError
from baton.router.intake import limits
from baton.router.intake.keys import Keys
from tests.router.front.fake import BROKE, connection, make_service, serving, stuck_tokenizer, until

REQUESTS = {
    "/v1/completions": {"prompt": "Hi"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}]},
    "/generate": {"text": "Hi"},
}
BLOCK_REQUESTS = {"/v1/messages": REQUESTS["/v1/chat/completions"], "/v1/responses": {"input": "Hi"}}
every_route = pytest.mark.parametrize("path", REQUESTS)


def test_the_probes_follow_the_backend(front):
    assert [front.http.get(path).status_code for path in ("/health", "/ready")] == [200, 200]
    front.backend.ready = False
    assert [front.http.get(path).status_code for path in ("/health", "/ready")] == [200, 503]


def test_health_fails_while_no_replacement_can_start_and_names_the_cause_unless_there_is_a_key(front, monkeypatch):
    front.backend.problem = "The weights in /models have changed."
    for keys, told in ((Keys(), True), (Keys(("secret",)), False), (Keys(admin=("secret",)), False)):
        monkeypatch.setattr(front.service, "keys", keys)
        response = front.http.get("/health")
        assert (response.status_code, "/models" in response.text) == (503, told)


def test_the_information_routes_have_what_benchmarks_read(front):
    (model,) = front.openai.models.list()
    assert (model.id, model.root) == ("tiny", "org/tiny")
    assert front.openai.models.retrieve("tiny") == model
    info = front.http.get("/model_info").json()
    assert info["model_path"] == info["tokenizer_path"] == "org/tiny"
    for path in ("/server_info", "/get_server_info"):
        assert front.http.get(path).json()["internal_states"] == [{"requests": {"queued": 0, "running": 0}}]
    assert front.http.get("/flush_cache").is_success and front.http.post("/flush_cache").is_success
    assert front.backend.flushes == 2


def test_tokenize_gives_the_ids_that_generation_uses_and_detokenize_undoes_it(front):
    for path in ("/v1/completions", "/v1/chat/completions"):
        front.post(path, **REQUESTS[path])
        assert front.post("/tokenize", **REQUESTS[path])["tokens"] == front.backend.prompts[-1].tokens
    tokens = front.post("/tokenize", prompt="é <|im_end|>x", add_special_tokens=False)["tokens"]
    assert front.post("/detokenize", tokens=tokens) == {"prompt": "é <|im_end|>x"}


def test_the_openapi_spec_describes_the_bodies_and_no_page_loads_outside_assets(front):
    spec = front.http.get("/openapi.json").json()
    body = spec["paths"]["/v1/completions"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    assert spec["components"]["schemas"][body["$ref"].rpartition("/")[2]]["required"] == ["prompt"]
    for path in ("/docs", "/redoc"):
        assert front.http.get(path).json()["error"]["type"] == "not_found_error"


@pytest.mark.parametrize(
    ("method", "path", "status"), [("POST", "/chat/completions", 404), ("GET", "/v1/completions", 405)]
)
def test_a_wrong_route_is_named(front, method, path, status):
    response = front.http.request(method, path)
    assert response.status_code == status and f"no route {method} {path};" in response.json()["error"]["message"]


def test_the_key_guards_every_route_but_probes_metrics_and_pages(folder):
    with serving(make_service(folder, keys=Keys(("sécret",)))) as front:
        for path in ("/", "/metrics", "/static/a.js", "/admin/later"):
            front.app.get(path)(lambda: "added later")
        routes = {(min(route.methods), route.path) for route in front.app.routes}
        unguarded = {path for method, path in routes if front.http.request(method, path).status_code != 401}
        assert unguarded == {"/", "/health", "/ping", "/ready", "/metrics", "/static/a.js", "/openapi.json"}
        for header, status in (("Bearer sécret", 200), ("bearer sécret", 200), ("Bearer séc", 401), ("sécret", 401)):
            assert front.http.get("/admin/later", headers={"Authorization": header.encode()}).status_code == status


@every_route
@pytest.mark.parametrize(("refusal", "status"), [(OverloadedError(), 429), (UnavailableError(), 503)])
def test_a_refusal_comes_before_the_headers_of_a_stream(front, path, refusal, status):
    front.backend.refusal = refusal
    response = front.http.post(path, json=REQUESTS[path] | {"stream": True})
    assert (response.status_code, response.headers["Retry-After"]) == (status, "1")
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}


@every_route
def test_a_failure_is_a_500_or_after_the_headers_an_error_event(front, path):
    front.backend.script = [40, BROKE]
    token, failure = front.stream(path, **REQUESTS[path])
    whole = front.http.post(path, json=REQUESTS[path])
    assert "error" not in token and failure["error"]["message"] == "It broke."
    assert (whole.status_code, whole.json()) == (500, failure)


def test_one_failed_choice_aborts_the_others(front):
    front.backend.script = [BROKE]
    assert front.http.post("/v1/completions", json={"prompt": ["a", "b"], "n": 2}).status_code == 500
    assert (front.backend.prompts[0].call_id, None, None) in front.backend.aborts


@pytest.mark.parametrize("path", REQUESTS | BLOCK_REQUESTS)
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("script", [[], [40, 41]], ids=["queued", "generating"])
def test_a_client_that_hangs_up_is_aborted_without_another_token(front, path, stream, script):
    front.backend.script = script
    with connection(front, path, **(REQUESTS | BLOCK_REQUESTS)[path], stream=stream):
        until(lambda: front.backend.live)
    until(lambda: front.backend.aborts == [(front.backend.prompts[0].call_id, None, None)])


def test_slow_tokenizing_stalls_nobody_and_a_hang_up_meanwhile_submits_nothing(front, monkeypatch):
    with stuck_tokenizer(front, monkeypatch) as entered:
        with connection(front, "/v1/completions", prompt="slow"):
            assert entered.wait(60)
            assert len(front.stream("/v1/completions", prompt=[5])) == 4
        until(lambda: not front.service.threads.pending)
    front.post("/v1/completions", prompt=[6])
    assert [prompt.tokens for prompt in front.backend.prompts] == [[5], [6]]


def test_the_wait_for_the_tokenizer_is_bounded(front, monkeypatch):
    monkeypatch.setattr(limits, "PREPARING", 1)
    with stuck_tokenizer(front, monkeypatch) as entered, connection(front, "/v1/completions", prompt="slow"):
        assert entered.wait(60)
        assert front.http.post("/v1/completions", json={"prompt": [5]}).status_code == 429


def test_a_reader_that_stops_reading_is_aborted_and_told_why(front, monkeypatch):
    monkeypatch.setattr(limits, "UNREAD", 100)
    front.backend.context_length = front.backend.pool_tokens = 10**6
    front.backend.script = [40] * 10**5
    with connection(front, "/generate", text="Hi", stream=True, sampling_params={"max_new_tokens": 10**5}) as client:
        until(lambda: front.backend.aborts)
        tail = b""
        while b"[DONE]" not in tail:
            tail = tail[-1000:] + client.recv(2**20)
        assert b"too far behind" in tail


def test_a_whole_reply_cannot_grow_without_bound(front, monkeypatch):
    monkeypatch.setattr(front.service.replies, "capacity", 2**19)
    front.backend.script = [40] * 1000
    response = front.http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 2000, "logprobs": 64})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "stream")


def test_two_live_requests_with_the_same_client_id_are_both_served(front):
    front.backend.script = []
    options = {"json": {"prompt": "Hi", "request_id": "same"}, "headers": {"X-Request-Id": "same"}}
    with ThreadPoolExecutor() as threads:
        replies = [threads.submit(front.http.post, "/v1/completions", **options) for _ in range(2)]
        until(lambda: len(front.backend.live) == 2)
        front.backend.script = [40] * 16
        for prompt in front.backend.prompts:
            front.run(front.backend.play(prompt, 0))
        assert {reply.result().json()["id"] for reply in replies} == {
            prompt.call_id for prompt in front.backend.prompts
        }


def test_logs_name_the_request_and_never_quote_it(front, caplog):
    caplog.set_level(logging.DEBUG, "baton")
    request_id = front.post("/v1/completions", prompt="private words")["id"]
    front.http.post("/v1/completions", json={"prompt": "private words", "n": "private words"})
    assert request_id in caplog.text and "private" not in caplog.text


@every_route
@pytest.mark.parametrize(("given", "priority"), [(None, 0), (-3, -3), (7.0, 7), (10**30, 100), ("high", 0)])
def test_priority_and_cache_salt_reach_the_backend(front, path, given, priority):
    front.post(path, **REQUESTS[path], priority=given, cache_salt="tenant é")
    assert [(prompt.priority, prompt.cache_salt) for prompt in front.backend.prompts] == [(priority, "tenant é")]


def test_a_fault_of_the_server_is_a_500_that_tells_nothing_of_its_insides(front, monkeypatch):
    def fail(*_, **__):
        raise ValueError("secret")

    monkeypatch.setattr(front.service.tokenizer, "encode", fail)
    for path, body in [*REQUESTS.items(), ("/tokenize", {"prompt": "Hi"})]:
        response = front.http.post(path, json=body, headers={"Connection": "close"})
        assert response.status_code == 500 and "secret" not in response.text


def test_a_request_that_no_pipeline_can_take_is_a_503_that_names_the_cause(front):
    front.backend.script = [Error("unavailable", "Prefill is down.")]
    response = front.http.post("/v1/completions", json={"prompt": "Hi"})
    assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
    assert response.json()["error"]["message"] == "Prefill is down."

"""The real fronts as launch flags shape them: names, sampling defaults, CORS, TLS, and the log of calls."""

import functools
import json
import logging
import ssl
from contextlib import ExitStack
from unittest import mock

import grpc
import httpx
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from baton.common.checkpoints.pinned import pin_checkpoint
from baton.common.errors import UserError
from baton.deploy.command import front as front_module
from baton.deploy.command.cli import parse_serve_args
from baton.deploy.command.logs import _JsonFormatter
from baton.deploy.engine import request_path
from baton.deploy.engine.channel import ClusterAccess
from baton.router.cluster import Cluster
from baton.router.front.grpc_front import start_grpc
from baton.router.front.tls import Tls
from baton.router.generate import service as service_module
from baton.router.intake.access_log import Caller, Refusals
from baton.router.ops.routes import add_routes
from tests.router.front import fake
from tests.router.ops.exposition import samples
from tests.support.schedulers import resolved
from tests.support.tls import certificate

SITE = "https://app.example"


def make_service(model, *flags):
    config = parse_serve_args([str(model), *flags])
    checkpoint = pin_checkpoint(config.model)
    access = ClusterAccess(
        0, resolved(), None, checkpoint, has_folder=True, tokenizer=fake.export_once(checkpoint.folder)
    )
    service, _ = request_path.make_service(config, fake.FakeBackend(), access)
    return config, service


@pytest.fixture(scope="module")
def front(tiny_model, tmp_path_factory):
    cert, key = certificate(tmp_path_factory.mktemp("tls"), "server")
    flags = ["--served-model-name", "a", "b", "--api-key=key", "--allowed-origins", json.dumps([SITE])]
    config, service = make_service(tiny_model, *flags, f"--ssl-certfile={cert}", f"--ssl-keyfile={key}")
    tls = front_module.read_tls(config)
    configure = functools.partial(front_module.front_config, config=config, tls=tls)
    with ExitStack() as stack:
        with mock.patch.object(fake, "http_config", configure):
            front = stack.enter_context(fake.serving(service))
        add_routes(front.app, Cluster(resolved(), max_queued=8), "a")
        front.http.close()
        front.http = httpx.Client(
            base_url=f"https://127.0.0.1:{front.port}",
            headers={"Authorization": "Bearer key"},
            verify=ssl.create_default_context(cafile=cert),
            timeout=60,
            trust_env=False,
        )
        front.tls = tls
        yield front


def test_every_name_is_listed_and_served(front):
    assert [card["id"] for card in front.http.get("/v1/models").json()["data"]] == ["a", "b"]
    assert front.post("/v1/completions", model="b", prompt="Hi")["model"] == "a"


def test_a_stream_arrives_whole_over_https(front):
    front.say("one two three four")
    events = front.stream("/v1/completions", prompt="Hi", max_tokens=99)
    assert "".join(event["choices"][0]["text"] for event in events) == "one two three four"


def test_grpc_is_not_left_in_the_clear_beside_https(front, caplog):
    with caplog.at_level(logging.INFO, "baton"):
        server = front.run(start_grpc(front.service, "127.0.0.1", 0, front.tls))
    address = caplog.messages[-1].split()[-1]
    try:
        with grpc.secure_channel(address, grpc.ssl_channel_credentials(front.tls.chain)) as channel:
            assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=60).status == 1
        with grpc.insecure_channel(address) as channel, pytest.raises(grpc.RpcError):
            health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=60)
    finally:
        front.run(server.stop(0))


def test_a_bad_certificate_gets_one_sentence(tmp_path):
    cert, _ = certificate(tmp_path, "plain")
    locked, locked_key = certificate(tmp_path, "locked", "-passout", "pass:secret")
    with pytest.raises(UserError, match="is encrypted"):
        Tls.read(locked, locked_key)
    with pytest.raises(UserError, match="that certificate's key"):
        Tls.read(cert, certificate(tmp_path, "other")[1])


def allows(front, path, origin=SITE):
    asking = {"Origin": origin, "Access-Control-Request-Method": "POST"}
    preflight = front.http.options(path, headers=asking | {"Authorization": ""})
    reply = front.http.post(path, headers={"Origin": origin})
    return ["access-control-allow-origin" in each.headers for each in (preflight, reply)]


def test_cors_admits_only_the_named_sites_and_never_to_an_admin_route(front):
    assert allows(front, "/v1/chat/completions") == [True, True]
    assert allows(front, "/v1/chat/completions", "https://other.example") == [False, False]
    paths = {route.path for route in front.app.routes if route.path.startswith("/admin/")}
    assert "/admin/scale" in paths
    for path in (*paths, "/flush_cache", "/update_weights_from_disk", "/server_info"):
        assert allows(front, path) == [False, False], path
    assert front.http.get("/v1/%2e%2e/admin/state").status_code == 404


def test_a_requests_line_has_its_latencies_and_the_clients_id_as_text(front, caplog):
    given = 'a"b %s \\n\t' + "x" * 300
    with caplog.at_level(logging.INFO, "baton"):
        reply = front.http.post("/v1/completions", json={"prompt": "private"}, headers={"X-Request-Id": given})
        fake.until(lambda: caplog.records)
    (record,) = caplog.records
    line = json.loads(_JsonFormatter().format(record))
    assert (line["request_id"], line["client_request_id"]) == (reply.json()["id"], given[:200])
    assert 0 <= line["first_token_seconds"] <= line["seconds"]
    assert f"{line['seconds']:.3f} s in all" in line["message"]
    assert line["message"].isprintable()
    assert "private" not in str(line)


def test_a_forwarded_address_is_logged_as_text(front, caplog):
    front.http.post("/v1/messages", json={}, headers={"X-Forwarded-For": b"a\x85ERROR forged" + b"x" * 5000})
    (message,) = caplog.messages
    assert "forged" in message and message.isprintable() and len(message) < 500


def test_refusals_are_counted_by_status_and_probes_are_not(front):
    def counts():
        seen = samples(front.http.get("/metrics").text)
        return [seen["baton_refused_calls_total", status] for status in ("400", "401", "404", "503")]

    before = counts()
    with mock.patch.object(front.backend, "ready", False):
        assert front.http.get("/ready").status_code == 503
    assert front.http.get("/admin/requests/forgotten").status_code == 404
    front.http.post("/v1/completions", json={"prompt": ""})
    front.http.post("/v1/completions", json={"prompt": "Hi"}, headers={"Authorization": "Bearer wrong"})
    front.http.post("/v1/completions", json={"prompt": "Hi", "model": "c"})
    # A scrape may get the last rendering again, if that was costly.
    fake.until(lambda: [now - then for now, then in zip(counts(), before, strict=True)] == [1, 1, 1, 0])


@pytest.mark.parametrize(
    ("body", "key", "reason"),
    [
        ({"prompt": "private", "max_tokens": 10**6}, "key", "This model's maximum context length is"),
        ({"prompt": "Hi", "temperature": "private"}, "key", "Invalid temperature: Expected"),
        ({"prompt": "Hi", "response_format": {"type": "private"}}, "key", "Invalid response_format.type [...]"),
        ({"prompt": "Hi", "guided_regex": "private("}, "key", "guided_regex cannot be compiled [...]"),
        ({"prompt": "Hi"}, "private", "Send the server's API key"),
    ],
)
def test_a_refusals_reason_is_logged_and_looked_up_without_the_requests_text(front, caplog, body, key, reason):
    front.service.refusals._throttles.clear()  # earlier tests were refused too
    headers = {"Authorization": f"Bearer {key}", "X-Request-Id": "job/7"}
    status = front.http.post("/v1/completions", json=body, headers=headers).status_code
    (record,) = caplog.records
    found = front.http.get("/admin/requests/job/7").json()
    assert (found["outcome"], found["status"]) == ("refused", status)
    assert all(reason in each for each in (record.message, record.fields["reason"], found["verdict"]))
    assert "private" not in _JsonFormatter().format(record) + found["verdict"]


def test_a_flood_of_refusals_logs_a_few_lines_and_hides_no_other_kind(caplog):
    now = 0
    refusals, caller = Refusals(lambda: now), Caller("POST /x\nERROR forged", "127.0.0.1", None)
    for status in [401] * 1000 + [429]:
        refusals.add(status, "a reason\nERROR forged", caller)
    now = 10
    refusals.add(401, "", caller)
    assert [record.fields["status"] for record in caplog.records] == [401] * 10 + [429, 401]
    assert "990 more" in caplog.messages[-1]
    assert all(message.isprintable() for message in caplog.messages)
    assert refusals.counts[401] == 1001


def sampling_of(service, **body):
    with fake.serving(service) as front:
        for _ in range(2):
            front.post("/v1/completions", prompt="Hi", **body)
        return [prompt.sampling for prompt in front.backend.prompts]


def test_template_variables_have_defaults_that_a_request_overrides(tiny_model, tmp_path):
    (tmp_path / "chat.jinja").write_text("{{ enable_thinking }} {{ mood }}")
    defaults = '--default-chat-template-kwargs={"enable_thinking": false, "mood": "calm"}'
    with fake.serving(make_service(tiny_model, f"--chat-template={tmp_path}/chat.jinja", defaults)[1]) as front:
        messages = [{"role": "user", "content": "Hi"}]
        front.post("/v1/chat/completions", messages=messages, chat_template_kwargs={"mood": "glad"})
        assert front.prompt == "False glad"


def test_a_seed_repeats_the_series_of_requests_seeds(tiny_model):
    first, again = ([each.seed for each in sampling_of(make_service(tiny_model, "--seed=0")[1])] for _ in range(2))
    assert first == again
    assert first[0] != first[1]
    with fake.serving(make_service(tiny_model, "--seed=0")[1]) as probed:
        assert probed.http.get("/health_generate").is_success
        probed.post("/v1/completions", prompt="Hi")
        assert probed.backend.prompts[-1].sampling.seed == first[0]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], (0.5, 9)),
        (["--generation-config=vllm"], (1, 0)),
        (['--override-generation-config={"temperature": 0}'], (0, 9)),
    ],
)
def test_sampling_defaults_follow_the_flags(tiny_model, flags, expected):
    with mock.patch.object(
        service_module, "_read_defaults", lambda _: service_module.Defaults(temperature=0.5, top_k=9)
    ):
        sampling, _ = sampling_of(make_service(tiny_model, *flags)[1])
    assert (sampling.temperature, sampling.top_k) == expected


def test_a_call_hands_its_clients_id_to_the_backend(front):
    front.http.post("/v1/completions", json={"prompt": ["a", "b"]}, headers={"X-Request-Id": "job/7"})
    assert [prompt.client_request_id for prompt in front.backend.prompts[-2:]] == ["job/7"] * 2

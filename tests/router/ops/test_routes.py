import asyncio
import socket

import httpx

from baton.common.errors import UserError
from baton.common.messages import Sampling
from baton.router.backend import Prompt
from baton.router.dispatch.fleet import Versions
from baton.router.membership import PipelineInfo
from tests.router.front.fake import until
from tests.router.ops.exposition import samples
from tests.router.ops.stories import add_peer


def allow_scaling(front):
    calls = []

    async def scale(prefill, decode):
        if prefill == 99:
            raise UserError("There is no room.")
        calls.append((prefill, decode))

    front.cluster.scale, front.cluster.open = scale, True
    return calls


def test_scale_passes_on_the_numbers_and_answers_with_the_state(front):
    calls = allow_scaling(front)
    for body in ({"prefill": 0, "decode": 2}, {"prefill": None, "decode": 3}, {"prefill": 1}):
        assert front.http.post("/admin/scale", json=body).json() == front.http.get("/admin/state").json()
    assert calls == [(0, 2), (None, 3), (1, None)]


def test_scale_refuses_in_one_sentence_and_changes_nothing(front):
    assert front.http.post("/admin/scale", json={"decode": 2}).status_code == 503
    calls = allow_scaling(front)
    for body, status, words in (
        ({"prefill": 99}, 409, "There is no room."),
        ({"decode": 0}, 400, "decode"),
        ({"prefill": -1}, 400, "prefill"),
        ({"prefill": True}, 400, "prefill"),
        ({"decode": 1.5}, 400, "decode"),
        ({"decodes": 2}, 400, "decodes"),
        ([2], 400, "JSON object"),
    ):
        reply = front.http.post("/admin/scale", json=body)
        assert (reply.status_code, words in reply.json()["error"]["message"]) == (status, True), reply.text
    front.cluster.open = False
    assert front.http.post("/admin/scale", json={"decode": 2}).status_code == 503
    assert not calls


def test_a_page_of_another_site_cannot_scale(front):
    calls = allow_scaling(front)
    for kind in (None, "text/plain", "text/plain; application/json", "application/x-www-form-urlencoded"):
        headers = {"Content-Type": kind} if kind else {}
        assert front.http.post("/admin/scale", content='{"decode": 2}', headers=headers).status_code == 415
    preflight = {"Origin": "http://other.invalid", "Access-Control-Request-Method": "POST"}
    assert "access-control-allow-origin" not in front.http.options("/admin/scale", headers=preflight).headers
    assert not calls


def test_a_hang_up_does_not_stop_a_change_of_scale(front):
    steps, go_on = [], asyncio.Event()

    async def scale(prefill, decode):
        steps.append("began")
        await go_on.wait()
        steps.append("ended")

    front.cluster.scale, front.cluster.open = scale, True
    head = f"Host: a\r\nAuthorization: Bearer {front.key}\r\nContent-Type: application/json\r\nContent-Length: 2"
    with socket.create_connection(("127.0.0.1", front.port)) as client:
        client.sendall(f"POST /admin/scale HTTP/1.1\r\n{head}\r\n\r\n{{}}".encode())
        until(lambda: steps)
        client.shutdown(socket.SHUT_WR)
        assert client.recv(1) == b""  # the server has seen us go
    front.http.get("/health")
    front.loop.call_soon_threadsafe(go_on.set)
    until(lambda: steps == ["began", "ended"])


def test_only_the_page_and_the_metrics_are_open(front):
    with httpx.Client(base_url=front.http.base_url, trust_env=False, verify=False) as stranger:
        assert {stranger.get(path).status_code for path in ("/", "/static/page.js", "/metrics")} == {200}
        closed = ("/admin/state", "/admin/requests", "/admin/requests/a")
        assert {stranger.get(path).status_code for path in closed} == {401}
        assert stranger.post("/admin/scale", json={}).status_code == 401
        assert {stranger.get(f"/static/{name}").status_code for name in ("page.py", "..%2Fcluster.py", "")} == {404}


def test_head_is_answered_for_the_metrics_and_the_page(front):
    for path in ("/metrics", "/"):
        head, get = front.http.head(path), front.http.get(path)
        assert (head.status_code, head.headers["content-type"], head.content) == (200, get.headers["content-type"], b"")


def test_metrics_name_the_release_and_the_weights_that_serve_but_no_folder(front):
    models = {"old": ("/private/a", None), "new": ("/private/b", None)}
    front.cluster.models, front.cluster.dispatcher.fleet.versions = models, Versions("new")
    text = front.http.get("/metrics").text
    seen = samples(text)
    assert seen["baton_build_info", front.http.get("/version").json()["version"]] == 1
    assert [seen["baton_model_version", version] for version in models] == [0, 1]
    assert "private" not in text


def test_the_newest_call_with_a_clients_id_is_found_on_any_router(front):
    peer = add_peer(front)

    async def call(cluster, name):
        cluster.open = True
        cluster.submit([Prompt(name, [1], Sampling(9), client_request_id="job 7/" + "x" * 194)], print)

    for cluster, name in ((front.cluster, "first"), (peer, "second"), (front.cluster, "third")):
        front.run(call(cluster, name))
        found = front.http.get("/admin/requests/job 7/" + "x" * 300).json()
        assert (found["id"], found["router"]) == (name, cluster.router)
    assert front.http.get("/admin/requests/second?index=1").json()["error"]["param"] == "index"


def test_an_idle_server_lists_no_requests(front):
    assert front.http.get("/admin/requests").json() == {"requests": []}


def test_bad_queries_are_named(front):
    for path, status, words in (
        ("/admin/requests?limit=0", 400, "limit"),
        ("/admin/requests?limit=201", 400, "limit"),
        ("/admin/requests?order=best", 400, "order"),
        ("/admin/requests/a?index=-1", 400, "index"),
        ("/admin/requests/a", 404, "No running or recent request"),
    ):
        reply = front.http.get(path)
        assert (reply.status_code, words in reply.json()["error"]["message"]) == (status, True), reply.text


def test_retire_passes_on_a_known_name_and_refuses_any_other(front):
    calls = []

    async def retire(pipeline):
        if calls:
            raise UserError("Its replacement could not start.")
        calls.append(pipeline)

    assert front.http.post("/admin/retire", json={"pipeline": "decode-0"}).status_code == 503
    front.cluster.retire, front.cluster.open = retire, True
    front.cluster.pipeline_infos = {"decode-0": PipelineInfo("decode-0", "decode")}
    assert (
        front.http.post("/admin/retire", json={"pipeline": "decode-0"}).json() == front.http.get("/admin/state").json()
    )
    for body, status, words in (
        ({"pipeline": "decode-0"}, 409, "could not start"),
        ({"pipeline": "decode-7"}, 404, "this server has decode-0"),
        ({"pipeline": "a\nb"}, 400, "pipeline"),
        ({}, 400, "pipeline"),
    ):
        reply = front.http.post("/admin/retire", json=body)
        assert (reply.status_code, words in reply.json()["error"]["message"]) == (status, True), reply.text
    assert calls == ["decode-0"]

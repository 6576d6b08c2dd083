from contextlib import contextmanager

import pytest

from baton.common.errors import UserError
from baton.router.cluster import Cluster
from baton.router.controls import LoadFolder
from baton.router.intake.keys import Keys
from baton.router.ops.rollout import MayLoad
from baton.router.ops.routes import add_routes
from tests.router.front.fake import make_service, serving
from tests.support.schedulers import resolved

ROUTES = {"/admin/rollout": "model", "/update_weights_from_disk": "model_path"}


@contextmanager
def front_on(tiny_model, address, admin_key=None):
    """It really listens on loopback. `address` is where the routes are told that it does."""

    async def roll_out(model, revision, drain_timeout):
        if model == "bad":
            raise UserError("It is truncated.")
        front.loaded.append((model, revision, drain_timeout))
        return "abc"

    async def control(wish):
        if wish == ("bad",):
            raise UserError("It is lost.")
        front.asked.append(wish)
        if isinstance(wish, LoadFolder):
            return f"Now serving version {await roll_out(wish.model, None, None)}."
        return "Done."

    with serving(make_service(tiny_model, keys=Keys(admin=(admin_key,) if admin_key else ()))) as front:
        cluster, front.loaded, front.asked = Cluster(resolved(), max_queued=8), [], []
        cluster.roll_out, cluster.control, cluster.open = roll_out, control, True
        add_routes(front.app, cluster, "tiny", may_load=MayLoad.on(address, admin_key))
        yield front


@pytest.fixture(scope="module")
def local(tiny_model):
    with front_on(tiny_model, "127.0.0.1") as front:
        yield front


def statuses(front, **headers):
    return {front.http.post(path, json={field: "m"}, headers=headers).status_code for path, field in ROUTES.items()}


def test_both_routes_pass_on_the_model_and_answer_in_their_own_shapes(local):
    local.loaded.clear()
    assert local.post("/admin/rollout", model="org/m", revision="v2") == local.http.get("/admin/state").json()
    local.post("/admin/rollout", model="/m", drain_timeout=1.5)
    reply = local.post("/update_weights_from_disk", model_path="/m", load_format=None, torch_empty_cache=True)
    assert reply == {"success": True, "message": "Now serving version abc.", "num_paused_requests": 0}
    assert local.loaded == [("org/m", "v2", None), ("/m", None, 1.5), ("/m", None, None)]


def test_a_refusal_names_its_cause_and_loads_nothing(local):
    local.loaded.clear()
    for path, body, status, words in (
        ("/admin/rollout", {"model": "bad"}, 409, "It is truncated."),
        ("/admin/rollout", {}, 400, "model"),
        *(("/admin/rollout", {"model": "m", "drain_timeout": bad}, 400, "drain_timeout") for bad in (-1, "5", True)),
        ("/admin/rollout", {"model": "m", "revison": "v2"}, 400, "revison"),
        *(("/admin/rollout", {"model": name}, 400, "model") for name in ("", "a\0b", "a\n", "a" * 1025)),
        ("/update_weights_from_disk", {"model_path": "bad"}, 400, "It is truncated."),
        ("/update_weights_from_disk", {"model_path": "m", "load_format": "pt"}, 400, "load_format"),
        ("/update_weights_from_disk", {"model_path": "m", "abort_all_requests": True}, 400, "abort_all_requests"),
    ):
        reply = local.http.post(path, json=body)
        assert (reply.status_code, words in reply.json()["error"]["message"]) == (status, True), reply.text
        assert path == "/admin/rollout" or reply.json()["success"] is False
    assert not local.loaded


def test_without_an_admin_key_only_json_for_a_loopback_host_is_taken(local):
    for host in ("localhost", "LOCALHOST:8000", "127.0.0.1:8000", "[::1]:8000"):
        assert statuses(local, Host=host) == {200}
    for host in ("other.invalid", "localhost.other.invalid", "127.0.0.1.other.invalid", "192.0.2.1", "[", ""):
        assert statuses(local, Host=host) == {403}
    assert statuses(local, **{"Content-Type": "text/plain"}) == {415}


def test_beyond_loopback_it_takes_the_admin_key(tiny_model):
    with front_on(tiny_model, "0.0.0.0") as front:
        assert statuses(front) == {403}
    with front_on(tiny_model, "0.0.0.0", "admin") as front:
        assert statuses(front) == {401}
        assert statuses(front, Authorization="Bearer admin", Host="other.invalid") == {200}

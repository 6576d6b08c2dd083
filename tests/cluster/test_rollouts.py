"""One real server through several rollouts. The tests run in order."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from baton.common.checkpoints.config import read_config
from baton.common.checkpoints.files import WEIGHTS
from baton.common.options import Options
from baton.common.plan import host
from baton.common.plan.memory import plan_pipeline
from baton.common.plan.resolve import resolve
from baton.deploy.command.cli import main
from benchmarks.harness.checkpoints import Oracle, random_prompt, write_checkpoint
from benchmarks.harness.cluster import wait_for
from tests.support.faults import FaultyServer
from tests.support.streams import Stream, bits

SETTINGS = {"prefill_replicas": 0, "prefill_pp": 1, "kv_cache_dtype": "float32", "max_total_tokens": 512}
PROMPT = random_prompt(50, seed=1)


@pytest.fixture(scope="module")
def models(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    shutil.copytree(tiny_model, folder / "first")
    write_checkpoint(folder / "second", seed=1)
    return folder


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    """With one stage, on a host that has room for two."""
    config = read_config(models / "first")
    options = resolve(Options(**SETTINGS), config, gpus=0)
    (shard,) = plan_pipeline(config, options, "decode", 1 << 40).shards
    settings = SETTINGS | {"mem_fraction_static": 2.5 * shard.total_bytes / host.memory_bytes()}
    flags = [f"--{name}={value}" for name, value in settings.items()]
    with FaultyServer(tmp_path_factory.mktemp("rules"), models / "first", *flags, "--watchdog-timeout=300") as server:
        yield server
        print(server.log)


@pytest.fixture(scope="module")
def first(server):
    return server.complete(PROMPT)


def outcome(reply):
    return reply["system_fingerprint"], bits(reply)


def serving(server):
    return [version["id"] for version in server.state()["versions"] if version["serving"]]


def stores_held(server):
    (driver,) = [each for each in server.descendants() if "baton.deploy.engine.driver_main" in each.cmdline()]
    links = [str(path.resolve()) for path in Path(f"/proc/{driver.pid}/fd").iterdir()]
    return re.findall(r"baton-weights-(\w+)", " ".join(links))


def test_a_wrong_checkpoint_is_refused_and_the_same_one_changes_nothing(server, first, models, tmp_path):
    cut = shutil.copytree(models / "second", tmp_path / "cut")
    (cut / WEIGHTS).write_bytes((cut / WEIGHTS).read_bytes()[:-100])
    refused = server.http.post("/admin/rollout", json={"model": str(cut)})
    assert (refused.status_code, "is truncated" in refused.text) == (409, True)
    assert server.http.post("/update_weights_from_disk", json={"model_path": server.model}).json()["success"]
    assert [(each["id"], each["epoch"]) for each in server.state()["pipelines"]] == [("decode-0", 1)]
    assert outcome(server.complete(PROMPT)) == outcome(first)


def test_an_update_to_shards_beside_a_stale_single_file_does_not_report_success(server, models, tmp_path):
    folder = write_checkpoint(shutil.copytree(models / "first", tmp_path / "both"), seed=1, max_shard_size="600KB")
    answer = server.http.post("/update_weights_from_disk", json={"model_path": str(folder)}).json()
    assert answer["success"] is False
    assert re.search(f"model-00001-of-.* and also {WEIGHTS}", answer["message"])


def test_with_room_new_calls_move_at_once_and_a_running_one_ends_on_its_own_version(server, first, models, capsys):
    server.rules.set("pause", "decode-0/*", at=53)
    stream = Stream(server, PROMPT, 8)
    server.rules.struck("pause")
    with ThreadPoolExecutor(1) as operator:
        command = operator.submit(main, ["rollout", str(models / "second"), "--url", server.url, "--json"])
        wait_for(lambda: "Waiting for the last calls" in server.log, "the new version to serve")
        second = server.complete(PROMPT, return_token_ids=True)
        assert not command.done() and len(stores_held(server)) == 2
        server.rules.clear()
        assert command.exception().code == 0
    assert stream.bits() == bits(first)
    assert {event["system_fingerprint"] for event in stream.events} == {first["system_fingerprint"]}

    assert second["choices"][0]["token_ids"] == Oracle(models / "second").greedy(PROMPT, 8).tokens
    assert bits(second) != bits(first)
    (version,) = json.loads(capsys.readouterr().out)["versions"]
    assert [version["id"]] == [second["system_fingerprint"]] == serving(server) == stores_held(server)
    assert server.get("/model_info")["model_path"] == str(models / "second")
    assert outcome(server.complete(PROMPT, model=str(models / "second"))) == outcome(second)
    server.assert_clean()


def test_without_room_a_failed_load_brings_back_weights_whose_files_were_overwritten(server, models):
    server.http.post("/admin/scale", json={"prefill": 1}).raise_for_status()
    second = server.complete(PROMPT)
    (models / "second" / WEIGHTS).write_bytes((models / "first" / WEIGHTS).read_bytes())
    server.rules.set("refuse", "prefill-*", folder="first")
    with ThreadPoolExecutor(1) as operator:
        call = operator.submit(server.http.post, "/update_weights_from_disk", json={"model_path": server.model})
        wait_for(lambda: "new ones wait" in server.log, "the old version to be drained")
        assert server.http.get("/ready").status_code == 503
        assert outcome(server.complete(PROMPT)) == outcome(second)
        refused = call.result()
    assert (refused.status_code, refused.json()["success"]) == (400, False)
    assert refused.json()["message"].endswith("stays on its old weights. Its load was told to fail.")
    assert stores_held(server) == [second["system_fingerprint"]]


def test_without_room_calls_wait_for_new_weights_at_the_same_path(server, first, models):
    server.rules.clear()
    seen = len(server.log)
    with ThreadPoolExecutor(1) as operator:
        body = {"model_path": str(models / "second")}
        call = operator.submit(server.http.post, "/update_weights_from_disk", json=body)
        wait_for(lambda: "new ones wait" in server.log[seen:], "the old version to be drained")
        reply = server.complete(PROMPT)
        assert call.result().json()["success"]
    assert outcome(reply) == outcome(first)
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert [each["role"] for each in server.assert_clean()["pipelines"]] == ["prefill", "decode"]


def test_without_room_a_stream_outlives_a_cancelled_rollout_but_not_a_drain_timeout(server, first, models):
    third, before = write_checkpoint(models / "third", seed=2), server.state()["pipelines"]
    server.rules.set("pause", "decode-*", at=53)
    stream = Stream(server, PROMPT, 8)
    server.rules.struck("pause")
    with ThreadPoolExecutor(2) as others:
        call = others.submit(server.http.post, "/admin/rollout", json={"model": str(third)})
        wait_for(lambda: server.http.get("/ready").status_code == 503, "new calls to be held")
        waiting = others.submit(server.complete, PROMPT)
        assert "new ones wait" in " ".join(server.state()["waiting_for"])
        back = server.http.post("/admin/rollout", json={"model": str(models / "first")}).raise_for_status().json()
        assert (call.result().status_code, "has replaced" in call.result().text) == (409, True)
        assert [each["stages"] for each in back["pipelines"]] == [each["stages"] for each in before]
        assert server.http.get("/ready").status_code == 200
        server.rules.clear()
        assert stream.bits() == bits(waiting.result()) == bits(first)
    assert server.get("/model_info")["model_path"] == str(models / "first"), "it follows the folder"

    server.rules.set("pause", "decode-*", at=53)
    stream = Stream(server, PROMPT, 8)
    server.rules.struck("pause")
    with ThreadPoolExecutor(1) as operator:
        call = operator.submit(server.http.post, "/admin/rollout", json={"model": str(third), "drain_timeout": 0.5})
        assert "A rollout has removed the weights" in stream.end()[-1]["error"]["message"]
        server.rules.clear()
        assert call.result().raise_for_status().json()["waiting_for"] == []
    assert bits(server.complete(PROMPT)) != bits(first)
    server.assert_clean()

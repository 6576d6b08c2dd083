"""One real server, through pauses and changes to its files. The tests run in order, and the last one ends it."""

import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from baton.common.checkpoints.files import WEIGHTS
from baton.deploy.command.remote import show_state
from benchmarks.harness.checkpoints import random_prompt
from benchmarks.harness.cluster import wait_for
from benchmarks.harness.replies import bits
from tests.support.faults import FaultyServer

pytestmark = pytest.mark.slow

WATCHDOG = 4
FLAGS = f"""--kv-cache-dtype float32 --chunked-prefill-size 16 --local-prefill-tokens 0 --max-total-tokens 512
    --prefill-pp 1 --watchdog-timeout {WATCHDOG} --replacement-timeout 6"""
PROMPT = random_prompt(50, seed=1)


@pytest.fixture(scope="module")
def models(tiny_model, tmp_path_factory):
    """`current` is a link to `first`. `weights` is another name for its weights, which outlives that folder."""
    folder = tmp_path_factory.mktemp("models")
    shutil.copytree(tiny_model, folder / "first")
    (folder / "current").symlink_to("first")
    (folder / "weights").hardlink_to(folder / "first" / WEIGHTS)
    return folder


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    with FaultyServer(tmp_path_factory.mktemp("rules"), models / "current", *FLAGS.split()) as server:
        yield server
        print(server.log)


@pytest.fixture(scope="module")
def answer(server):
    """From before anything happened to the server."""
    return bits(server.complete(PROMPT))


def epochs(server):
    return [pipeline["epoch"] for pipeline in server.assert_clean()["pipelines"]]


def scratch_folder(server):
    (head,) = [process for process in server.descendants() if process.name() == "gcs_server"]
    return Path(head.environ()["HOME"])


def kill_decode(server):
    epoch = server.pipeline("decode-0")["epoch"]
    server.process_of("decode-0/0").kill()
    wait_for(lambda: server.pipeline("decode-0")["epoch"] > epoch, "the loss to be noticed")


def test_a_paused_router_replaces_nothing(server, answer):
    server.rules.set("slow", "decode-*", seconds=0.2)
    stream = server.stream(PROMPT)
    first = next(stream)
    with server.paused(router_only=True):
        time.sleep(3 * WATCHDOG + 1)  # longer than the router waits for a silent stream
    server.rules.clear()
    assert bits(first, *stream) == answer
    assert epochs(server) == [1, 1]


def test_a_server_that_is_paused_inside_a_step_replaces_nothing(server, answer):
    server.rules.set("pause", "decode-*", at=52)
    with ThreadPoolExecutor(1) as client:
        reply = client.submit(server.complete, PROMPT)
        server.rules.struck("pause")
        with server.paused():
            time.sleep(WATCHDOG + 1)
        time.sleep(1.2)  # so that a heartbeat finds the stage still inside that step
        server.rules.clear()
        assert bits(reply.result()) == answer
    assert epochs(server) == [1, 1]


def test_a_stage_is_replaced_after_its_model_was_swapped_and_deleted_and_the_scratch_folder_cleaned(
    server, answer, models
):
    (models / "second").mkdir()
    (models / "current").unlink()
    (models / "current").symlink_to("second")
    shutil.rmtree(models / "first")
    scratch = scratch_folder(server)
    shutil.rmtree(scratch, ignore_errors=True)
    assert not list(scratch.glob("*/sockets/*"))
    kill_decode(server)
    assert epochs(server) == [1, 2]
    assert bits(server.complete(PROMPT)) == answer
    boolean = {"type": "json_schema", "json_schema": {"name": "flag", "schema": {"type": "boolean"}}}
    constrained = server.complete(PROMPT, 16, response_format=boolean, ignore_eos=False)
    assert constrained["choices"][0]["text"] in ("true", "false"), "a grammar needs the tokenizer, which is gone too"


def test_a_replaced_stage_maps_the_hosts_copy_of_weights_whose_file_was_overwritten(server, answer, models):
    weights = models / "weights"
    weights.write_bytes(bytes(weights.stat().st_size))
    kill_decode(server)
    assert epochs(server) == [1, 3]
    assert bits(server.complete(PROMPT)) == answer
    maps = [Path(f"/proc/{server.process_of(name).pid}/maps").read_text() for name in ("prefill-0/0", "decode-0/0")]
    of_prefill, of_decode = (set(re.findall(r"(\d+) +/memfd:baton-weights", each)) for each in maps)
    assert of_prefill == of_decode and len(of_decode) == 1


def test_a_replacement_that_fails_gives_its_cause_until_that_is_mended(server, answer, capsys):
    server.rules.set("refuse", "decode-*", folder="*")
    kill_decode(server)
    problem = wait_for(lambda: server.pipeline("decode-0")["problem"], "the replacement to fail")
    assert problem == "decode-0 cannot be replaced: Its load was told to fail."
    refused = server.http.post("/v1/completions", json={"model": server.model, "prompt": PROMPT})
    assert (refused.status_code, refused.json()["error"]["message"]) == (503, problem)
    assert server.http.get("/health").status_code == 503
    show_state(server.state())
    assert problem in capsys.readouterr().out

    server.rules.clear()
    assert epochs(server) == [1, 4]
    assert server.pipeline("decode-0")["problem"] is None
    assert server.http.get("/health").status_code == 200
    assert bits(server.complete(PROMPT)) == answer


def test_a_server_that_cannot_heal_exits_with_the_cause(server):
    scratch = scratch_folder(server)
    (sockets,) = {path.resolve() for path in scratch.glob("*/sockets")}
    shutil.rmtree(sockets)
    sockets.touch()
    kill_decode(server)
    assert server.process.wait(120) == 1
    assert "(6 s). decode-0 cannot be replaced: Cannot write to the scratch folder" in server.log.splitlines()[-1]

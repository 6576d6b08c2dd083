"""`baton status`, `baton scale` and SIGTERM, on one server whose streams run through every change."""

import json
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

from baton.deploy.command.cli import main
from benchmarks.harness.checkpoints import random_prompt
from benchmarks.harness.cluster import Server, is_alive, wait_for
from tests.support.streams import Stream, bits

KEY = "scaling-key"
TOKENS = 600  # two minutes, with the brake on
REQUESTS = [(random_prompt(40, seed), TOKENS, {"temperature": seed % 2, "seed": seed}) for seed in range(4)]


@contextmanager
def paced_server(model, folder, *flags):
    command = (sys.executable, "-m", "tests.support.paced")
    small = ("--device=cpu", "--prefill-pp=1", "--local-prefill-tokens=0", "--max-total-tokens=4096")
    environment = {"TEST_BRAKE_FILE": str(folder / "brake"), "BATON_API_KEY": KEY}
    with Server(model, *small, *flags, command=command, env=environment) as server:
        server.http.headers["Authorization"] = f"Bearer {KEY}"
        server.brake = folder / "brake"
        yield server


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    """It starts colocated, so that the first prefill pipeline is one that `baton scale` has made."""
    flags = ("--prefill-replicas=0", "--shutdown-timeout=240")
    with paced_server(tiny_model, tmp_path_factory.mktemp("paced"), *flags) as server:
        yield server


@pytest.fixture(scope="module")
def expected(server):
    streams = [Stream(server, prompt, tokens, **fields) for prompt, tokens, fields in REQUESTS]
    answers = [stream.bits() for stream in streams]
    assert {len(answer) for answer in answers} == {TOKENS}
    server.http.post("/flush_cache").raise_for_status()
    return answers


def start(server, requests):
    server.brake.touch()
    return [Stream(server, prompt, tokens, **fields).advance() for prompt, tokens, fields in requests]


def finish(server, streams):
    for stream in streams:
        stream.advance()
    server.brake.unlink()
    return [stream.bits() for stream in streams]


def baton(server, *args):
    """The command's exit status: 0, or its sentence."""
    with pytest.raises(SystemExit) as caught:
        main([*args, "--url", server.url, "--api-key", KEY])
    return caught.value.code


def stages(server):
    return {each["id"]: psutil.Process(each["stages"][0]["pid"]) for each in server.state()["pipelines"]}


def ready_roles(server):
    return sorted(each["role"] for each in server.state()["pipelines"] if each["state"] == "ready")


def readers(server, request_id):
    return {chunk["computed_by"] for chunk in server.trace(request_id)["chunks"]}


@pytest.mark.slow
def test_autoscaling_follows_the_load_and_no_stream_changes(tiny_model, tmp_path, expected):
    flags = "--ttft=5 --tpot=0.1 --max-decode-replicas=2 --max-prefill-replicas=2 --prefill-replicas=2"
    with paced_server(tiny_model, tmp_path, *flags.split(), "--scale-down-delay=12") as server:
        streams = start(server, REQUESTS[:1])
        others = [Stream(server, prompt, 100, **fields) for prompt, _, fields in REQUESTS[1:]]
        wait_for(lambda: ready_roles(server).count("decode") == 2, "a second decode pipeline")
        streams += start(server, REQUESTS[1:2])
        assert [each.bits() for each in others] == [answer[:100] for answer in expected[1:]]
        assert finish(server, streams) == expected[:2]
        streams = start(server, REQUESTS[2:3])
        wait_for(lambda: ready_roles(server) == ["decode", "prefill"], "the needless pipelines to go")
        assert finish(server, streams) == expected[2:3]
        reasons = [each["reason"] for each in server.state()["decisions"]]
        assert sorted(re.findall(r"\w+ from \d to \d", " ".join(reasons))) == [
            *("decode from 1 to 2", "decode from 2 to 1", "prefill from 2 to 1")
        ]
        assert all(f"Autoscaling: {reason}" in server.log for reason in reasons)
        server.assert_clean()


@pytest.mark.slow
def test_fixed_devices_move_a_pipeline_to_the_role_that_is_short_and_no_stream_changes(tiny_model, tmp_path, expected):
    flags = "--ttft=5 --tpot=0.1 --fixed-devices --prefill-replicas=2 --scale-down-delay=12"
    with paced_server(tiny_model, tmp_path, *flags.split()) as server:
        streams = start(server, REQUESTS)
        wait_for(lambda: ready_roles(server) == ["decode", "decode", "prefill"], "a pipeline to change its role")
        assert finish(server, streams) == expected
        first = server.state()["decisions"][0]
        assert (first["prefill"], first["decode"]) == (1, 2)
        server.assert_clean()


def test_status_shows_the_live_pipelines(server, capsys):
    assert baton(server, "status") == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[2].startswith("decode-0 ready 1 ")
    assert lines[2].endswith(" [0,4) 127.0.0.1")
    assert lines[3] == "requests: 0 queued, 0 running"


def test_more_pipelines_than_fit_are_refused_before_any_starts(server):
    if psutil.virtual_memory().total > 64 << 30:
        pytest.skip("this machine might hold them")
    before = stages(server)
    assert "would need" in baton(server, "scale", "--decode=256")
    assert stages(server) == before
    assert "Loading" not in server.log.partition("Baton is ready")[2]


def test_streams_keep_their_bits_while_the_cluster_grows_and_shrinks(server, expected, capsys):
    streams = start(server, REQUESTS[:2])
    with ThreadPoolExecutor(1) as background:
        growing = background.submit(baton, server, "scale", "--prefill=1", "--decode=2", "--json")
        wait_for(lambda: growing.done() or len(server.state()["pipelines"]) == 3, "the change to begin")
        assert server.http.get("/ready").status_code == 200
        assert server.state()["wanted"]["decode"] == 2
        assert growing.result() == 0
    listed = {each["id"]: each["state"] for each in json.loads(capsys.readouterr().out)["pipelines"]}
    assert listed == dict.fromkeys(["prefill-0", "decode-0", "decode-1"], "ready")

    streams += start(server, REQUESTS[2:])
    assert [readers(server, stream.id) for stream in streams[2:]] == [{"prefill-0"}] * 2
    assert server.pipeline("decode-1")["blocks"]["held"]
    grown = stages(server)

    assert baton(server, "scale", "--prefill=0", "--decode=1") == 0
    assert stages(server) == {"decode-0": grown.pop("decode-0")}
    wait_for(lambda: not any(map(is_alive, grown.values())), "the retired stages to end")
    assert server.http.get("/ready").status_code == 200
    assert finish(server, streams) == expected
    assert {server.trace(stream.id)["attempts"] for stream in streams} == {1, 2}  # only those of decode-1 moved
    assert readers(server, server.complete(random_prompt(40, seed=9))["id"]) == {"decode-0"}
    server.assert_clean()
    assert not any(word in server.log for word in ("lost", "ERROR", "Traceback")), server.log


def test_a_retired_pipeline_hands_its_streams_to_one_of_another_name(server, expected):
    streams, (old,) = start(server, REQUESTS[:2]), stages(server).values()
    assert baton(server, "retire", "decode-0") == 0
    assert list(stages(server)) == ["decode-1"]
    wait_for(lambda: not is_alive(old), "the retired stage to end")
    assert finish(server, streams) == expected[:2]
    assert "There is no pipeline decode-0" in baton(server, "retire", "decode-0")
    server.assert_clean()


def test_sigterm_turns_ready_off_and_lets_running_requests_finish(server, expected):
    """The module's server ends here."""
    streams = start(server, REQUESTS[:2])
    processes = server.descendants()
    server.process.send_signal(signal.SIGTERM)
    wait_for(lambda: server.http.get("/ready").status_code == 503, "/ready to turn off")
    assert server.http.get("/health").status_code == 200
    assert server.http.post("/v1/completions", json={"prompt": "late"}).status_code == 503
    assert finish(server, streams) == expected[:2]
    assert server.process.wait(120) == 0
    assert not any(map(is_alive, processes))
    assert "Traceback" not in server.log


def test_at_the_deadline_a_request_gets_an_error_and_the_exit_is_clean(tiny_model, tmp_path):
    with paced_server(tiny_model, tmp_path, "--prefill-replicas=0", "--shutdown-timeout=0.5") as server:
        (stream,) = start(server, REQUESTS[:1])
        server.process.send_signal(signal.SIGTERM)
        *events, last = stream.end()
        assert "shut down" in last["error"]["message"]
        assert 0 < len(bits(*events)) < TOKENS
        assert server.process.wait(120) == 0

"""What a user sees of `baton serve` starting, refusing to start, and being stopped."""

import ipaddress
import json
import os
import re
import shlex
import shutil
import signal
import socket
import threading
from contextlib import ExitStack, suppress
from http.server import ThreadingHTTPServer
from pathlib import Path

import grpc
import httpx
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from baton.kernels.cpu.kernels import isas
from benchmarks.harness.checkpoints import edit_config
from benchmarks.harness.cluster import Server, is_alive, wait_for
from tests.common.checkpoints.test_source import Hub

SMALLEST = ("--device=cpu", "--prefill-replicas=0")


class StallingHub(Hub):
    def do_GET(self):
        if self.command == "GET" and self.path.endswith(".safetensors"):
            self.server.asked_for_weights.set()
            self.server.gives_weights.wait()
        with suppress(ConnectionError):
            super().do_GET()


@pytest.fixture(scope="module")
def hub(tiny_model, tmp_path_factory):
    """Publishes the tiny model as owner/model, on loopback."""
    with ThreadingHTTPServer(("127.0.0.1", 0), StallingHub) as hub:
        hub.files, hub.paths = {path.name: path.read_bytes() for path in tiny_model.iterdir()}, []
        hub.asked_for_weights, hub.gives_weights = threading.Event(), threading.Event()
        hub.gives_weights.set()

        def environment():
            home = tmp_path_factory.mktemp("hub-home")
            folders = {"HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub")}
            address = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "no_proxy": "127.0.0.1"}
            return folders | address | {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_PROGRESS_BARS": "0", "HF_TOKEN": ""}

        hub.environment = environment
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        yield hub
        hub.shutdown()


@pytest.fixture
def launch():
    """Starts servers without waiting for them."""
    with ExitStack() as stack:

        def launch(*args, **settings):
            server = Server(*args, **settings)
            stack.push(server)
            return server

        yield launch


def survivors(server):
    """By session, which an orphan keeps."""
    found = []
    for process in psutil.process_iter():
        with suppress(ProcessLookupError):
            if os.getsid(process.pid) == server.process.pid and is_alive(process):
                found.append(process)
    return found


def refusal(server):
    assert server.process.wait(120) == 1, server.log
    *progress, sentence = server.log.splitlines()
    assert all(line.startswith(("Opening ", "Joining ")) for line in progress), server.log
    assert re.fullmatch(r"baton: [A-Z-].*\.", sentence)
    return sentence


def test_a_wrong_model_name_gets_one_sentence(launch, hub):
    sentence = refusal(launch("owner/modle", env=hub.environment()))
    assert "'owner/modle' is neither a folder nor on the hub" in sentence


def test_an_unsupported_architecture_gets_one_sentence(launch, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    edit_config(folder, model_type="gpt2", architectures=["GPT2LMHeadModel"])
    assert re.search("gpt2.*llama", refusal(launch(folder)), re.IGNORECASE)


def test_more_stages_than_layers_get_one_sentence(launch, tiny_model):
    assert "more stages than the model's 4 layers" in refusal(launch(tiny_model, "--prefill-pp=5"))


@pytest.mark.parametrize("flag", ["--port", "--grpc-port"])
def test_a_busy_port_gets_one_sentence(launch, tiny_model, flag):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        sentence = refusal(launch(tiny_model, flag, port))
    assert sentence == f"baton: Cannot listen on 127.0.0.1:{port}: address already in use; choose another {flag}."


def test_a_ray_head_that_is_not_there_gets_one_sentence(launch, tiny_model):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        assert f"Cannot join the Ray cluster at {address}" in refusal(launch(tiny_model, "--ray-address", address))


@pytest.fixture(scope="module")
def pair(hub, tiny_model):
    """Two servers that start at the same moment. The first downloads its model. The last tests here end them."""
    with ExitStack() as stack:
        flags = ("--device=cpu", "--max-total-tokens=1024", "--grpc-port=0")
        first = stack.push(Server("owner/model", *flags, env=hub.environment()))
        # As a config file would name it, with no shell to expand it. Stages have another HOME.
        second = stack.push(Server(f"~/{tiny_model.name}", *SMALLEST, env={"HOME": str(tiny_model.parent)}))
        yield first.__enter__(), second.__enter__()


def test_two_servers_run_side_by_side(pair):
    first, second = (server.complete("Hello")["choices"][0]["logprobs"] for server in pair)
    assert first["tokens"] == second["tokens"]


def test_start_up_shows_progress_then_the_topology_and_the_pools(pair):
    steps = [
        "Opening owner/model",
        "100%",
        "Loading 3 stage processes",
        "prefill-0 is ready",
        r"prefill-0 +\[0,2\) \[2,4\) +1 +127.0.0.1 +\w+ +1,024 tokens",
        r"decode-0 +\[0,4\) +1 +127.0.0.1 +\w+ +1,024 tokens",
        "The KV pool holds 1,024 tokens, less than the context of 4,096",
        "Baton is ready",
    ]
    assert re.search(".*".join(steps), pair[0].log, re.DOTALL), pair[0].log
    assert "less than the context" not in pair[1].log


@pytest.mark.skipif(not isas(), reason="the native kernels are not built")
def test_the_banner_and_the_state_name_the_instruction_set(pair):
    assert f"The native kernels use {isas()[0]} instructions." in pair[0].log
    stages = [stage for pipeline in pair[0].state()["pipelines"] for stage in pipeline["stages"]]
    assert [stage["instruction_set"] for stage in stages] == [isas()[0]] * 3


def test_the_curl_line_is_a_request_that_works(pair):
    line = wait_for(lambda: re.search(r"(?m)^ +curl .*\n", pair[0].log), "the curl line")[0]
    _, url, _, header, _, body = shlex.split(line)
    reply = httpx.post(url, headers=[header.split(": ")], content=body, trust_env=False, timeout=120)
    assert reply.json()["choices"][0]["message"]["role"] == "assistant"
    assert json.loads(body)["model"] == "owner/model"


def test_the_banner_names_the_grpc_port_that_was_picked(pair):
    address = re.search(r"(?m)^The gRPC API is at (127.0.0.1:\d+)$", pair[0].log)[1]
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=120)
    assert health.status == health.SERVING
    assert "gRPC" not in pair[1].log


def test_a_local_run_listens_and_talks_on_loopback_only(pair):
    connections = [each for process in survivors(pair[0]) for each in process.net_connections()]
    assert sum(each.status == psutil.CONN_LISTEN for each in connections) >= 10
    ends = {end.ip.removeprefix("::ffff:") for each in connections for end in (each.laddr, each.raddr) if end}
    assert all(ipaddress.ip_address(end).is_loopback for end in ends), ends


def rays_home(server):
    (head,) = [process for process in server.descendants() if process.name() == "gcs_server"]
    return Path(head.environ()["HOME"])


def test_ray_runs_in_a_private_home_without_its_autoscaler_or_its_reporter(pair):
    assert (rays_home(pair[0]) / "ray_bootstrap_config.yaml").is_file()
    logs = {path.name for path in rays_home(pair[0]).glob("session_latest/logs/*")}
    assert "raylet.out" in logs
    assert not [name for name in logs if name.startswith(("monitor.", "dashboard."))]


def freeze_decode(server):
    psutil.Process(server.pipeline("decode-0")["stages"][0]["pid"]).suspend()


def ctrl_c(server):
    """As a terminal sends it, to the whole process group, and pressed again and again."""

    def ended():
        with suppress(ProcessLookupError):
            os.killpg(server.process.pid, signal.SIGINT)
        return server.process.poll() is not None

    wait_for(ended, "the server to end")
    assert "Traceback" not in server.log, server.log
    assert (server.process.returncode, survivors(server)) == (0, [])


def test_ctrl_c_leaves_no_process_and_no_folder(pair):
    server = pair[0]
    assert {*server.descendants()} < {*survivors(server)}
    home = rays_home(server)
    freeze_decode(server)
    ctrl_c(server)
    assert not home.exists()


def test_a_killed_launcher_leaves_no_orphans(pair):
    server = pair[1]
    assert server.complete("It outlives its neighbour")["usage"]["completion_tokens"] == 8
    home = rays_home(server)
    freeze_decode(server)  # so that it cannot go by itself
    server.process.kill()
    wait_for(lambda: not survivors(server), "every process to end")
    assert not home.exists()


def test_ctrl_c_ends_a_download(launch, hub):
    hub.asked_for_weights.clear()
    hub.gives_weights.clear()
    try:
        server = launch("owner/model", env=hub.environment())
        assert hub.asked_for_weights.wait(120), server.log
        ctrl_c(server)
    finally:
        hub.gives_weights.set()


@pytest.mark.parametrize("moment", ["Ray starts", "stages load"])
def test_ctrl_c_during_start_up_leaves_no_process(launch, tiny_model, moment):
    server = launch(tiny_model, *SMALLEST)
    if moment == "Ray starts":
        wait_for(lambda: len(server.descendants()) > 1, "Ray's first process")
    else:
        wait_for(lambda: "Loading" in server.log, "the stages to load")
    ctrl_c(server)

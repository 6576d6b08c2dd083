"""The steps of test_hosts.py, in order. They run inside its namespaces, on the head of deploy/ray/machines.yaml."""

import json
import os
import re
import secrets
import shlex
import shutil
import socket
import ssl
import subprocess
from contextlib import suppress
from pathlib import Path

import grpc
import pytest
import yaml
import zmq
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from baton.common.transfer.credentials import TLS_NAME, Credentials
from benchmarks.harness.cluster import ROOT, Server, is_alive, wait_for
from tests.support.hosts import Network
from tests.support.streams import Stream, bits

LAUNCH_TEXT = (ROOT / "deploy/ray/machines.yaml").read_text()
LAUNCH = yaml.safe_load(LAUNCH_TEXT)
HEAD, (PREFILL, DECODE), SPARE = LAUNCH["provider"]["head_ip"], LAUNCH["provider"]["worker_ips"], "192.0.2.13"
SECRET, WRONG_SECRET, RAY_TOKEN = (secrets.token_hex(32) for _ in range(3))
PROMPT, TOKENS, SAMPLING = list(range(3, 103)), 1000, {"temperature": 1, "seed": 7}


def start_ray(host, role, resources=None):
    """As `ray up` does: the token in a file, then the launch file's commands."""
    (host.home / ".ray").mkdir()
    (host.home / ".ray/auth_token").write_text(RAY_TOKEN)
    (host.home / "ray_bootstrap_config.yaml").write_text("{}\n")  # no worker is listed, so Ray logs in to none
    if resources:
        (host.home / "baton-resources.json").write_text(json.dumps(resources))
        # On a large machine, Ray would start a process for every core.
        host.environment["RAY_OVERRIDE_RESOURCES"] = json.dumps({"CPU": sum(resources.values())})
    commands = "\n".join(LAUNCH[f"{role}_start_ray_commands"])
    return host.start(commands, RAY_AUTH_MODE=LAUNCH["auth_mode"], RAY_HEAD_IP=HEAD)


@pytest.fixture(scope="module")
def network():
    environment = {
        "HF_HUB_OFFLINE": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
        "RAY_health_check_period_ms": "300",  # Ray notices a crashed host ten times as soon
    }
    return Network(Path(os.environ["TEST_FOLDER"]), HEAD, environment, shared=[Path(os.environ["TEST_MODEL"])])


@pytest.fixture(scope="module")
def workers(network):
    network.head.check(start_ray(network.head, "head"))
    workers = {"prefill": network.add(PREFILL), "decode": network.add(DECODE)}
    ranks = {"prefill": 2, "decode": 1}
    starting = {host: start_ray(host, "worker", {f"baton_{role}": ranks[role]}) for role, host in workers.items()}
    for host, process in starting.items():
        host.check(process)
    return workers


@pytest.fixture(scope="module")
def server(network, workers):
    """It starts in the home, beside a checkout that is synced as `ray up` does it, and so has no native kernels."""
    home = network.head.home
    unsynced = shutil.ignore_patterns(
        ".*", "__pycache__", *(rule.removeprefix("**/") for rule in LAUNCH["rsync_exclude"])
    )
    shutil.copytree(ROOT, home / "baton", symlinks=True, ignore=unsynced)
    command = shlex.split(re.search(r"'(baton serve .*)'", LAUNCH_TEXT)[1].replace("~/", ""))
    command = command[: command.index("--cluster-name")]  # ray_up.py runs it with the name
    flags = ["--device=cpu", "--max-total-tokens=2048", "--chunked-prefill-size=32", "--watchdog-timeout=4"]
    flags += ["--disable-radix-cache", "--local-prefill-tokens=0"]
    environment = network.head.environment | {"BATON_CLUSTER_SECRET": SECRET}
    with Server(os.environ["TEST_MODEL"], *flags, command=command, env=environment, cwd=home) as server:
        yield server
        print(server.log)


@pytest.fixture(scope="module")
def expected(server):
    return bits(server.complete(PROMPT, TOKENS, **SAMPLING))


def hosts_of(server, pipeline):
    return {stage["host"] for stage in server.pipeline(pipeline)["stages"]}


def test_prefill_and_decode_serve_from_different_hosts(server, expected):
    assert (hosts_of(server, "prefill-0"), hosts_of(server, "decode-0")) == ({PREFILL}, {DECODE})
    assert len(expected) == TOKENS
    reply = server.complete(PROMPT, 8, **SAMPLING)
    assert bits(reply) == expected[:8]
    assert [chunk["computed_by"] for chunk in server.trace(reply["id"])["chunks"]] == ["prefill-0"] * 4
    assert server.pipeline("prefill-0")["kv_bytes_sent"]["zmq"] > 0
    server.assert_clean()


def stage_processes(host):
    return [process for process in host.init.children(recursive=True) if re.match(r"ray::(Pre|Dec)", process.name())]


def test_stages_run_at_normal_priority_on_a_ray_that_others_started(server, workers):
    assert {process.nice() for host in workers.values() for process in stage_processes(host)} == {os.nice(0)}


def stage_ports(host):
    """Those of its one stage, by the first byte of their answer to their own protocol's greeting."""
    greeting, tls = ssl.MemoryBIO(), ssl.create_default_context()
    tls.set_alpn_protocols(["h2"])
    with pytest.raises(ssl.SSLWantReadError):
        tls.wrap_bio(ssl.MemoryBIO(), greeting, server_hostname=TLS_NAME).do_handshake()
    # ZeroMQ may reset a connection that greets it in TLS before its answer is read.
    probes = {"tls": (greeting.read(), b"\x16"), "zmq": (b"\xff" + bytes(8) + b"\x7f", b"\xff")}
    found = {}
    sockets = subprocess.check_output(
        [*host.enter, "ss", "--listening", "--tcp", "--numeric", "--processes"], text=True
    )
    for port in re.findall(r":(\d+) .*ray::Decode", sockets):
        for protocol, (hello, answer) in probes.items():
            with socket.create_connection((host.address, int(port)), timeout=60) as peer, suppress(ConnectionError):
                peer.sendall(hello)
                if peer.recv(1) == answer:
                    found[protocol] = (host.address, int(port))
                    break
    return found


def grpc_answer(address, secret):
    """From a peer that takes whatever certificate it is shown."""
    shown = x509.load_pem_x509_certificate(ssl.get_server_certificate(address, timeout=60).encode())
    credentials = grpc.ssl_channel_credentials(shown.public_bytes(Encoding.PEM))
    options = [("grpc.ssl_target_name_override", TLS_NAME)]
    with grpc.secure_channel("{}:{}".format(*address), credentials, options) as channel:
        proof = [("baton-proof-bin", Credentials(secret).derive("grpc"))] if secret else []
        return channel.stream_stream("/baton.Pipeline/Control")(iter([]), timeout=60, metadata=proof).code()


def zmq_accepts(address, secret):
    """From a peer that has somehow learnt the public key."""
    with zmq.Context() as context, context.socket(zmq.PUSH) as peer:
        peer.linger = 0
        if secret:
            peer.curve_serverkey = zmq.curve_public(z85.encode(Credentials(SECRET).derive("zmq")))
            peer.curve_secretkey = z85.encode(Credentials(secret).derive("zmq"))
            peer.curve_publickey = zmq.curve_public(z85.encode(Credentials(secret).derive("zmq")))
        with peer.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED) as monitor:
            peer.connect("tcp://{}:{}".format(*address))
            assert monitor.poll(60_000)
            event = recv_monitor_message(monitor)["event"]
            peer.disable_monitor()
            return event == zmq.EVENT_HANDSHAKE_SUCCEEDED


def test_a_peer_without_the_secret_is_refused(server, workers, expected):
    ports = stage_ports(workers["decode"])
    refused, heard = grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.INVALID_ARGUMENT
    assert [grpc_answer(ports["tls"], secret) for secret in (None, WRONG_SECRET, SECRET)] == [refused, refused, heard]
    assert [zmq_accepts(ports["zmq"], secret) for secret in (None, WRONG_SECRET, SECRET)] == [False, False, True]
    wait_for(lambda: "Refused a peer" in server.log, "the refusal to reach the router's log")
    assert bits(server.complete(PROMPT, 8, **SAMPLING)) == expected[:8]


def test_a_cut_between_prefill_and_decode_costs_an_attempt(server, network, workers, expected):
    network.partition(workers.values(), True)
    seen = len(server.log)
    stream = Stream(server, PROMPT, 8, **SAMPLING)
    wait_for(lambda: "attempt 1" in server.log[seen:], "the transfer to meet its deadline")
    assert not stream.events
    network.partition(workers.values(), False)
    assert stream.bits() == expected[:8]
    assert server.trace(stream.id)["attempts"] > 1
    server.assert_clean()


def test_a_host_that_is_cut_off_in_mid_stream_gets_a_new_pipeline_on_its_return(server, network, workers, expected):
    old = stage_processes(workers["decode"])
    stream = Stream(server, PROMPT, TOKENS, **SAMPLING).advance()
    network.plug(workers["decode"], False)
    wait_for(lambda: server.http.get("/ready").status_code == 503, "the watchdog")
    assert 0 < len(bits(*stream.events)) < TOKENS
    network.plug(workers["decode"], True)
    assert stream.bits() == expected
    assert hosts_of(server, "decode-0") == {DECODE}
    wait_for(lambda: not any(map(is_alive, old)), "the old stage to be killed")
    server.assert_clean()


def test_the_stream_of_a_lost_host_goes_on_at_another(server, network, workers, expected):
    stream = Stream(server, PROMPT, TOKENS, **SAMPLING).advance()
    network.crash(workers["decode"])
    wait_for(lambda: server.http.get("/ready").status_code == 503, "the loss to be noticed")
    assert 0 < len(bits(*stream.events)) < TOKENS
    spare = workers["decode"] = network.add(SPARE)
    spare.check(start_ray(spare, "worker", {"baton_decode": 1}))
    assert stream.bits() == expected
    assert (hosts_of(server, "prefill-0"), hosts_of(server, "decode-0")) == ({PREFILL}, {SPARE})
    server.assert_clean()


def test_stages_die_with_their_router(server, workers):
    stages = [stage_processes(host) for host in workers.values()]
    assert all(stages)
    server.process.kill()
    wait_for(lambda: not any(is_alive(stage) for each in stages for stage in each), "the stages to end")
    assert "Traceback" not in server.log

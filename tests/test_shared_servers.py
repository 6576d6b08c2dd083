"""Runs pytest, with this suite's own hooks, on tests whose shared server stops serving."""

import subprocess
import sys

from benchmarks.harness.cluster import ROOT

SERVER = """
import json, signal, sys, threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background job inherits it as ignored
swallowed = []

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply({"pipelines": [], "chunks": {"open": 0}, "requests": {"running": len(swallowed)}})

    def do_POST(self):
        if b"swallow" in self.rfile.read(int(self.headers["Content-Length"])):
            swallowed.append(self)
        if swallowed:
            threading.Event().wait()
        self.reply({})

    def reply(self, body):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

server = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[-1])), Handler)
print(f"Baton is ready at http://127.0.0.1:{server.server_port}", flush=True)
server.serve_forever()
"""

TESTS = f"""
import sys
import pytest
from benchmarks.harness.cluster import Server
from tests.support import shared_servers

shared_servers.LOOK_SECONDS, shared_servers.STUCK_SECONDS = 0.05, 1.0
pids = []

@pytest.fixture(scope="module")
def server():
    with Server("model", command=(sys.executable, "-c", {SERVER!r})) as server:
        yield server

def test_fails_by_itself(server):
    pids.append(server.process.pid)
    assert False

def test_has_the_same_server(server):
    assert [server.process.pid] == pids

def test_hangs(server):
    server.complete("swallow")

def test_has_a_new_server(server):
    server.complete("hello")
    assert [server.process.pid] != pids
"""


def test_a_stuck_server_fails_one_test_quickly_and_is_replaced_and_a_sound_one_is_kept(tmp_path):
    (tmp_path / "test_inner.py").write_text(TESTS)
    command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", "-rA", str(tmp_path)]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=100).stdout
    outcomes = [line.split()[0] for line in output.splitlines() if "test_inner.py::" in line]
    assert outcomes == ["PASSED", "PASSED", "FAILED", "FAILED"], output
    assert "::test_has_the_same_server\nPASSED" in output
    assert "::test_has_a_new_server\nFAILED" in output
    assert "A server was stuck" in output

"""A real `baton serve` process for tests and benchmarks. Ray starts only through it, and so contacts nobody."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import ClassVar

import httpx
import psutil

from benchmarks.servers import send_signal

ROOT = Path(__file__).parents[2]
BATON = (sys.executable, "-m", "baton.deploy.command.cli", "serve")


def wait_for(condition, what, timeout=120):
    """Poll until `condition` gives something true, and return that."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < timeout, f"timed out waiting for {what}"
        time.sleep(min(0.02 + waited / 5, 0.4))  # polls take the cores from the processes that they wait for
    return value


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Server:
    """Starts at once; `with` waits until it is ready, and afterwards stops it."""

    running: ClassVar[list["Server"]] = []  # those that have been ready, and that nobody has stopped

    def __init__(self, model, *flags, command=BATON, env=None, cwd=ROOT):
        self.model = str(model)
        self._log = tempfile.NamedTemporaryFile(prefix="baton-test-", suffix=".log")  # noqa: SIM115
        self._command, self._flags = command, list(map(str, flags))
        self._env, self._cwd = os.environ | (env or {}), cwd
        self.http = None
        self._launch()

    def _launch(self, *overrides):
        self.process = subprocess.Popen(
            [*self._command, self.model, "--port", "0", *self._flags, *overrides],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=self._env,
            cwd=self._cwd,
            start_new_session=True,
        )

    @property
    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def _wait_until_ready(self):
        def ready():
            assert self.process.poll() is None, f"baton serve ended:\n{self.log}"
            return re.search(r"Baton is ready at (\S+)", self.log)

        try:
            self.url = wait_for(ready, "the server to be ready", timeout=240)[1]
        except BaseException:
            self.stop()
            raise

    def __enter__(self):
        self._wait_until_ready()
        self.http = httpx.Client(base_url=self.url, timeout=240, limits=httpx.Limits(), trust_env=False)
        Server.running.append(self)
        return self

    def __exit__(self, kind, *_):
        self.stop()
        if kind:
            print(self.log)
        self._log.close()

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    @contextmanager
    def paused(self, router_only=False):
        processes = [psutil.Process(self.process.pid)]
        if not router_only:
            processes += self.descendants()
        send_signal(processes, signal.SIGSTOP)
        try:
            yield
        finally:
            send_signal(processes, signal.SIGCONT)

    def stop(self):
        while self in Server.running:
            Server.running.remove(self)
        if self.http:
            self.http.close()
        self._interrupt()

    def end(self):
        """End a server that may be stuck or frozen, and with it the calls that wait for it."""
        self.process.send_signal(signal.SIGCONT)
        with suppress(subprocess.TimeoutExpired):
            self._interrupt()
        self.process.wait()

    def restart(self):
        """A new process with an empty log, on the same ports, so that the clients of the old one work on."""
        overrides = ["--port", str(httpx.URL(self.url).port)]
        if grpc := re.search(r"gRPC API listens on \S+:(\d+)", self.log):
            overrides += ["--grpc-port", grpc[1]]
        self.end()
        self._log.seek(0)
        self._log.truncate()
        self._launch(*overrides)
        self._wait_until_ready()

    def _interrupt(self):
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGINT)
            try:
                self.process.wait(60)
            finally:
                self.process.kill()

    def get(self, path):
        return self.http.get(path).raise_for_status().json()

    def state(self):
        return self.get("/admin/state")

    def pipeline(self, name):
        return next(pipeline for pipeline in self.state()["pipelines"] if pipeline["id"] == name)

    def process_of(self, shard):
        """The process of a shard such as prefill-0/1."""
        pipeline, index = shard.split("/")
        pid = self.pipeline(pipeline)["stages"][int(index)]["pid"]
        return next(process for process in self.descendants() if process.pid == pid)

    def metric(self, name):
        """The sum over its labels. Unlike the state, it does not wait for a stage that is inside a step."""
        values = re.findall(rf"^{name}(?:{{.*}})? (\S+)$", self.http.get("/metrics").text, re.MULTILINE)
        assert values, f"there is no metric {name}"
        return sum(map(float, values))

    def trace(self, request_id):
        return self.get(f"/admin/requests/{request_id}")

    def _body(self, prompt, max_tokens, fields):
        greedy = {"temperature": 0, "ignore_eos": True, "logprobs": 1}
        return {"model": self.model, "prompt": prompt, "max_tokens": max_tokens} | greedy | fields

    def complete(self, prompt, max_tokens=8, **fields):
        """The reply of /v1/completions: greedy, with logprobs and to full length, unless `fields` say otherwise."""
        reply = self.http.post("/v1/completions", json=self._body(prompt, max_tokens, fields))
        assert reply.status_code == 200, reply.text
        return reply.json()

    def stream(self, prompt, max_tokens=8, **fields):
        """The events of the same request, streamed. Closing the generator hangs up."""
        body = self._body(prompt, max_tokens, fields | {"stream": True})
        with self.http.stream("POST", "/v1/completions", json=body) as reply:
            assert reply.status_code == 200, reply.read()
            for line in reply.iter_lines():
                if line.startswith("data: {"):
                    yield json.loads(line.removeprefix("data: "))

    def assert_clean(self, timeout=120):
        """Once idle, nothing is held, every block is accounted for and every chunk is released."""

        def clean():
            state = self.state()
            pipelines = state["pipelines"]
            busy = any(each["blocks"]["held"] or each["state"] != "ready" for each in pipelines)
            return None if busy or state["chunks"]["open"] or any(state["requests"].values()) else state

        state = wait_for(clean, "the pools to drain", timeout)
        for pipeline in state["pipelines"]:
            blocks = pipeline["blocks"]
            assert blocks["free"] + blocks["cached"] == blocks["total"]
        return state

"""Keeps a server that has gone bad from holding up its test for minutes, and from failing the tests after it.

While a test runs long, `watching` looks at the servers that were up before it, and ends one that is stuck. After a test
has failed, `renew` replaces each server that no longer serves.
"""

import threading
import time
from contextlib import contextmanager

import httpx

from benchmarks.harness.cluster import Server

LOOK_SECONDS = 5.0
STUCK_SECONDS = 30.0
PROBE_SECONDS = 20.0


def _look(server):
    """What must change soon if the server is sound, or None if it may stay as it is."""
    try:
        reply = server.http.get("/admin/state", timeout=PROBE_SECONDS)
    except httpx.TimeoutException:
        return "no answer"
    except (httpx.TransportError, RuntimeError):  # it has ended, or the test has stopped it
        return None
    if reply.status_code != 200:
        return None
    state = reply.json()
    pipelines = state["pipelines"]
    if any(each["state"] != "ready" for each in pipelines):  # loads and slow steps take their time
        return None
    has_work = any(state["requests"].values()) or any(each["blocks"]["held"] for each in pipelines)
    return state if has_work else None


def _watch(servers, over, findings):
    last_change = {}
    while not over.wait(LOOK_SECONDS):
        for server in [each for each in servers if each in Server.running]:
            sight, now = _look(server), time.monotonic()
            before, since = last_change.get(server, (None, now))
            if sight is None or sight != before:
                last_change[server] = sight, now
            elif now - since >= STUCK_SECONDS and not over.is_set():
                findings.append(f"A server was stuck for {now - since:.0f} s, and was ended: {sight}\n{server.log}")
                server.end()


@contextmanager
def watching():
    """Raises if a server had to be ended, whatever the test made of that."""
    over, findings = threading.Event(), []
    watcher = threading.Thread(target=_watch, args=(list(Server.running), over, findings), daemon=True)
    if Server.running:
        watcher.start()
    try:
        yield
    finally:
        over.set()
        if findings:
            watcher.join()  # the server's calls end before its process does
            raise AssertionError(findings[0])


def _serves(server):
    try:
        reply = server.http.post("/v1/completions", json={"prompt": [1] * 40, "max_tokens": 1}, timeout=PROBE_SECONDS)
        server.assert_clean(timeout=PROBE_SECONDS)
    except (httpx.HTTPError, AssertionError):
        return False
    return not reply.is_server_error


def renew():
    for server in list(Server.running):
        if not _serves(server):
            server.restart()

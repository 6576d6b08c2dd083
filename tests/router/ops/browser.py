"""Headless Chromium, driven through its DevTools pipe. It can resolve no name, so it reaches only 127.0.0.1."""

import base64
import json
import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress

import pytest

from benchmarks.harness.cluster import wait_for

FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--disable-extensions", "--disable-dev-shm-usage"),
    *("--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--remote-debugging-pipe"),
)
_KEYS = {"Enter": {"windowsVirtualKeyCode": 13, "text": "\r"}, "Tab": {"windowsVirtualKeyCode": 9}}


class Browser:
    def __init__(self, process):
        self._process, self._unread, self._calls, self._session, self._target = process, b"", 0, None, None
        self.events = []

    def call(self, method, **params):
        self._calls += 1
        message = {"id": self._calls, "method": method, "params": params}
        if not method.startswith(("Target.", "Browser.")):
            message["sessionId"] = self._session
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        self._process.stdin.flush()
        while (reply := self._read()).get("id") != self._calls:
            self.events.append(reply)
        assert "error" not in reply, reply
        return reply["result"]

    def _read(self):
        while b"\0" not in self._unread:
            more = self._process.stdout.read1()
            assert more, "Chromium ended"
            self._unread += more
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

    def open(self, url, size=(1200, 900)):
        """In a new tab, which has no API key."""
        earlier, self._target = self._target, self.call("Target.createTarget", url="about:blank")["targetId"]
        if earlier:
            self.call("Target.closeTarget", targetId=earlier)
        self._session = self.call("Target.attachToTarget", targetId=self._target, flatten=True)["sessionId"]
        for domain in ("Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)
        self.resize(*size)
        self.events.clear()
        self.call("Page.navigate", url=url)
        self.until("document.title === 'Baton' && document.readyState === 'complete'")

    def resize(self, width, height, scale=1):
        self.call(
            "Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=scale, mobile=False
        )

    def prefer(self, scheme):
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])

    def evaluate(self, expression):
        reply = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def until(self, expression):
        return wait_for(lambda: self.evaluate(expression), expression)

    def texts(self, selector):
        return self.evaluate(f"[...document.querySelectorAll({selector!r})].map((each) => each.textContent)")

    def shows(self, selector, text):
        wait_for(lambda: any(text in each for each in self.texts(selector)), f"{text!r} in {selector}")

    def press(self, key):
        for kind in ("keyDown", "keyUp"):
            self.call("Input.dispatchKeyEvent", type=kind, key=key, **_KEYS[key])

    def enter(self, text, into=None):
        if into:
            self.evaluate(f"document.querySelector({into!r}).focus()")
        self.call("Input.insertText", text=text)
        self.press("Enter")

    def click(self, selector, times=1):
        """With the mouse, at the place where the element is now."""
        box = self.box(selector)
        place = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        for count in range(1, times + 1):
            for kind in ("mousePressed", "mouseReleased"):
                self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=count, **place)

    def box(self, selector):
        return self.evaluate(f"document.querySelector({selector!r}).getBoundingClientRect().toJSON()")

    def screenshot(self):
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])

    def _heard(self, method):
        return [each["params"] for each in self.events if each.get("method") == method]

    @property
    def urls(self):
        return {each["request"]["url"] for each in self._heard("Network.requestWillBeSent")}

    @property
    def faults(self):
        """Exceptions, console errors and breaches of the content security policy."""
        logged = [each for each in self._heard("Log.entryAdded") if each["entry"]["source"] == "security"]
        return self._heard("Runtime.exceptionThrown") + self._heard("Runtime.consoleAPICalled") + logged


@contextmanager
def chromium():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program:
        pytest.skip("no chromium on PATH")
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    pipe_as_3_and_4 = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "sh"]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [*pipe_as_3_and_4, program, *FLAGS, *as_root, f"--user-data-dir={profile}", "about:blank"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        no_bus = dict.fromkeys(("DBUS_SYSTEM_BUS_ADDRESS", "DBUS_SESSION_BUS_ADDRESS"), "disabled:")
        env = os.environ | no_bus | {"TMPDIR": profile}
        with subprocess.Popen(command, **pipes, env=env, start_new_session=True) as process:
            try:
                yield Browser(process)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

import json
import socket
import ssl
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from baton.common.errors import UserError
from baton.deploy.command.cli import main, parse_size
from baton.deploy.config import Config
from baton.deploy.merging import ENVIRONMENT
from tests.support.tls import certificate

STATE = {
    "pipelines": [
        {
            "id": "prefill-0",
            "role": "prefill",
            "epoch": 3,
            "state": "ready",
            "stages": [
                {"pid": 11, "host": "[bold]a", "layers": [0, 15]},
                {"pid": 12, "host": "b", "layers": [15, 30]},
            ],
            "blocks": {"total": 512, "free": 493, "cached": 12, "held": 7},
            "pool_tokens": 8192,
            "kernels": "native",
        },
        {"id": "decode-0", "role": "decode", "epoch": 1, "state": "starting", "stages": [], "blocks": None},
    ],
    "chunks": {"open": 0, "committed": 2, "released": 2},
    "requests": {"queued": 4, "running": 1},
    "page_size": 16,
}


@pytest.fixture(autouse=True)
def no_secrets_in_the_environment(monkeypatch):
    for variable in ENVIRONMENT.values():
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture
def server():
    with serving() as stub:
        yield stub


@contextmanager
def serving(tls=None):
    """Records what it is asked, and answers with `status` and `body`."""
    stub = SimpleNamespace(status=200, body=json.dumps(STATE), calls=[])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            stub.calls.append((self.command, self.path, self.headers["Authorization"], json.loads(body or "null")))
            self.send_response_only(stub.status)
            self.end_headers()
            self.wfile.write(stub.body.encode())

        def do_POST(self):
            self.do_GET()

    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        if tls:
            http.socket = tls.wrap_socket(http.socket, server_side=True)
        stub.url = f"http://127.0.0.1:{http.server_port}"
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield stub
        finally:
            http.shutdown()


def baton(*args):
    """The exit status: 0, or the sentence that Python prints before it exits with 1."""
    with pytest.raises(SystemExit) as caught:
        main(args)
    return caught.value.code


def test_a_mistake_is_one_line_on_stderr_and_a_failure():
    done = subprocess.run(
        [sys.executable, "-m", "baton.deploy.command.cli", "serve", "--port", "x"], capture_output=True
    )
    assert (done.returncode, done.stdout) == (1, b"")
    assert done.stderr.decode() == "baton: --port should be a valid integer, not 'x'.\n"


def test_the_command_line_loads_nothing_heavy():
    code = "import sys, baton.deploy.command.cli as cli; cli.parse_serve_args([]); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "typer" in loaded
    assert not loaded & {"torch", "ray", "transformers", "numpy", "fastapi", "grpc", "matplotlib", "aiohttp"}


def test_no_arguments_list_the_commands(capsys):
    assert baton() == 0
    assert {"serve", "plan", "bench", "status", "scale"} <= set(capsys.readouterr().out.split())


@pytest.fixture
def calls(monkeypatch):
    """Stands in for the launcher and the planner."""
    calls = []
    monkeypatch.setitem(sys.modules, "baton.deploy.command.serve", SimpleNamespace(serve=calls.append))
    monkeypatch.setitem(
        sys.modules, "baton.deploy.command.plan", SimpleNamespace(show_plan=lambda *args: calls.append(args))
    )
    return calls


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ("serv", "Did you mean 'serve'"),
        ("serve --prefil-pp 2", "--prefill-pp"),
        ("serve --port", "requires an argument"),
        ("serve --port 70000", "--port should be less than or equal to 65535"),
        ("serve --port 9000 --grpc-port 9000", "both 9000"),
        ("serve --decode-replicas 0", "--decode-replicas should be greater than or equal to 1"),
        ("serve --tp-size 0", "--tp-size should be greater than or equal to 1"),
        ("serve --mem-fraction-static 90", "less than or equal to 1"),
        ("serve --dtype int8", "'auto', 'float32', 'float16' or 'bfloat16', not 'int8'"),
        ("serve --cluster-secret short", "at least 16 characters"),
        ("serve --ray-address ray://head:10001", "HOST:PORT"),
        ("serve --chat-template no-such.jinja", "should name a file that exists"),
        ("serve --config no-such.yaml", "no-such.yaml: No such file"),
        ("serve a --model b", "MODEL repeats --model"),
        ("serve --disable-radix-cache --enable-prefix-caching", "keep one"),
        ("plan org/name --device-memory 24", "with its unit"),
        ("scale", "--prefill N, --decode M"),
        ("rollout org/name --drain-timeout inf", "--drain-timeout should be a finite number"),
        ("status --url file:///nothing", "http://HOST:PORT"),
    ],
)
def test_bad_arguments_get_one_sentence_and_start_nothing(calls, args, cause):
    sentence = baton(*args.split())
    assert cause in sentence
    assert "\n" not in sentence
    assert calls == []


def test_an_empty_chat_template_is_refused(calls, tmp_path):
    (tmp_path / "empty.jinja").touch()
    assert "not empty" in baton("serve", "--chat-template", str(tmp_path / "empty.jinja"))


def test_serve_and_plan_are_handed_their_settings(calls):
    assert baton("serve", "org/name", "--port", "0") == 0
    assert baton("plan", "org/name", "--device-memory", "24GiB", "--gpus", "4", "--revision=v2", "--decode-tp=2") == 0
    assert calls == [
        Config(model="org/name", port=0),
        (Config(model="org/name", revision="v2", decode_tp=2), 24 << 30, 4, None, False),
    ]
    assert baton("plan", "org/name", "--gpus-per-host", "4") == 0
    assert calls[-1] == (Config(model="org/name"), None, None, 4, False)


def test_sizes_tell_binary_units_from_decimal_ones():
    assert [*map(parse_size, ["24GiB", "80 GB", "1.5gi", "512MiB"])] == [24 << 30, 80 * 10**9, 3 << 29, 512 << 20]
    for text in ("24", "0GiB", "-1GiB", "GiB", "1,5GiB"):
        with pytest.raises(UserError):
            parse_size(text)


def test_status_shows_pipelines_pools_and_queues(server, capsys, monkeypatch):
    monkeypatch.setenv("BATON_API_KEY", '["key", "old"]')
    assert baton("status", "--url", server.url) == 0
    assert server.calls == [("GET", "/admin/state", "Bearer key", None)]
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()] == [
        "held cached free",
        "pipeline state epoch kernels tokens tokens tokens stages",
        "prefill-0 ready 3 native 112 192 7,888 [0,15) [bold]a",
        "[15,30) b",
        "decode-0 starting 1 - - - -",
        "requests: 4 queued, 1 running",
        "chunks: 0 open, 2 committed, 2 released",
    ]


def test_status_says_why_a_pipeline_cannot_be_replaced(server, capsys):
    problem = f"decode-0 cannot be replaced: The disk that holds /{'x' * 80}/[red]:cat: is full; free some space on it."
    server.body = json.dumps(STATE | {"pipelines": [STATE["pipelines"][1] | {"problem": problem}]})
    assert baton("status", "--url", server.url) == 0
    assert capsys.readouterr().out.splitlines()[-1] == problem


@pytest.mark.parametrize("form", ["http://{}", "{}", "http://{}/", "http://{}/v1"])
def test_status_as_json_is_the_whole_reply_however_the_url_is_typed(server, capsys, form):
    assert baton("status", "--json", "--url", form.format(server.url.removeprefix("http://"))) == 0
    assert server.calls == [("GET", "/admin/state", None, None)]
    assert json.loads(capsys.readouterr().out) == STATE


def test_status_does_not_go_through_a_proxy(server, monkeypatch):
    monkeypatch.setattr("urllib.request._opener", None)  # which remembers the environment of its first use
    monkeypatch.setenv("http_proxy", server.url)
    monkeypatch.setenv("no_proxy", "")
    assert baton("status", "--url", server.url) == 0
    assert [path for _, path, _, _ in server.calls] == ["/admin/state"]  # a proxy is asked for the whole URL


def test_scale_leaves_an_unnamed_role_alone(server, capsys):
    assert baton("scale", "--prefill", "0", "--url", server.url, "--api-key", "key") == 0
    assert server.calls == [("POST", "/admin/scale", "Bearer key", {"prefill": 0, "decode": None})]
    assert "prefill-0" in capsys.readouterr().out


def test_rollout_and_retire_pass_on_their_arguments(server):
    assert baton("rollout", "org/name", "--drain-timeout", "2.5", "--url", server.url) == 0
    assert baton("retire", "decode-0", "--url", server.url) == 0
    assert [(path, body) for _, path, _, body in server.calls] == [
        ("/admin/rollout", {"model": "org/name", "revision": None, "drain_timeout": 2.5}),
        ("/admin/retire", {"pipeline": "decode-0"}),
    ]


def test_status_shows_what_is_wanted_and_what_it_waits_for(server, capsys):
    wanted = {"version": "abc", "prefill": 1, "decode": 2, "retired": ["decode-0"], "drain_timeout": None}
    server.body = json.dumps(STATE | {"wanted": wanted, "waiting_for": ["decode-1 to start"]})
    assert baton("status", "--url", server.url) == 0
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "wanted: version abc on 1 prefill and 2 decode pipelines, without decode-0",
        "waiting for decode-1 to start",
    ]


@pytest.mark.parametrize(
    ("status", "body", "cause"),
    [
        (409, '{"error": {"message": "The cluster lacks 2 GPUs."}}', "baton: The cluster lacks 2 GPUs."),
        (401, '{"error": {"message": "No."}}', "--api-key or BATON_API_KEY"),
        (401, '{"error": {"message": "Send the admin API key."}}', "--admin-api-key or BATON_ADMIN_API_KEY"),
        (404, "<html>", "HTTP 404"),
        (200, "<html>", "not as a Baton server"),
    ],
)
def test_a_refusal_is_passed_on_as_one_sentence(server, status, body, cause):
    server.status, server.body = status, body
    assert cause in baton("scale", "--decode", "2", "--url", server.url)


def test_a_server_that_is_not_running_is_named():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        assert f"No answer from {url}" in baton("status", "--url", url)


def test_a_mistake_about_tls_is_given_its_cure(server, tmp_path, monkeypatch):
    assert "give --url with http://" in baton("status", "--url", server.url.replace("http", "https"))

    certfile, keyfile = certificate(tmp_path, "server")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certfile, keyfile)
    with serving(context) as secure:
        assert "needs https://" in baton("status", "--url", secure.url)
        url = secure.url.replace("http", "https")
        assert "SSL_CERT_FILE" in baton("status", "--url", url)
        monkeypatch.setenv("SSL_CERT_FILE", str(certfile))
        assert baton("status", "--url", url) == 0

import json
import socket
import subprocess
import sys

import pytest
import typer
from aiohttp import web
from typer.testing import CliRunner

from baton.common.errors import UserError
from baton.deploy.bench.command import bench

app = typer.Typer()
app.command()(bench)


def invoke(url, *arguments):
    return CliRunner().invoke(app, ["--url", url, *map(str, arguments)], catch_exceptions=False)


def test_a_run_gives_a_table_json_and_a_plot(server, trace, tmp_path):
    report, plot = tmp_path / "out.json", tmp_path / "out.png"
    flags = ["--trace", trace, "--requests", 3, "--rate", 100, "--rate", 200, "--json", report, "--plot", plot]
    run = invoke(server.url, "single", "trace", *flags)
    assert run.exit_code == 0
    assert all(text in run.stdout for text in ("trace at 200/s", "3/3", "single: ", "trace: goodput"))
    saved = json.loads(report.read_text())
    runs = [(result["workload"], result["rate"], result["failed"]) for result in saved["results"]]
    assert runs == [("single", None, 0), ("trace", 100, 0), ("trace", 200, 0)]
    assert [len(request["events"]) for request in saved["results"][1]["requests"]] == [10, 1, 2]
    assert saved["model"] == "mock"
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_a_trace_that_is_shrunk_says_so_in_the_table_and_the_json(server, trace, tmp_path):
    run = invoke(server.url, "trace", "--trace", trace, "--requests", 3, "--json", tmp_path / "out.json")
    (result,) = json.loads((tmp_path / "out.json").read_text())["results"]
    assert result["note"] in run.stdout
    assert all(text in result["note"] for text in ("1/16", "1/4", "skipped (1)", "--as-is"))


@pytest.mark.parametrize(("flags", "rows"), [([], 4), (["--requests", 2], 2)])
def test_a_trace_as_it_is_keeps_every_row_and_length(server, trace, tmp_path, flags, rows):
    run = invoke(server.url, "trace", "--trace", trace, "--as-is", *flags, "--json", tmp_path / "out.json")
    (result,) = json.loads((tmp_path / "out.json").read_text())["results"]
    lengths = [(each["prompt_tokens"], len(each["events"])) for each in result["requests"]]
    assert lengths == [(1100, 40), (32_769, 8), (1024, 3), (9, 9)][:rows]
    assert result["note"] is None and "shrunk" not in run.stdout


@pytest.mark.parametrize(("name", "crowd", "count"), [("batch", 16, 32), ("control-plane", 256, 256)])
def test_a_workload_keeps_its_number_of_streams_open_after_one_warm_up(server, name, crowd, count):
    server.crowd = crowd
    assert invoke(server.url, name).exit_code == 0
    assert (server.most_running, len(server.requests)) == (crowd, count + 1)


@pytest.mark.parametrize(
    ("workload", "count"), [("batch", 6), ("control-plane", 3), ("poisson --rate 1000 --requests 9", 9)]
)
def test_the_number_of_streams_is_a_flag(server, workload, count):
    server.crowd = 3
    assert invoke(server.url, *workload.split(), "--max-concurrency", 3).exit_code == 0
    assert (server.most_running, len(server.requests)) == (3, count + 1)


@pytest.mark.parametrize(("first_token", "gap", "share"), [(600, 600, 1), (1e-9, 600, 0)])
def test_the_latency_limits_are_flags(server, tmp_path, first_token, gap, share):
    flags = ["--first-token-limit", first_token, "--gap-limit", gap, "--json", tmp_path / "out.json"]
    assert invoke(server.url, "single", "--repeats", 1, *flags).exit_code == 0
    saved = json.loads((tmp_path / "out.json").read_text())
    assert (saved["limits"], saved["results"][0]["within_limits"]) == ({"first_token": first_token, "gap": gap}, share)


def test_poisson_requests_do_not_wait_for_earlier_ones(server):
    server.crowd = 5
    assert invoke(server.url, "poisson", "--rate", 100, "--requests", 5, "--prompt-tokens", 7).exit_code == 0
    assert [len(request["prompt"]) for request in server.requests[1:]] == [7] * 5


def test_failures_are_shown_and_fail_the_command(server):
    server.edit = lambda _, parts: web.Response(status=500, text="[/bold]") if len(server.requests) == 3 else parts
    run = invoke(server.url, "prefill")
    assert run.exit_code == 1
    assert "2/3" in run.stdout
    assert run.stdout.endswith("\nprefill: 1 failed: HTTP 500 [/bold]\n")


def test_finished_workloads_are_saved_when_a_later_warm_up_fails(server, tmp_path):
    server.edit = lambda _, parts: web.Response(status=503) if len(server.requests) > 4 else parts
    with pytest.raises(UserError, match=r"warm-up .* HTTP 503"):
        invoke(server.url, "prefill", "single", "--json", tmp_path / "out.json")
    assert [result["workload"] for result in json.loads((tmp_path / "out.json").read_text())["results"]] == ["prefill"]


@pytest.mark.parametrize("flag", ["--json", "--plot"])
def test_a_file_that_cannot_be_saved_gets_one_sentence(server, tmp_path, flag):
    with pytest.raises(UserError, match=r"Could not write .* too long"):
        invoke(server.url, "prefill", flag, tmp_path / f"{'x' * 300}.png")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trace"], "needs --trace"),
        (["trace", "--trace", "missing.jsonl"], "Could not read"),
        (["poisson"], "needs --rate"),
        (["poisson", "--rate", "nan"], "finite"),
        (["--gap-limit", 0], "--gap-limit must be a finite number above 0"),
        (["single", "--max-concurrency", 2], "--max-concurrency needs the workload batch"),
        (["--json", "missing/out.json"], "Cannot write"),
        (["--plot", "."], "Cannot write"),
        (["--plot", "run.svg"], "must end in .png"),
        (["trace", "--trace", "rows.jsonl", "--json", "./rows.jsonl"], "different files"),
        (["poisson", "--rate", 1, "--requests", 101, "--prompt-tokens", 10**6], "at most 100,000,000"),
        (["--rate", 4], "--rate needs the workload poisson or trace"),
        (["--trace", "rows.jsonl"], "--trace needs the workload trace"),
        (["batch", "--requests", 60], "--requests needs"),
        (["prefill", "--prompt-tokens", 512], "--prompt-tokens needs the workload poisson"),
        (["single", "--output-tokens", 512], "--output-tokens needs"),
        (["batch", "--repeats", 5], "--repeats needs"),
        (["single", "--repeats", 5], "lists no model"),
    ],
)
def test_bad_input_gets_one_sentence_before_any_request(server, arguments, message):
    server.listed = []
    with pytest.raises(UserError, match=message):
        invoke(server.url, *arguments)
    assert not server.requests


def test_a_server_that_does_not_listen_gets_one_sentence():
    with socket.socket() as silent, pytest.raises(UserError, match="no connection"):
        silent.bind(("127.0.0.1", 0))
        invoke(f"http://127.0.0.1:{silent.getsockname()[1]}")


def test_registering_the_command_imports_nothing_heavy():
    code = "import sys, baton.deploy.bench.command; sys.exit(bool({'matplotlib', 'uvloop', 'torch'} & {*sys.modules}))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def chat_of_three_tokens(server):
    def edit(request, parts):
        if "messages" not in request:
            return parts
        deltas = [{"role": "assistant", "content": ""}, {"content": "a"}, {"content": "b"}]
        events = [server.event(choices=[{"delta": delta}]) for delta in deltas]
        last = server.event(choices=[{"delta": {}, "finish_reason": "stop"}])
        return [*events, last, server.event(choices=[], usage={"completion_tokens": 3}), parts[-1]]

    server.edit = edit


def test_text_sends_one_greedy_chat_at_a_time_from_a_file_as_people_save_it(server, tmp_path):
    chat_of_three_tokens(server)
    prompts, report = tmp_path / "prompts.jsonl", tmp_path / "out.json"
    prompts.write_bytes('\ufeff{"turns": ["Grüß dich", "no"]}\r\n\r\n{"prompt": "Two"}'.encode())
    assert invoke(server.url, "text", "--prompts", prompts, "--output-tokens", 9, "--json", report).exit_code == 0
    sent = [(each["messages"][0]["content"], each["temperature"], each["max_tokens"]) for each in server.requests[1:]]
    assert (sent, server.most_running) == ([("Grüß dich", 0, 9), ("Two", 0, 9)], 1)
    (result,) = json.loads(report.read_text())["results"]
    assert [(len(each["events"]), each["output_tokens"]) for each in result["requests"]] == [(3, 3)] * 2
    seconds = sum(each["events"][-1] - each["events"][0] for each in result["requests"])
    assert result["figures"] == {"tokens_per_s": pytest.approx(4 / seconds)}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n", "has no prompts"),
        (b'{"prompt": "a"}\nHello', "Line 2 of .* is not a JSON object"),
        (b'{"text": "a"}', "Line 1 of .* has no prompt or turns"),
        ('{"prompt": "a"}'.encode("utf-16"), "is not UTF-8"),
    ],
)
def test_a_bad_file_of_prompts_is_refused_with_its_cause(tmp_path, content, message):
    (tmp_path / "prompts").write_bytes(content)
    with pytest.raises(UserError, match=message):
        invoke("http://127.0.0.1:1", "text", "--prompts", tmp_path / "prompts")

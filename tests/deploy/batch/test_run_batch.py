"""`baton run-batch` on an engine whose answers repeat their prompts."""

import fcntl
import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from baton.common.checkpoints.pinned import pin_checkpoint
from baton.common.errors import UserError
from baton.common.messages import Error
from baton.deploy.batch import input_file
from baton.deploy.batch.input_file import open_input
from baton.deploy.batch.output_file import open_output
from baton.deploy.command.cli import main
from baton.deploy.command.run_batch import run_batch
from baton.deploy.config import Config
from tests.router.front.fake import until

HI = [{"role": "user", "content": "Hi"}]


def line(custom_id, url="/v1/completions", **body):
    if url == "/v1/completions":
        body = {"prompt": [40], "max_tokens": 2, "return_token_ids": True} | body
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


class Files:
    def __init__(self, folder):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"

    def write(self, lines):
        self.input.write_text("".join(each + "\n" for each in lines), errors="surrogateescape")

    def run(self, lines=None, **settings):
        if lines is not None:
            self.write(lines)
        run_batch(Config(**{"model": "tiny", "max_running_requests": 2} | settings), self.input, self.output)
        return self.results()

    def results(self):
        return [json.loads(each) for each in self.output.read_text().splitlines()]


@pytest.fixture
def files(tmp_path, echo):
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    yield Files(tmp_path)
    for number, handler in handlers.items():
        signal.signal(number, handler)


def bodies(results):
    return {result["custom_id"]: result["response"]["body"] for result in results if not result["error"]}


@pytest.mark.parametrize(
    "words", ["tiny -i {} -o {}", "-i={} -o={} -O 3 --model tiny", "--input-file {} --output_file={} tiny --seed=1"]
)
def test_the_command_has_vllms_spellings(files, echo, words, monkeypatch):
    monkeypatch.setattr("baton.deploy.command.flags.start_logging", lambda config: None)
    files.write([line("a")])
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["run-batch", *words.format(files.input, files.output).split()])
    assert (echo.configs[0].model, list(bodies(files.results()))) == ("tiny", ["a"])


@pytest.mark.parametrize(("layout", "prefill"), [({}, 0), ({"prefill_replicas": 2}, 2), ({"prefill_pp": 3}, 1)])
def test_a_batch_is_colocated_unless_a_layout_is_given(files, echo, layout, prefill):
    files.run([line("a")], **layout)
    assert echo.configs[0].options().prefill_replicas == prefill


def test_each_route_answers_in_its_own_form(files):
    chat, response = line("chat", "/v1/chat/completions", messages=HI), line("response", "/v1/responses", input="Hi")
    results = files.run([line("text", prompt=[[40], [41]]), chat, response])
    found = bodies(results)
    assert [found[name]["object"] for name in ("text", "chat", "response")] == [
        "text_completion",
        "chat.completion",
        "response",
    ]
    assert [choice["token_ids"] for choice in found["text"]["choices"]] == [[40, 40], [41, 41]]
    assert {result["response"]["status_code"] for result in results} == {200}
    assert len({result["id"] for result in results}) == 3


def test_each_bad_line_gets_an_error_of_its_own(files, monkeypatch):
    monkeypatch.setattr(input_file, "LINE_BYTES", 5000)
    bad = [
        ("{oops", None, "not a JSON object"),
        ("[1]", None, "not a JSON object"),
        ('{"custom_id": "deep", "body": ' + "[" * 4000, None, "not a JSON object"),
        (line("\udce9"), None, "UTF-8"),
        (line("latin", prompt="caf\udce9"), "latin", "not valid JSON"),
        (line("long", prompt="a" * 12000), None, "more than 5000 bytes"),
        (line("wide", prompt="é" * 3000), None, "more than 5000 bytes"),
        (line(7), None, "custom_id"),
        (line("first"), "first", "same custom_id"),
        (line("get").replace("POST", "GET"), "get", "POST"),
        (line("url", "/v1/embeddings"), "url", "/v1/chat/completions"),
        ('{"custom_id": "bare", "method": "POST", "url": "/v1/completions"}', "bare", "needs a body"),
        (line("hot", temperature=-1), "hot", "temperature"),
        (line("stream", stream=True), "stream", "streamed"),
        (line("other", model="gpt-4"), "other", "not served"),
        (line("full", prompt=[40] * 300), "full", "context length"),
    ]
    results = files.run([line("first"), "", *(text for text, _, _ in bad), line("last")])
    errors = {result["error"]["line"]: result for result in results if result["error"]}
    assert (bodies(results).keys(), len(results)) == ({"first", "last"}, len(bad) + 2)
    for number, (_, custom_id, cause) in enumerate(bad, 3):
        result = errors[number]
        assert result["custom_id"] == custom_id and cause in result["error"]["message"], result
        assert 400 <= result["response"]["status_code"] < 500
    assert files.run() == results


@pytest.mark.parametrize(
    ("encoding", "end"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r"), ("utf-8", " \n\n\ufeff")]
)
def test_files_are_read_as_people_save_them(files, echo, encoding, end):
    files.input.write_bytes(end.join([line("é", prompt="a\u2028b"), line("b")]).encode(encoding))
    assert bodies(files.run()).keys() == {"é", "b"}
    assert "a\u2028b" in [echo.service.tokenizer.decode(prompt.tokens) for prompt in echo.prompts]


def test_after_a_kill_at_any_byte_exactly_the_lines_without_a_whole_result_are_left(files, echo, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda file: None)
    files.run([line("é"), "{oops"])
    whole = files.output.read_bytes()
    ends = [at for at, byte in enumerate(whole) if byte == ord("\n")]
    for size in range(len(whole) + 1):
        files.output.write_bytes(whole[:size])
        with open_input(files.input) as requests, open_output(files.output, requests, "tiny@main") as results:
            results.begin(echo.checkpoint.weights_digest())
            kept = [end for end in ends if end <= size]
            assert requests.unfinished == 2 - len(kept)
        assert files.output.read_bytes() == whole[: max(kept, default=-1) + 1]


def test_a_resumed_run_computes_only_what_is_left_and_with_the_same_seeds(files, echo):
    lines = [line(str(token), prompt=[token]) for token in range(40, 60)] + [line("own", prompt=[60], seed=5)]
    first = files.run(lines, seed=1)
    seeds = {prompt.tokens[0]: prompt.sampling.seed for prompt in echo.prompts}
    assert (len(set(seeds.values())), seeds[60]) == (21, 5)
    kept = b"".join(files.output.read_bytes().splitlines(keepends=True)[:8])
    os.truncate(files.output, len(kept) + 30)
    echo.prompts.clear()
    second = files.run(seed=1)
    assert files.output.read_bytes().startswith(kept)
    assert sorted(each["id"] for each in second) == sorted(each["id"] for each in first)
    assert len(echo.prompts) == 13 and all(seeds[each.tokens[0]] == each.sampling.seed for each in echo.prompts)
    assert (files.run(), len(echo.configs)) == (second, 2)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda files: files.write([line("a"), line("b", max_tokens=3)]), "another input"),
        (lambda files: files.write([line("a")]), "another input"),
        (lambda files: files.output.write_text("my notes"), "Line 1 of .* is not a result"),
        (lambda files: files.output.write_bytes(files.input.read_bytes()), "Line 1 of .* is not a result"),
        (lambda files: files.output.write_text("x\n" + files.output.read_text()), "Line 1 of .* is not a result"),
        (lambda files: files.output.write_text('{"id": "batch_req_v2_x"}\n'), "later release"),
        (lambda files: None, "another model"),
        (lambda files: None, "another --quantization"),
    ],
)
def test_an_output_that_is_not_this_batchs_is_refused_and_left_as_it_was(files, edit, cause):
    files.run([line("a"), line("b")])
    os.truncate(files.output, files.output.stat().st_size - 9)
    edit(files)
    before = files.output.read_bytes()
    changes = {"another model": {"model": "other"}, "another --quantization": {"quantization": "int4"}}
    with pytest.raises(UserError, match=cause):
        files.run(**changes.get(cause, {}))
    assert files.output.read_bytes() == before


@pytest.mark.parametrize("cut", [0, 9], ids=["complete", "torn"])
def test_other_weights_under_the_same_name_are_refused_but_a_copy_is_not(files, echo, tiny_model, tmp_path, cut):
    files.run([line("a"), line("b")])
    before = files.output.read_bytes()[: -cut or None]
    files.output.write_bytes(before)
    folder = shutil.copytree(tiny_model, tmp_path / "model", copy_function=shutil.copyfile)
    copy = pin_checkpoint(str(folder))
    weights = next(folder.glob("*.safetensors"))
    content = bytearray(weights.read_bytes())
    content[-4] ^= 1
    weights.write_bytes(content)
    echo.checkpoint = pin_checkpoint(str(folder))
    with pytest.raises(UserError, match=r"weights changed; .* start again\.$"):
        files.run()
    assert files.output.read_bytes() == before
    echo.checkpoint = copy
    assert bodies(files.run()).keys() == {"a", "b"}


def test_an_output_of_format_1_still_resumes(files, echo):
    name = f"batch_req_v1_6f3af0f0d418ea43_9c09e068_{echo.checkpoint.weights_digest()}_1"
    files.output.write_text(json.dumps({"id": name, "custom_id": "a", "error": None}) + "\n")
    assert [result["custom_id"] for result in files.run([line("a"), line("b")])] == ["a", "b"]


def test_files_that_cannot_be_used_are_named_before_the_model_loads(files, echo):
    with pytest.raises(UserError, match=r"Cannot read .*in\.jsonl: No such file"):
        files.run()
    assert not files.output.exists()
    with files.output.open("w") as other, pytest.raises(UserError, match="Another `baton run-batch` is writing"):
        fcntl.flock(other, fcntl.LOCK_EX)
        files.run([line("a")])
    files.output = files.input / "out.jsonl"
    with pytest.raises(UserError, match="Cannot write"):
        files.run()
    assert echo.configs == []


def test_a_full_disk_ends_the_run_with_its_cause(files):
    files.output = files.output.with_name("full")
    files.output.symlink_to("/dev/full")
    with pytest.raises(UserError, match="No space left"):
        files.run([line("a")])


def test_pipes_work_at_both_ends(files):
    os.mkfifo(files.input)
    os.mkfifo(files.output)
    with ThreadPoolExecutor(2) as threads:
        threads.submit(files.write, [line("a")])
        results = threads.submit(files.results)
        run_batch(Config(model="tiny"), files.input, files.output)
    assert list(bodies(results.result())) == ["a"]


def test_a_window_is_sorted_by_prompt_and_a_change_to_the_file_is_noticed(files, monkeypatch):
    monkeypatch.setattr(input_file, "WINDOW_LINES", 4)
    files.write(
        [line(str(9 - number), temperature=number, prompt=f"{'ab'[number % 2]} {number}") for number in range(6)]
    )
    with open_input(files.input) as requests:
        assert [[each.number for each in window] for window in requests.windows()] == [[1, 3, 2, 4], [5, 6]]
        windows = requests.windows()
        next(windows)
        files.write([line("new")])
        with pytest.raises(UserError, match="changed while"):
            next(windows)


def test_a_full_queue_makes_lines_wait(files, echo):
    echo.most_running = 1
    assert len(bodies(files.run([line(str(number), max_tokens=9) for number in range(12)]))) == 12


def test_a_request_that_fails_on_a_healthy_engine_gets_an_error_line(files, echo):
    echo.error = Error("internal", "It broke.")
    (result,) = files.run([line("a")])
    assert (result["response"]["status_code"], result["error"]["message"]) == (500, "It broke.")


@pytest.mark.parametrize("cause", ["The disk is gone.", "Stopped by a signal."])
def test_lines_that_were_running_when_it_stopped_stay_to_be_done(files, echo, cause):
    def stop():
        until(lambda: len(echo.running) == 2 and files.output.stat().st_size)
        if "signal" in cause:
            os.kill(os.getpid(), signal.SIGTERM)
        else:
            echo.stop(cause)

    echo.held = True
    with ThreadPoolExecutor(1) as thread, pytest.raises(UserError, match=f"{cause} 2 lines are left"):
        thread.submit(stop)
        files.run([line("a"), line("b"), line("short", max_tokens=1)])
    echo.held, echo.error = False, None
    results = files.run()
    assert (len(results), bodies(results).keys()) == (3, {"a", "b", "short"})

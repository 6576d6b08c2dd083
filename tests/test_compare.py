"""`benchmarks.compare`, with servers that are only names and figures that each test chooses."""

import json
import shlex
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from baton.common.errors import UserError
from baton.deploy.bench.client import Outcome
from baton.deploy.bench.results import summarise
from baton.deploy.bench.workloads import Chat
from benchmarks import cases, compare, launches, servers, targets

QUANTIZE = '#!/bin/sh\necho "$3" > "$2"\n'


class Bench:
    """Each token of a server takes 1 / `speed(command)` seconds, whether of a prompt or of an answer."""

    def __init__(self, folder):
        self.folder = folder
        self.speed = lambda command: 200 if "baton" in command else 100
        self.starts = lambda command: True
        self.started, self.running, self.turns = [], [], []
        self.most_running = 0

    @contextmanager
    def serving(self, launch):
        command = shlex.join(launch.command).replace(str(self.folder), "").partition(" -m baton.")
        command = f"baton {command[2]}" if command[2] else command[0]
        self.started.append(command)
        if not self.starts(command):
            raise UserError("It did not become ready.")
        self.running.append(command)
        self.most_running = max(self.most_running, len(self.running))
        try:
            yield SimpleNamespace(url=command, ready_seconds=2.0, signal_all=lambda number: None)
        finally:
            self.running.remove(command)

    def run(self, command, workload, warm_up):
        assert command in self.running
        self.turns.append((command, workload))
        speed = self.speed(command)
        outcomes = []
        for request in workload.requests:
            prompt, output = (8, 8) if isinstance(request, Chat) else (len(request.prompt), request.output_tokens)
            outcomes.append(Outcome(prompt, output, 0.0, [(prompt + token) / speed for token in range(output)]))
        return summarise(workload, outcomes, 1.0)

    def compare(self, words):
        paths = f"--llama-server {self.folder}/llama-server --weights {self.folder} --json {self.folder}/out.json"
        compared = compare.Comparison(compare.parse_arguments(shlex.split(f"{paths} {words}")))
        compared.run()
        assert self.running == []
        return compared.report


@pytest.fixture
def bench(tmp_path, monkeypatch):
    bench = Bench(tmp_path)
    for model in (servers.DEFAULT_MODEL, servers.LARGE_MODEL, compare.MOE_MODEL):
        (tmp_path / f"{Path(model).name}-F16.gguf").touch()
    for copy in ("awq", "fp8-block"):
        (tmp_path / f"SmolLM2-1.7B-Instruct-{copy}").mkdir()
    (tmp_path / "llama-quantize").write_text(QUANTIZE)
    (tmp_path / "llama-quantize").chmod(0o755)
    (tmp_path / "prompts").write_text("".join(f'{{"prompt": "{number}"}}\n' for number in range(12)))
    (tmp_path / "trace").write_text('{"timestamp": 0, "input_length": 512, "output_length": 8, "hash_ids": [1]}\n')
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(launches, "_model_folder", Path)
    monkeypatch.setattr(servers, "serving", bench.serving)
    monkeypatch.setattr(servers, "THAW_SECONDS", 0)
    monkeypatch.setattr(servers, "has_bfloat16", lambda: False)
    monkeypatch.setattr(compare, "Client", lambda url, model: url)
    monkeypatch.setattr(compare, "run", bench.run)
    monkeypatch.setattr(compare, "print_pipelines", lambda *_: None)
    return bench


def cells(report, label):
    (line,) = [line for line in targets.tables(report).splitlines() if line.startswith(f"| {label}")]
    return [cell.strip() for cell in line.split("|")[2:-1]]


def test_one_command_runs_every_case_and_starts_no_server_twice(bench):
    report = bench.compare("--vllm vllm --prompts prompts --trace trace --trace-rows 1 --rounds 1")
    assert list(report.results["baton"]) == [case.name for heat in cases.heats(cases.CASES) for case in heat]
    assert report.failures == []
    assert len(bench.started) == len(set(bench.started)) == len(report.launches)
    assert sum("vllm" in command for command in bench.started) == 2
    assert bench.most_running == 4
    assert cells(report, "Trace at 0.4 requests/s") == ["100%", "100%", "100%", "", "≥ 90%", "met"]
    assert cells(report, "Real text") == ["100", "", "200", "2.00", "≥ 2.60", "MISSED"]
    assert cells(report, "Start to ready")[:3] == ["2.0"] * 3


def test_with_bfloat16_instructions_baton_is_held_to_the_best_of_four_peers(bench, monkeypatch):
    monkeypatch.setattr(servers, "has_bfloat16", lambda: True)
    bench.speed = lambda command: {"baton": 200, "pace-server": 160}.get(command.split()[0], 100)
    report = bench.compare("--vllm vllm --zentorch zen/vllm --pace pace-server --cases prefill --rounds 1")
    assert [command.split()[0] for command in bench.started][1:] == ["vllm", "zen/vllm", "pace-server", "baton"]
    assert "-BF16.gguf" in bench.started[0]
    assert cells(report, "Prefill") == ["100", "100", "100", "160", "200", "1.25", "≥ 1.50", "MISSED"]


def test_cases_of_one_width_share_llama_cpps_turns_in_alternating_order(bench):
    report = bench.compare("--cases awq-prefill int4-prefill --rounds 2")
    llama, awq, int4 = bench.started
    assert "Q4_0.gguf" in llama and "-awq" in awq and "--quantization int4" in int4
    assert [command for command, _ in bench.turns] == [llama, awq, int4, int4, awq, llama]
    assert cells(report, "int4 beside Q4_0: one stream") == ["100", "200", "2.00", "≥ 1.80", "met"]


def test_a_row_stands_beside_the_same_width_and_beside_the_best_one(bench):
    bench.speed = lambda command: 160 if "Q8_0" in command else 200 if "baton" in command else 100
    report = bench.compare("--cases large int8 --rounds 1")
    assert cells(report, "16 bits: prefill") == ["100", "200", "2.00", "≥ 1.80", "met", "160 (Q8_0)", "1.25"]
    assert cells(report, "int8 beside Q8_0: prefill")[:5] == ["160", "200", "1.25", "≥ 2.00", "MISSED"]


def test_only_real_text_has_drafters_and_no_server_sees_a_prompt_twice(bench):
    bench.compare("--cases single text --prompts prompts --prompt-count 4")
    for command, workload in bench.turns:
        assert ("ngram-simple" in command or "algorithm auto" in command) == (workload.name == "text")
    sent = [chat.text for command, workload in bench.turns if "auto" in command for chat in workload.requests]
    assert sorted(sent) == ["0", "3", "6", "9"]


def test_a_server_that_does_not_start_is_tried_once_and_loses_only_its_own_cells(bench):
    bench.starts = lambda command: "int4" not in command
    report = bench.compare("--cases awq int4 --rounds 1")
    assert sum("int4" in command for command in bench.started) == len(report.failures) == 1
    assert cells(report, "int4 beside Q4_0: prefill") == ["100", "failed", "", "≥ 1.70", ""]
    assert cells(report, "AWQ beside Q4_0: prefill") == ["100", "200", "2.00", "≥ 1.70", "met"]


def test_a_server_that_stops_answering_is_started_again_for_its_next_case(bench):
    def speed(command):
        if "vllm" in command and bench.started.count(command) == 1:
            raise UserError("The warm-up request failed.")
        return 300 if "baton" in command else 100

    bench.speed = speed
    report = bench.compare("--vllm vllm --cases prefill long")
    assert len(report.failures) == 1
    assert cells(report, "Prefill") == ["100", "failed", "300", "3.00", "≥ 2.10", "unproven"]
    assert cells(report, "A prompt of 7,680") == ["100", "100", "300", "3.00", "≥ 2.60", "met"]


def test_a_server_that_dies_in_its_last_turn_does_not_lose_its_next_case(bench, monkeypatch):
    def run(command, workload, warm_up):
        if "baton" in command and bench.started.count(command) == 1:
            return summarise(workload, [Outcome(1, 1, 0.0, error="no connection")], 1.0)
        return bench.run(command, workload, warm_up)

    monkeypatch.setattr(compare, "run", run)
    report = bench.compare("--cases prefill long --rounds 1")
    assert "no connection" in report.failures[0]
    assert [cells(report, label)[1] for label in ("Prefill", "A prompt of 7,680")] == ["failed", "200"]


def test_an_interrupted_run_stops_its_servers_and_keeps_the_finished_cases(bench):
    def speed(command):
        if len(bench.turns) > 2:
            raise KeyboardInterrupt
        return 100

    bench.speed = speed
    with pytest.raises(KeyboardInterrupt):
        bench.compare("--cases prefill single --rounds 1")
    assert bench.running == []
    stored = json.loads((bench.folder / "out.json").read_text())
    assert list(stored["results"]["baton"]) == ["prefill"]
    assert stored["results"]["baton"]["prefill"][0]["figures"] == {"tokens_per_s": 100}


def test_weights_that_were_left_half_made_are_not_kept(bench):
    (bench.folder / "llama-quantize").write_text(f"{QUANTIZE}echo no space left >&2; exit 1")
    with pytest.raises(UserError, match="no space left"):
        bench.compare("--cases int4")
    assert list(bench.folder.rglob("*Q4_0*")) == bench.started == []


def test_a_model_that_awqs_groups_do_not_divide_is_refused(bench):
    Path("odd").mkdir()
    Path("odd/model.safetensors").touch()
    Path("odd/config.json").write_text('{"hidden_size": 576, "intermediate_size": 1536}')
    with pytest.raises(UserError, match="multiples of 128"):
        bench.compare("--servers baton --cases awq --large-model odd")


def test_without_a_folder_of_weights_the_cases_are_those_whose_files_are_given():
    arguments = compare.parse_arguments(shlex.split("--llama-server l --gguf s --large-gguf g --trace t"))
    names = " ".join(case.name for case in arguments.cases)
    assert names == "prefill single batch interference long trace large-prefill large-chats"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--cases text", "text needs --prompts"),
        ("--cases awq", "awq-prefill needs --weights"),
        ("--llama-server l", "prefill needs --weights or --gguf"),
        ("--servers pace baton", "pace needs --pace"),
        ("--workloads trace --trace t", "needs --trace-rate"),
    ],
)
def test_a_case_without_its_files_is_refused_by_name(capsys, words, cause):
    with pytest.raises(SystemExit):
        compare.parse_arguments(words.split())
    assert cause in capsys.readouterr().err


def test_an_unknown_case_is_refused_with_the_names_that_there_are():
    with pytest.raises(UserError, match=r"no case int3\. The names are small, prefill"):
        cases.named(["int4", "int3"])

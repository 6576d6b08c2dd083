"""Launch lines and config files as vLLM's and SGLang's users have them."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from baton.common.errors import UserError
from baton.deploy.command.cli import main, parse_serve_args
from baton.deploy.config import Config
from baton.deploy.foreign_flags import RULES
from baton.deploy.merging import ALIASES
from baton.deploy.setting import plain_name
from tests.support.shapes import write_shape

MODEL = "org/name"


def parse(line):
    return parse_serve_args(shlex.split(line))


def refusal(line):
    with pytest.raises(UserError) as caught:
        parse(line)
    return str(caught.value)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("-tp 2 -pp=3 -dp 4", "--tp-size 2 --pp-size 3 --dp-size 4"),
        ("--dp 2 --random-seed 7 --disable-cuda-graph", "--dp-size 2 --seed 7 --enforce-eager"),
        ("--tp 8 --dp 8 --enable-dp-attention", "--tp 8 --pp 1 --prefill-replicas 0"),
        ("--tp 4 --dp 2 --pp 2 --enable-dp-attention", "--tp 4 --pp 2 --prefill-replicas 0"),
        ("--tp 16 --dp 16 --enable-dp-attention", "--tp 8 --pp 2 --prefill-replicas 0"),
        ("--tp 8 --dp 8 --enable-dp-attention --prefill-replicas 1", "--tp 8 --pp 1"),
        ("--tp 2 --dp 2 --no-enable-dp-attention", "--tp 2 --dp 2"),
        ("--tp 8 --enable-dp-attention", "--tp 8"),
        ("-dp 8 --enable-expert-parallel", "--tp 8 --pp 1 --prefill-replicas 0 --enable-expert-parallel"),
        ("-dp 8 -ep", "--tp 8 --pp 1 --prefill-replicas 0 --enable-expert-parallel"),
        ("--tokenizer-mode deepseek_v32 --mm-processor-cache-type shm --deepep-mode auto", ""),
        ("-dp 2 -tp 2 --enable-expert-parallel", "--tp 4 --pp 1 --prefill-replicas 0 --enable-expert-parallel"),
        ("--tp 4 --dp 2 --ep-size 4", "--tp 4 --prefill-replicas 2 --decode-replicas 2 --enable-expert-parallel"),
        ("--max-model-len 4k --max_num_batched_tokens 2K", "--context-length 4000 --chunked-prefill-size 2048"),
        ("--tp 8 --ep 8", "--tp 8 --enable-expert-parallel"),
        ("--tp 8 --ep-size 8 --enable-ep-moe", "--tp 8 --enable-expert-parallel"),
        ("--tp 8 --expert-parallel-size 1 --no-enable-expert-parallel", "--tp 8"),
        ("--tp 8 --ep-size 1", "--tp 8"),
        ("--max-model-len 25.6k", "--context-length 25600"),
        ("--max-model-len -1 --chunked-prefill-size -1 --no-enforce-eager", ""),
        ("-q awq --tokenizer-path org/name", "--quantization awq --tokenizer org/name"),
        ("--sampling-defaults openai", "--generation-config vllm"),
        (
            """--allowed-origins '["https://A.example/", "http://b:3"]'""",
            "--allowed-origins https://a.example http://b:3",
        ),
        ("--enable-auto-tool-choice --enable-chunked-prefill --enable-metrics --load-format auto --swap-space 16", ""),
        ("--no-enable-chunked-prefill --no-enable-lora --max-logprobs 20 --cpu-offload-gb 0 --nnodes 1", ""),
        ("""-O3 -cc.mode=3 --compilation-config '{"mode": 3}' --cuda-graph-bs 1 2 4 --port 1""", "--port 1"),
        ("--tokenizer_mode mistral --config_format mistral --load_format mistral", ""),
        ("--structured-outputs-config.backend xgrammar --limit-mm-per-prompt.image 0", ""),
    ],
)
def test_their_line_means_ours(theirs, ours):
    assert parse(f"{MODEL} {theirs}").model_dump() == parse(f"{MODEL} {ours}").model_dump()


@pytest.mark.parametrize("size", ["0", "all"])
def test_an_ep_size_that_counts_no_ranks_is_refused(size):
    assert refusal(f"{MODEL} --ep-size {size}") == f"--ep-size should be a number of ranks, not '{size}'."


@pytest.mark.parametrize("before", ["--trust-remote-code", "--swap-space 4", "--served-model-name a", "--seed -5"])
def test_no_flag_swallows_the_model(before):
    assert parse(f"{before} {MODEL}").model == MODEL


@pytest.mark.parametrize("line", ["{} --served-model-name a 'b c' --port 1", "--served-model-name a 'b c' --model {}"])
def test_a_model_may_have_several_names(line):
    config = parse(line.format(MODEL))
    assert (config.model, config.served_name, config.served_model_name) == (MODEL, "a", ("a", "b c"))


def test_a_value_that_looks_like_a_flag_stays_a_value():
    assert parse("--api-key --enable-lora").api_key == ("--enable-lora",)


def test_all_refusals_come_together_each_with_its_cure_and_no_value():
    line = "--disaggregation-mode prefill --enable-lora --lora-modules a=b c=d --hf-overrides {} --hf-token hf_secret"
    heading, *lines = refusal(f"{MODEL} {line} --trust-remote-code --load-format gguf --made-up 3").splitlines()
    assert heading == "7 settings need a change:"
    cures = ["--prefill-replicas", "merge", "merge", "config.json", "HF_TOKEN", "safetensors", "--help"]
    assert [cure in line for cure, line in zip(cures, lines, strict=True)] == [True] * 7
    assert "hf_secret" not in "".join(lines)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--dp 8 --enable-dp-attention", "must divide --tp-size 1"),
        ("--tp x --dp 8 --enable-dp-attention", "should be a number of ranks"),
        ("--max-logprobs 65", "up to 64"),
        ("--tokenizer-mode custom", "Hugging Face format"),
        ("--logprobs-mode processed_logprobs", "model's own"),
        ("--ssl-cert-reqs 2", "proxy"),
        ("--rope-theta 0", "config.json"),
        ("--structured-outputs-config.disable_any_whitespace true", "no server-wide settings"),
        ("""--override-generation-config '{"top_p": null}'""", "a number for each key"),
        ("--default-chat-template-kwargs [1]", "--default-chat-template-kwargs should be"),
        ("--generation-config /some/folder", "--override-generation-config"),
        ("""--override-generation-config '{"max_new_tokens": 5}'""", "no keys but temperature"),
        ("--override-generation-config {temperature:1}", "valid JSON"),
        ("""--override-generation-config '{"top_p": 2}'""", "less than or equal to 1"),
        ("--api-key first ''", "--api-key should be visible ASCII"),
        ("--mem-frac 0.8", "the nearest is --mem-fraction-static"),
        ("--no-api-key", "not a setting"),
        ("--allowed-origins example.com", "such as https://example.com"),
        (f"--ssl-keyfile {__file__}", "needs --ssl-certfile"),
        ("--download-dir /models --ray-address auto", "HF_HUB_CACHE"),
    ],
)
def test_what_would_change_an_answer_or_a_defence_is_not_ignored(line, words):
    assert words in refusal(f"{MODEL} {line}")


def test_a_vllm_config_file_reads_as_its_flags(tmp_path):
    (tmp_path / "vllm.yaml").write_text(
        "served-model-name:\n  - a\n  - b\nmax-model-len: 8K\ntrust-remote-code: true\nenable-lora: false\n"
        "no-enable-prefix-caching: true\ncompilation-config: {mode: 3}\n"
        "override-generation-config:\n  temperature: 0.6\n"
    )
    flags = """--served-model-name a b --context-length 8192 --disable-radix-cache"""
    expected = parse(f"""{MODEL} {flags} --override-generation-config '{{"temperature": 0.6}}'""")
    assert parse(f"{MODEL} --config {tmp_path}/vllm.yaml") == expected


def test_no_flag_has_two_meanings():
    names = [plain_name(flag.partition("=")[0]) for rule in RULES for flag in rule.flags.split()]
    names += [*Config.model_fields, *ALIASES]
    assert [name for name in set(names) if names.count(name) > 1] == []


def test_the_manual_lists_every_flag_beside_its_rule():
    rows = (Path(__file__).parents[2] / "docs/reference/foreign-flags.md").read_text().splitlines()
    for rule in RULES:
        (row,) = [row for row in rows if f"| {rule.fact}. |".replace("`", "").lower() in row.replace("`", "").lower()]
        listed = set(re.findall(r"`--?([\w.-]+)`", row.split("|")[1]))
        assert listed == {flag.partition("=")[0] for flag in rule.flags.split()}


@pytest.fixture
def shape(tmp_path):
    return str(write_shape(tmp_path / "model", "smollm2-135m"))


def baton(*args):
    with pytest.raises(SystemExit) as caught:
        main(args)
    return caught.value.code


def test_a_flag_that_is_not_needed_gets_one_line(shape, caplog):
    assert baton("plan", shape, "--device-memory=24GiB", "--trust-remote-code", "--swap-space", "4") == 0
    assert [message.partition(":")[0] for message in caplog.messages] == [
        "--trust-remote-code is not needed",
        "--swap-space is not needed",
    ]


def test_a_checkpoint_is_not_served_unquantized_when_quantization_was_asked_for(shape):
    assert "quantized already" in baton("plan", shape, "--quantization", "awq")
    path = Path(shape, "config.json")
    settings = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm", "zero_point": True}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": settings}))
    assert baton("plan", shape, "--device-memory=24GiB", "--quantization", "awq_marlin") == 0
    assert "fp8 conflicts with the checkpoint" in baton("plan", shape, "--quantization", "fp8")


def test_the_plan_counts_weights_as_they_are_rounded(shape, capsys):
    def weights(*flags):
        assert baton("plan", shape, "--device-memory=24GiB", "--json", *flags) == 0
        return json.loads(capsys.readouterr().out)["decode"]["shards"][0]["weight_bytes"]

    assert 0.5 < weights("--quantization", "int8") / weights() < 0.55
    assert 0.28 < weights("--quantization", "int4") / weights() < 0.45


def test_the_plan_as_json_has_the_tables_figures(shape, capsys):
    def plan(*flags):
        assert baton("plan", shape, "--device-memory=24GiB", *flags) == 0
        return capsys.readouterr().out

    found = json.loads(plan("--json"))
    decode = found["decode"]
    assert f"decode pool: {decode['pool_tokens']} tokens in {decode['pool_blocks']} blocks" in plan()
    assert (found["devices"], found["device_bytes"], len(found["prefill"]["shards"])) == (3, 24 << 30, 2)
    (shard,) = decode["shards"]
    assert shard["weight_bytes"] > 0
    parts = [
        size for name, size in shard.items() if name.endswith("_bytes") and name not in ("total_bytes", "host_bytes")
    ]
    assert sum(parts) == shard["total_bytes"] <= found["share_bytes"]
    assert (
        shard["graph_bytes"] > json.loads(plan("--json", "--enforce-eager"))["decode"]["shards"][0]["graph_bytes"] == 0
    )


def test_the_download_folder_is_the_hubs_cache_and_json_logs_hold_every_line(tmp_path):
    repository = tmp_path / "models--org--name"
    write_shape(repository / "snapshots" / ("a" * 40), "smollm2-135m")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    command = [sys.executable, "-m", "baton.deploy.command.cli", "plan", MODEL, "--download-dir", tmp_path]
    command += ["--log-format=json", "--enable-metrics", "--max-model-len=1M"]
    done = subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)
    note, error = map(json.loads, done.stderr.splitlines())
    assert (done.returncode, note["level"], error["level"]) == (1, "info", "error")
    assert "beyond the model's 8192 tokens" in error["message"]

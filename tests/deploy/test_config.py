import re
from pathlib import Path

import pytest

from baton.common.errors import UserError
from baton.common.options import Options
from baton.deploy.command.cli import parse_serve_args
from baton.deploy.command.flags import flag
from baton.deploy.config import Config
from baton.deploy.merging import ALIASES, BOTH_ROLES, ENVIRONMENT, OPPOSITES

SECRET = "correct-horse-battery"
PLAIN = "model: org/name\nport: 9000\nprefill-pp: 3\nmem-fraction-static: 0.5\ndisable-radix-cache: true\n"
EXPECTED = Config(model="org/name", port=9000, prefill_pp=3, mem_fraction_static=0.5, disable_radix_cache=True)


@pytest.fixture(autouse=True)
def no_secrets_in_the_environment(monkeypatch):
    for variable in ENVIRONMENT.values():
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture
def load(tmp_path):
    def load(content, *flags):
        path = tmp_path / "baton.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return parse_serve_args(["--config", str(path), *flags])

    return load


def test_no_arguments_give_a_local_server_of_the_default_model():
    config = parse_serve_args([])
    assert (config.model, config.host, config.port) == ("HuggingFaceTB/SmolLM2-135M-Instruct", "127.0.0.1", 8000)
    assert config.options() == Options()


def test_every_field_is_a_flag_and_a_key(load):
    values = dict.fromkeys(Config.model_fields, "7") | {
        "grpc_port": "8",
        "ray_address": "head:6379",
        "cluster_name": "prod",
        "cluster_secret": SECRET,
        "chat_template": __file__,
        "log_level": "debug",
        "mem_fraction_static": "0.7",
        "dtype": "float16",
        "kv_cache_dtype": "float32",
        "cpu_arithmetic": "float32",
        "device": "cpu",
        "kernels": "reference",
        "kv_transport": "torch",
        "generation_config": "vllm",
        "override_generation_config": '{"top_k": 7}',
        "default_chat_template_kwargs": '{"a": 7}',
        "ssl_certfile": __file__,
        "ssl_keyfile": __file__,
        "allowed_origins": "http://a",
        "log_format": "json",
        "tool_call_parser": "mistral",
        "reasoning_parser": "qwen3",
        "speculative_algorithm": "ngram",
    }
    switches = [name for name, field in Config.model_fields.items() if field.annotation is bool]
    apart = "download_dir", "kv_cache_dir", "kv_cache_dir_size"
    values = {name: value for name, value in values.items() if name not in (*switches, *apart)}
    everything = values | dict.fromkeys(switches, "yes")
    expected = Config.model_validate(everything)
    assert all(getattr(expected, name) != Config.model_fields[name].default for name in everything)
    assert parse_serve_args([*(f"{flag(k)}={v}" for k, v in values.items()), *map(flag, switches)]) == expected
    assert load("".join(f"{k}: {v}\n" for k, v in everything.items())) == expected
    # It cannot go with a Ray address.
    assert parse_serve_args(["--download-dir=7"]) == load("download_dir: 7") == Config(download_dir="7")
    # These cannot go with --disable-radix-cache.
    folder = parse_serve_args(["--kv-cache-dir=7", "--kv-cache-dir-size=7"])
    assert folder == load("kv_cache_dir: 7\nkv_cache_dir_size: 7") == Config(kv_cache_dir="7", kv_cache_dir_size=7)


@pytest.mark.parametrize(("given", "meant"), [("fp8", "fp8"), ("FP8_E4M3", "fp8"), ("fp8_e5m2", "fp8_e5m2")])
def test_an_fp8_kv_cache_is_asked_for_as_in_vllm_and_sglang(given, meant):
    assert parse_serve_args(["--kv-cache-dtype", given]).kv_cache_dtype == meant


def test_a_vllm_command_line_means_the_same():
    vllm = (
        "org/name --max-model-len 512 --gpu-memory-utilization 0.5 --max-num-seqs 8 --max-num-batched-tokens 64"
        " --block_size 32 --no-enable-prefix-caching --tensor-parallel-size 2 --pipeline-parallel-size 3 --dtype half"
    )
    ours = (
        "--model-path org/name --context-length 512 --mem-fraction-static 0.5 --max-running-requests 8"
        " --chunked-prefill-size 64 --page-size 32 --disable-radix-cache --prefill-tp 2 --decode-tp 2"
        " --prefill-pp 3 --decode-pp 3 --dtype float16"
    )
    assert parse_serve_args(vllm.split()) == parse_serve_args(ours.split())


def test_a_roles_own_setting_wins_over_one_for_both_roles():
    for flags in ("--dp-size 2 --prefill-replicas 0", "--prefill-replicas 0 --dp-size 2"):
        config = parse_serve_args(flags.split())
        assert (config.prefill_replicas, config.decode_replicas) == (0, 2)


def test_flags_override_the_environment_which_overrides_the_file(load, monkeypatch):
    file = PLAIN + "api-key: from-file"
    assert load(file).api_key == ("from-file",)
    monkeypatch.setenv("BATON_API_KEY", "from-environment\n")
    assert load(file).api_key == ("from-environment",)
    config = load(file, "other/model", "--api-key=from-flag", "--port=8000", "--enable-prefix-caching", "--pp-size=1")
    assert config == Config(model="other/model", api_key="from-flag", prefill_pp=1, mem_fraction_static=0.5)


def test_secrets_stay_out_of_repr_and_options():
    config = parse_serve_args(["--api-key", SECRET, "--cluster-secret", SECRET, "--page-size", "8"])
    assert (config.api_key, config.cluster_secret) == ((SECRET,), SECRET)
    assert SECRET not in repr(config) + str(config)
    assert type(config.options()) is Options
    assert config.options() == Options(page_size=8)


@pytest.mark.parametrize("name", ["api-key", "admin-api-key"])
def test_several_keys_come_from_a_flag_a_file_or_a_variable(load, monkeypatch, name):
    field = name.replace("-", "_")
    configs = [load("", "some/model", f"--{name}", "new", "o,ld", "--port=1"), load(f"{name}:\n- new\n- o,ld")]
    monkeypatch.setenv(f"BATON_{field.upper()}", '["new", "o,ld"]\n')
    assert {getattr(config, field) for config in (*configs, load(""))} == {("new", "o,ld")}


@pytest.mark.parametrize(
    ("keys", "words"),
    [("[]", "at least one key"), (f'[{SECRET}, ""]', "at least one,"), (f"'[\"{SECRET}\",]'", "a JSON list")],
)
def test_a_bad_list_of_keys_is_refused_and_not_shown(load, keys, words):
    with pytest.raises(UserError, match=words) as refusal:
        load(f"api-key: {keys}")
    assert SECRET not in str(refusal.value)


def test_an_empty_api_key_in_the_environment_does_not_open_the_server(monkeypatch):
    monkeypatch.setenv("BATON_API_KEY", "")
    with pytest.raises(UserError, match="BATON_API_KEY should be visible ASCII"):
        parse_serve_args([])


SAVED_FORMS = {
    "bom": PLAIN.encode("utf-8-sig"),
    "two boms": ("\ufeff" + PLAIN).encode("utf-8-sig"),
    "utf-16": PLAIN.encode("utf-16"),
    "utf-16 with tabs": PLAIN.replace(" ", "\t").encode("utf-16"),
    "crlf": PLAIN.replace("\n", "\r\n"),
    "cr": PLAIN.replace("\n", "\r"),
    "underscores": PLAIN.replace("-", "_"),
    "keys pasted from flags": re.sub("(?m)^(?=.)", "--", PLAIN),
    "capitals": PLAIN.replace("port", "Port").replace("true", "TRUE"),
    "quoted values": re.sub(": (.*)", r': "\1"', PLAIN),
    "tabs": PLAIN.replace(" ", "\t"),
    "no-break spaces": PLAIN.replace(" ", "\u00a0"),
    "comments and markers": "---\n# café\n\n" + PLAIN.replace("\n", "  # why\n") + "...\n",
    "null": PLAIN + "revision: null\nhost: ~\n",
    "leading zero": PLAIN.replace("9000", "09000"),
    "json": EXPECTED.model_dump_json(),
    "vllm": PLAIN.replace("disable-radix-cache: true", "enable-prefix-caching: false"),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_a_file_reads_the_same_however_it_was_saved(load, form):
    assert load(SAVED_FORMS[form]) == EXPECTED


@pytest.mark.parametrize("content", ["", "# nothing yet\n", "---\n", "{}"])
def test_an_empty_file_gives_the_defaults(load, content):
    assert load(content) == Config()


@pytest.mark.parametrize("text", ["0123", "1e5", "1.10", "no", "2024-01-02", "12:30"])
def test_text_that_looks_like_something_else_stays_text(load, text):
    assert load(f"revision: {text}").revision == text


def test_a_template_is_found_beside_the_file_that_names_it(load, tmp_path):
    (tmp_path / "chat.jinja").write_text("{{ messages }}")
    assert load("chat-template: chat.jinja").chat_template == tmp_path / "chat.jinja"


@pytest.mark.parametrize(
    ("content", "sentence"),
    [
        ("port: 1\nprefil-pp: 2", r"'prefil-pp' \(.*line 2\) is not a setting; the nearest is 'prefill_pp'"),
        ("port: 1\nport: 2", r"'port' \(.*line 2\) repeats 'port' \(.*line 1\)"),
        ("page-size: 8\npage_size: 8", "'page_size' .* repeats 'page-size'"),
        ("page-size: 8\nblock-size: 16", "'block-size' .* repeats 'page-size'"),
        ("port: many", r"'port' \(.*line 1\) should be a valid integer, not 'many'"),
        ("port: 80.5", "should be a valid integer"),
        ("port: true", "should be a valid integer"),
        ("max-total-tokens: 65.000", "ambiguous; write 65 or 65000"),
        ("mem-fraction-static: 0,9", "should be a valid number, not '0,9'"),
        ("watchdog-timeout: inf", "finite"),
        ("enable-prefix-caching: maybe", "should be true or false"),
        ("prefill:\n  pp: 2", "'prefill' .* no sections or lists"),
        ("api-key:", "has no value"),
        ("model: \u201corg/name\u201d", "curly quotes"),
        ("port:9000", "space after the colon"),
        ("- port: 1", "key: value"),
        ("port: 1\n---\nport: 2", "not valid YAML"),
        (f'port: 1\napi-key: "{SECRET}\n', "not valid YAML near line 2"),
        (f"api-key: {SECRET} and more", "'api-key' .* no spaces"),
        (f"api-key: *{SECRET}", "not valid YAML near line 1"),
        ("model: org/name\n  port\n", "'model' .* next line"),
        ("port: 1\nmodel: café".encode("cp1252"), "Line 2 .* not UTF-8"),
        (b"\x00\x01\x02", "not YAML text"),
        ("- " * 5000, "not YAML text"),
        ("#" * (2 << 20), "too large"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_a_bad_file_gets_one_sentence_that_shows_no_secret(load, content, sentence):
    with pytest.raises(UserError, match=sentence) as caught:
        load(content)
    assert "\n" not in str(caught.value)
    assert SECRET not in str(caught.value)


def test_the_manual_lists_exactly_the_flags_that_exist():
    manual = (Path(__file__).parents[2] / "docs/reference/flags.md").read_text()
    documented = set(re.findall(r"--[a-z][a-z-]*", "".join(re.findall(r"(?m)^\| `--.*", manual))))
    names = [*Config.model_fields, *ALIASES, *BOTH_ROLES, *OPPOSITES, *(f"no_{name}" for name in OPPOSITES)]
    assert documented == {*map(flag, names), "--speculative-config", "--ep-size"}


@pytest.mark.parametrize(
    ("vllm", "sglang"),
    [
        ('{"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 4}', "NGRAM 5"),
        ('{"model": "[ngram]", "num_speculative_tokens": 5}', "ngram 5"),
        ('{"method": "eagle3", "model": "org/head", "num_speculative_tokens": 3}', "EAGLE3 3 org/head"),
        ('{"method": "draft_model", "model": "org/small", "num_speculative_tokens": 3}', "Standalone 3 org/small"),
    ],
)
def test_speculation_is_asked_for_as_in_vllm_and_sglang(load, vllm, sglang):
    flags = ("--speculative-algorithm", "--speculative-num-draft-tokens", "--speculative-draft-model-path")
    given = [f"{name}={value}" for name, value in zip(flags, sglang.split(), strict=False)]
    expected = parse_serve_args([*given, "--speculative-num-steps", "3", "--speculative-eagle-topk", "1"])
    assert expected.speculative_algorithm == sglang.split()[0].lower()
    assert parse_serve_args(["--speculative-config", vllm]) == load(f"speculative-config: {vllm}") == expected


@pytest.mark.parametrize(
    "line",
    [
        "--speculative-algorithm NEXTN --speculative-num-steps 2 --speculative-num-draft-tokens 3",
        "--speculative-algo EAGLE --speculative-eagle-topk 1 --speculative-num-draft-tokens 3",
        '--speculative-config {"method":"mtp","num_speculative_tokens":3,"enforce_eager":true}',
        '--speculative-config {"method":"qwen3_next_mtp","num_speculative_tokens":3}',
        "--speculative-config.method deepseek_mtp --speculative_config.num_speculative_tokens 3",
        "--speculative-config.num-speculative-tokens=3 --speculative-config.method=mtp",
    ],
)
def test_a_checkpoints_own_drafter_is_asked_for_as_in_vllm_and_sglang(line):
    config = parse_serve_args([*line.split(), "org/model"])
    assert (config.model, config.drafts_with_mtp, config.speculative_num_draft_tokens) == ("org/model", True, 3)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("ngram", "--speculative-config should be a JSON object"),
        ('{"method": "medusa"}', "'method' in --speculative-config should be .* 'eagle3' or 'mtp', not 'medusa'"),
        ('{"num_speculative_tokens": 0}', "'num_speculative_tokens' in --speculative-config should be greater"),
        ('{"tree": 1}', "has the key 'tree'"),
    ],
)
def test_a_bad_speculative_config_is_refused_with_its_key(given, message):
    with pytest.raises(UserError, match=message):
        parse_serve_args(["--speculative-config", given])


def test_the_cache_folder_means_the_same_in_a_process_with_another_home(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", "/home/a")
    monkeypatch.chdir(tmp_path)
    for given, meant in ("~/kv", Path("/home/a/kv")), ("kv", tmp_path / "kv"):
        assert parse_serve_args(["--kv-cache-dir", given]).options().kv_cache_dir == meant


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--kv-cache-dir", ""], "should name a folder"),
        (["--kv-cache-dir-size", "1"], "needs --kv-cache-dir"),
        (["--kv-cache-dir", "kv", "--kv-cache-dir-size", "0"], "--kv-cache-dir-size"),
        (["--kv-cache-dir", "kv", "--disable-radix-cache"], "needs the prefix cache"),
    ],
)
def test_a_cache_folder_that_could_keep_nothing_is_refused(flags, cause):
    with pytest.raises(UserError, match=cause):
        parse_serve_args(flags)

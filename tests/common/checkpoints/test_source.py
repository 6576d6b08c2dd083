"""Against a mock hub on loopback."""

import hashlib
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

from baton.common.checkpoints.config import read_config
from baton.common.checkpoints.pinned import pin_checkpoint
from baton.common.checkpoints.source import locate
from baton.common.checkpoints.successor import take_successor
from baton.common.errors import UserError
from benchmarks.harness.checkpoints import write_checkpoint

COMMIT = "1" * 40
UNWANTED = {"pytorch_model.bin": b"x", "modeling.py": b"x", "consolidated.safetensors": b"x", "onnx/config.json": b"{}"}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = unquote(urlsplit(self.path).path), self.server.files
        self.server.paths.append(path)
        parts = path.removeprefix("/api/models").strip("/").split("/")
        if parts[:2] == ["owner", "gated"] and self.headers["Authorization"] != "Bearer hf_test":
            return self.reply(401, b"{}", {"X-Error-Code": "GatedRepo"})
        if parts[:2] not in (["owner", "model"], ["owner", "gated"]):
            return self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        if len(parts) > 3 and parts[3] not in ("main", "v2", COMMIT):
            return self.reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        if parts[2:3] == ["resolve"]:
            content = files["/".join(parts[4:])]
            return self.reply(200, content, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(content).hexdigest()})
        answer = {"id": "/".join(parts[:2]), "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
        if parts[2:3] == ["tree"]:
            answer = [
                {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                for name, content in files.items()
            ]
        return self.reply(200, json.dumps(answer).encode(), {})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("published"), max_shard_size="600KB")


@pytest.fixture
def hub(published, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {path.name: path.read_bytes() for path in published.iterdir()} | UNWANTED
        server.paths = []
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_TOKEN_PATH": str(tmp_path / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def names(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*")}


def test_only_the_needed_files_are_downloaded_and_only_once(hub, published):
    folder = locate("owner/model", "v2")
    assert names(folder) == names(published)
    pin_checkpoint(str(folder))
    assert any(path.endswith("/v2") for path in hub.paths)
    hub.paths.clear()
    assert locate("owner/model", "v2") == folder
    assert not hub.paths


@pytest.mark.parametrize("vocabulary", ["tiktoken.model", "tekken.json"])
def test_a_publishers_own_vocabulary_is_downloaded_and_completes_the_model(hub, vocabulary):
    hub.files[vocabulary] = hub.files.pop("tokenizer.json")
    assert pin_checkpoint("owner/model").files[vocabulary] == hub.files[vocabulary]
    hub.paths.clear()
    locate("owner/model")
    assert not hub.paths


def test_a_stage_on_another_host_gets_the_routers_commit_whatever_the_branch_names_now(hub, tmp_path, monkeypatch):
    checkpoint = pin_checkpoint("owner/model", "v2")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "another host"))
    hub.paths.clear()
    there = checkpoint.on_this_host()
    assert hub.paths
    assert all(COMMIT in path for path in hub.paths)
    for stored in there.tensors.values():
        assert stored.path.is_relative_to(tmp_path / "another host")
        stored.read_into(memoryview(bytearray(stored.nbytes)), 0)


def test_a_rollout_follows_a_branch_that_has_moved_and_refuses_another_model_before_its_weights(hub, monkeypatch):
    serving = pin_checkpoint("owner/model")
    monkeypatch.setitem(globals(), "COMMIT", "2" * 40)
    assert take_successor(serving, "owner/model", None).folder.name == "2" * 40

    monkeypatch.setitem(globals(), "COMMIT", "3" * 40)
    hub.files["config.json"] = json.dumps(json.loads(hub.files["config.json"]) | {"num_hidden_layers": 9}).encode()
    hub.paths.clear()
    with pytest.raises(UserError, match="its config's layers"):
        take_successor(serving, "owner/model", None)
    assert not [path for path in hub.paths if path.endswith(".safetensors")]


def test_a_rollout_does_not_take_the_cache_for_the_latest_commit_while_the_hub_is_down(hub, monkeypatch):
    serving = pin_checkpoint("owner/model")
    monkeypatch.setattr(Hub, "do_GET", lambda self: self.reply(503, b"{}", {}))
    with pytest.raises(UserError, match=r"which commit.*503.*127\.0\.0\.1"):
        take_successor(serving, "owner/model", None)
    assert take_successor(serving, "owner/model", COMMIT).folder == serving.folder


def test_a_repository_with_a_single_file_beside_its_shards_is_refused(hub):
    hub.files["model.safetensors"] = b"older or newer"
    with pytest.raises(UserError, match="two sets of weights"):
        pin_checkpoint("owner/model")


def test_a_plan_fetches_no_weights_and_serving_later_does(hub, published):
    assert names(locate("owner/model", weights=False)) == {"config.json", "generation_config.json"}
    assert names(locate("owner/model")) == names(published)


def test_an_interrupted_download_is_completed(hub, published):
    max(locate("owner/model").glob("*.safetensors")).unlink()
    assert names(locate("owner/model")) == names(published)


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub):
    hub.files["config.json"] = b'{"model_type": "gpt2"}'
    with pytest.raises(UserError, match="gpt2"):
        locate("owner/model")
    assert not [path for path in hub.paths if path.endswith(".safetensors")]


def test_an_adapter_on_the_hub_is_called_one(hub):
    hub.files = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"x"}
    with pytest.raises(UserError, match="no LoRA adapters"):
        locate("owner/model")


def test_a_gated_model_needs_hf_token(hub, monkeypatch):
    with pytest.raises(UserError, match=r"gated.*HF_TOKEN"):
        locate("owner/gated")
    monkeypatch.setenv("HF_TOKEN", "hf_test")
    assert read_config(locate("owner/gated")).layers == 4


def test_offline_mode_uses_the_cache_or_says_why_it_cannot(hub, monkeypatch):
    folder = locate("owner/model")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.paths.clear()
    assert locate("owner/model") == folder
    with pytest.raises(UserError, match="HF_HUB_OFFLINE is set"):
        locate("owner/gated")
    assert not hub.paths


@pytest.mark.parametrize(
    ("model", "revision", "cause"),
    [
        ("owner/modle", None, "'owner/modle' is neither a folder nor on the hub"),
        ("owner/model", "v3", "no revision 'v3'"),
        ("not a/hub/id", None, "neither a folder nor a hub id"),
        ("", None, "neither a folder nor a hub id"),
        ("./absent", None, "does not exist"),
        (__file__, None, "is a file"),
        (".", "v2", "--revision applies to a hub id"),
    ],
)
def test_a_wrong_name_gets_one_sentence(hub, model, revision, cause):
    with pytest.raises(UserError, match=cause) as refusal:
        locate(model, revision)
    assert "\n" not in str(refusal.value)


def test_what_the_launcher_calls_imports_neither_torch_nor_transformers(published):
    script = f"""
import sys
from baton.common.checkpoints.pinned import pin_checkpoint
from baton.deploy.command.plan import show_plan
from baton.deploy.config import Config
folder = pin_checkpoint({str(published)!r}).folder
show_plan(Config(model=str(folder)), 24 << 30, None, None, as_json=False)
assert not {{"torch", "transformers"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)

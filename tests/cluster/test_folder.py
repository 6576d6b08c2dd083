"""--kv-cache-dir on real servers. Answers are compared, bit for bit, with those of one lone stage."""

import random
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.harness.checkpoints import random_prompt, write_checkpoint
from benchmarks.harness.cluster import Server, is_alive, wait_for
from benchmarks.harness.families import WRITERS
from benchmarks.harness.trainer import succeed
from tests.cluster.test_retentions import answer_of, expected
from tests.support.pipelines import LocalPipeline

pytestmark = pytest.mark.slow

FLAGS = ["--kv-cache-dtype", "float32", "--chunked-prefill-size", 64, "--speculative-algorithm", "none"]
COLOCATED = ["--prefill-replicas", 0]
ANSWER = 20


def cached_tokens(server, lone, prompt, **fields):
    reply = server.complete(prompt, ANSWER, return_token_ids=True, **fields)
    assert answer_of(reply) == expected(lone, prompt, ANSWER)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def folder_processes(server):
    return [each for each in server.descendants() if "baton.common.tiers.folder.child" in each.cmdline()]


def test_a_hybrids_chat_goes_on_after_a_restart_in_another_layout(tmp_path):
    model = WRITERS["qwen3.5"](tmp_path / "model")
    lone, prompt = LocalPipeline(model, kernels="native"), random_prompt(900)
    flags = [*FLAGS, "--kv-cache-dir", tmp_path / "cache"]
    with Server(model, *flags, *COLOCATED, "--decode-pp", 2) as server:
        tokens, _ = answer_of(server.complete(prompt, ANSWER, return_token_ids=True))
    with Server(model, *flags, "--prefill-pp", 1) as server:
        assert cached_tokens(server, lone, prompt + tokens + random_prompt(40, seed=1)) == 912
        assert cached_tokens(server, lone, prompt, cache_salt="another tenant") == 0


def test_the_folder_outlives_a_restart_and_its_faults_cost_only_time(tmp_path):
    model, cache = write_checkpoint(tmp_path / "model"), tmp_path / "cache"
    lone = LocalPipeline(model, kernels="native")
    kept, damaged, hung, flushed, unflushed, deleted = [random_prompt(801, seed) for seed in range(6)]
    with Server(model, *FLAGS, *COLOCATED, "--kv-cache-dir", cache) as server:
        server.complete(damaged)
        wait_for(lambda: len(list(cache.rglob("*.kv"))) == 50, "the writes")
        for file in random.Random(0).sample(sorted(cache.rglob("*.kv")), 25):
            file.write_bytes(file.read_bytes()[:-4] + b"junk")
        for prompt in (hung, flushed, unflushed, deleted, kept):
            server.complete(prompt)
        server.restart()
        assert cached_tokens(server, lone, kept) == 800
        assert cached_tokens(server, lone, damaged) < 800

        for process in (processes := folder_processes(server)):
            process.send_signal(signal.SIGSTOP)
        assert cached_tokens(server, lone, hung) == 0
        for process in processes:
            process.kill()

        server.http.post("/flush_cache").raise_for_status()
        server.process_of("decode-0/0").kill()
        wait_for(lambda: server.pipeline("decode-0")["epoch"] == 2, "the replacement")
        server.assert_clean()
        assert cached_tokens(server, lone, flushed) == 0

        server.restart()
        assert [cached_tokens(server, lone, prompt) for prompt in (flushed, unflushed, damaged)] == [800] * 3
        shutil.rmtree(cache)
        assert cached_tokens(server, lone, deleted) == 0
        wait_for(lambda: len(list(cache.rglob("*.kv"))) >= 50, "the folder to fill again")
        server.assert_clean()
        processes = folder_processes(server)
    wait_for(lambda: not any(map(is_alive, processes)), "the folder's processes to end")


def test_two_servers_share_a_folder_through_updates_and_a_stop_right_after_a_burst(tmp_path):
    models = [write_checkpoint(tmp_path / f"model{seed}", seed=seed) for seed in range(2)]
    old, new = (LocalPipeline(model, kernels="native") for model in models)
    prompt, *burst = [random_prompt(401, seed) for seed in range(13)]
    flags = [*FLAGS, *COLOCATED, "--max-total-tokens", 1024, "--kv-cache-dir", tmp_path / "cache"]

    def update(server, model):
        succeed(server, "/pause_generation")
        succeed(server, "/update_weights_from_disk", model_path=str(model))
        succeed(server, "/continue_generation")

    with Server(models[0], *flags) as other, Server(models[0], *flags, "--enable-hierarchical-cache") as trained:
        assert cached_tokens(trained, old, prompt) == 0
        wait_for(lambda: len(list(tmp_path.rglob("*.kv"))) == 26, "the writes")
        assert cached_tokens(other, old, prompt) == 400
        update(trained, models[1])
        assert cached_tokens(trained, new, prompt) == 0
        update(trained, models[0])
        assert cached_tokens(trained, old, prompt) == 400
        assert trained.pipeline("decode-0")["counters"]["tier_host_loaded_tokens"] == 0

        with ThreadPoolExecutor(len(burst)) as clients:
            list(clients.map(lambda each: trained.complete(each, 1), burst))
        trained.process.terminate()
        trained.process.wait(60)
        assert [cached_tokens(other, old, each) for each in burst] == [400] * len(burst)


def test_a_file_is_refused_as_the_folder_before_any_weights_load(tiny_model, tmp_path):
    (tmp_path / "file").touch()
    server = Server(tiny_model, *COLOCATED, "--kv-cache-dir", tmp_path / "file")
    try:
        assert server.process.wait(240) != 0
    finally:
        server.stop()
    assert f"--kv-cache-dir {tmp_path}/file cannot be used on 127.0.0.1: Not a directory." in server.log
    assert "Traceback" not in server.log and "Loading 1 stage" not in server.log

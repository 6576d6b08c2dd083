"""A trainer's controls on a real server, with two prefill stages and one decode stage. The tests run in order."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save_file

from baton.common.checkpoints.files import WEIGHTS
from benchmarks.harness.checkpoints import Oracle, random_prompt, write_checkpoint
from benchmarks.harness.cluster import Server, wait_for
from benchmarks.harness.named import named_cluster
from benchmarks.harness.trainer import Trainer, post, succeed
from tests.support.streams import Stream, bits

pytestmark = pytest.mark.slow

PROMPT = random_prompt(50, seed=1)
FLAGS = ["--kv-cache-dtype", "float32", "--max-total-tokens", 8192, "--watchdog-timeout", 120]
LONG = 1900  # tokens, of a call that must still be running when the test acts
NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def models(tiny_model, tmp_path_factory):
    return [tiny_model, write_checkpoint(tmp_path_factory.mktemp("second"), seed=1)]


@pytest.fixture(scope="module")
def server(models):
    with Server(models[0], *FLAGS, "--chunked-prefill-size", 16, "--local-prefill-tokens", 0) as server:
        yield server
        print(server.log)


@pytest.fixture(scope="module")
def trainer(server):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        trainer = Trainer(server, ranks=3)
    yield trainer
    trainer.close()


def generate(server, prompt=PROMPT, tokens=8, **fields):
    sampling = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
    return post(server, "/generate", input_ids=prompt, sampling_params=sampling, return_logprob=True, **fields)


def assert_serves(server, model, weight_version):
    reply, expected = generate(server), Oracle(model).greedy(PROMPT, 8)
    logprobs = [logprob for logprob, _, _ in reply["meta_info"]["output_token_logprobs"]]
    assert (reply["output_ids"], reply["meta_info"]["weight_version"]) == (expected.tokens, weight_version)
    assert server.get("/get_weight_version") == {"weight_version": weight_version}
    return logprobs


def pids(server):
    return [stage["pid"] for pipeline in server.state()["pipelines"] for stage in pipeline["stages"]]


def begin_long_call(server, threads, **fields):
    def is_generating():
        newest = server.get("/admin/requests?limit=1")["requests"]
        return newest and newest[0]["id"] not in earlier and newest[0]["completion_tokens"] > 8

    earlier = {each["id"] for each in server.get("/admin/requests")["requests"]}
    call = threads.submit(generate, server, tokens=LONG, **fields)
    wait_for(is_generating, "its first tokens")
    return call


@pytest.mark.parametrize("mode", ["retract", "in_place"])
def test_a_pause_changes_no_bit_of_a_stream(server, mode):
    expected, stream = bits(server.complete(PROMPT, 300)), Stream(server, PROMPT, 300).advance()
    succeed(server, "/pause_generation", mode=mode)
    wait_for(lambda: not any(each["blocks"]["held"] for each in server.state()["pipelines"]), "the blocks to be free")
    assert stream.running and server.state()["paused"] and server.trace(stream.id)
    succeed(server, "/continue_generation")
    assert stream.bits() == expected


def test_an_aborted_call_returns_its_tokens_so_far_and_new_calls_wait_out_the_pause(server):
    with ThreadPoolExecutor() as threads:
        call = begin_long_call(server, threads, rid="mine")
        succeed(server, "/abort_request", rid="mine")
        aborted = call.result()
        call = begin_long_call(server, threads)
        succeed(server, "/pause_generation")
        assert call.result()["meta_info"]["finish_reason"]["type"] == "abort"
        waiting = threads.submit(generate, server)
        wait_for(lambda: server.state()["requests"]["queued"], "a call to wait")
        assert server.http.get("/health_generate").is_success
        succeed(server, "/continue_generation")
        assert waiting.result()["output_ids"] == aborted["output_ids"][:8]
    assert aborted["meta_info"]["finish_reason"]["type"] == "abort"
    server.assert_clean()


def test_a_paused_call_goes_on_under_new_weights_from_a_folder_that_is_then_deleted(server, models, tmp_path):
    before, folder = pids(server), shutil.copytree(models[1], tmp_path / "step")
    with ThreadPoolExecutor() as threads:
        call = begin_long_call(server, threads)
        succeed(server, "/pause_generation", mode="retract")
        succeed(server, "/update_weights_from_disk", model_path=str(folder), weight_version="1")
        assert server.get("/get_weight_version") == {"weight_version": "1"}
        shutil.rmtree(folder)
        succeed(server, "/continue_generation")
        reply = call.result()
    old, new = reply["meta_info"]["weight_versions"]
    assert (old["start"], old["end"], new["end"], new["version"]) == (0, new["start"], LONG, "1")
    so_far, later = reply["output_ids"][: old["end"]], reply["output_ids"][old["end"] :]
    assert later[:8] == Oracle(models[1]).greedy(PROMPT + so_far, 8).tokens
    assert_serves(server, models[1], "1")
    assert pids(server) == before


def test_an_update_that_fails_or_is_left_unfinished_leaves_the_old_weights(server, trainer, models, tmp_path):
    before, tensors = assert_serves(server, models[1], "1"), load_file(models[0] / WEIGHTS)
    assert "/pause_generation first" in trainer.send(tensors, "2")["message"]
    succeed(server, "/pause_generation")
    diverged = tensors | {NORM: tensors[NORM] * float("nan")}
    save_file(diverged, shutil.copytree(models[0], tmp_path / "bad") / WEIGHTS)
    assert "NaN" in post(server, "/update_weights_from_disk", model_path=str(tmp_path / "bad"))["message"]
    assert "NaN" in trainer.send(diverged, "2")["message"]
    assert "has no tensor" in trainer.send({"nothing": tensors[NORM]}, "2")["message"]
    assert trainer.send({name: each for name, each in tensors.items() if name != NORM}, "2")["success"]
    assert f"lacked 1 of the model's tensors, such as {NORM}" in post(server, "/continue_generation")["message"]
    assert assert_serves(server, models[1], "1") == before


def test_the_rest_of_a_failed_update_never_completes_the_next_one(server, trainer, models):
    before, others = assert_serves(server, models[1], "1"), load_file(models[0] / WEIGHTS)
    succeed(server, "/pause_generation")
    assert not trainer.send({NORM: others[NORM][1:]}, None)["success"]
    assert trainer.send({name: each for name, each in others.items() if name != NORM}, None)["success"]
    assert trainer.send({NORM: load_file(models[1] / WEIGHTS)[NORM]}, None)["message"] == "The bucket is received."
    assert "old weights" in post(server, "/continue_generation")["message"]
    assert assert_serves(server, models[1], "1") == before


def test_broadcast_weights_outlive_a_stage_and_so_does_the_group(server, trainer, models):
    trainer.update(load_file(models[0] / WEIGHTS), "2")
    before = assert_serves(server, models[0], "2")
    server.process_of("decode-0/0").kill()
    assert assert_serves(server, models[0], "2") == before
    trainer.update(load_file(models[1] / WEIGHTS), "3")
    assert_serves(server, models[1], "3")


def test_memory_is_lent_and_taken_back_around_an_update_in_slimes_order(server, trainer, models):
    decode = server.process_of("decode-0/0")
    resident = decode.memory_info().rss
    succeed(server, "/release_memory_occupation")
    assert decode.memory_info().rss < resident
    succeed(server, "/resume_memory_occupation", tags=["weights"])
    trainer.update(load_file(models[0] / WEIGHTS), "4")
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(generate, server)
        wait_for(lambda: server.state()["requests"]["queued"], "a call to wait")
        succeed(server, "/resume_memory_occupation", tags=["kv_cache", "cuda_graph"])
        assert waiting.result()["meta_info"]["weight_version"] == "4"
    assert_serves(server, models[0], "4")
    server.assert_clean()


def test_controls_reach_every_router_and_a_pause_outlives_the_supervisor(models):
    flags = [*FLAGS, "--prefill-replicas", 0]
    with named_cluster() as cluster, ThreadPoolExecutor() as threads:
        first, second = cluster.ready_router(models[0], *flags), cluster.ready_router(models[0], *flags)
        call = begin_long_call(second, threads, rid="theirs")
        succeed(first, "/abort_request", rid="theirs")
        assert call.result()["meta_info"]["finish_reason"]["type"] == "abort"
        call = begin_long_call(second, threads)
        succeed(first, "/pause_generation", mode="retract")
        cluster.supervisor().kill()
        succeed(first, "/update_weights_from_disk", model_path=str(models[1]), weight_version="1")
        assert not call.done()
        succeed(second, "/continue_generation")
        assert call.result()["meta_info"]["weight_versions"][1]["version"] == "1"
        assert_serves(first, models[1], "1")

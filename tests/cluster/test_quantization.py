"""A checkpoint that real stages round as they load it."""

import pytest

from benchmarks.harness.checkpoints import random_prompt, write_checkpoint
from benchmarks.harness.cluster import wait_for
from tests.support.faults import FaultyServer
from tests.support.pipelines import LocalPipeline

pytestmark = pytest.mark.slow
PROMPT = random_prompt(60)


@pytest.mark.timeout(900)
def test_rounded_weights_are_served_the_same_after_a_kill_and_a_rollout_is_rounded_too(tmp_path):
    old, new = (write_checkpoint(tmp_path / str(seed), seed=seed, tie_word_embeddings=True) for seed in (0, 1))
    flags = "--quantization int4 --prefill-pp 1 --kv-cache-dtype float32 --local-prefill-tokens 0 --disable-radix-cache"
    with FaultyServer(tmp_path, old, *flags.split()) as server:

        def scores():
            return server.complete(PROMPT, 4)["choices"][0]["logprobs"]["token_logprobs"]

        def expected(folder):
            return pytest.approx(LocalPipeline(folder, quantization="int4").greedy(PROMPT, 4).logprobs, abs=1e-3)

        before, epoch = scores(), server.pipeline("decode-0")["epoch"]
        assert before == expected(old)
        server.process_of("decode-0/0").kill()
        wait_for(lambda: server.pipeline("decode-0")["epoch"] == epoch + 1, "one replacement")
        assert scores() == before

        answer = server.http.post("/update_weights_from_disk", json={"model_path": str(new)}, timeout=600)
        assert answer.json()["success"]
        assert scores() == expected(new)

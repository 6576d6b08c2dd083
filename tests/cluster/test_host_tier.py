"""Six chats that together exceed the pool."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.harness.checkpoints import random_prompt
from benchmarks.harness.cluster import Server
from benchmarks.harness.families import WRITERS
from benchmarks.harness.replies import bits

FIRST, ANSWER, NEW = 1500, 20, 24
CASES = {
    "llama": "--kv-offloading-size 0.1",
    "qwen3.5": "--prefill-replicas 0 --decode-pp 2 --enable-hierarchical-cache --hicache-ratio 6",
}


@pytest.mark.slow
@pytest.mark.parametrize("family", CASES)
def test_second_turns_come_from_host_memory_with_the_same_bits_until_a_flush(tmp_path, family):
    flags = f"--max-total-tokens 4096 {CASES[family]}"
    with Server(WRITERS[family](tmp_path), *flags.split()) as server, ThreadPoolExecutor(6) as clients:

        def complete(prompt):
            return server.complete(prompt, ANSWER, return_token_ids=True)

        def computed_for(prompts):
            before = server.metric("baton_computed_prompt_tokens_total")
            replies = list(clients.map(complete, prompts))
            server.assert_clean()
            return [bits(reply) for reply in replies], server.metric("baton_computed_prompt_tokens_total") - before

        chats = [random_prompt(FIRST, seed) for seed in range(6)]
        chats = [chat + complete(chat)["choices"][0]["token_ids"] + random_prompt(NEW) for chat in chats]
        server.assert_clean()
        warm, computed = computed_for(chats)
        print(f"{family}: {computed:.0f} of {sum(map(len, chats))} prompt tokens computed")
        assert computed <= 6 * (NEW + 17)
        assert server.metric("baton_tier_loaded_tokens_total") >= 3 * FIRST

        server.http.post("/flush_cache").raise_for_status()
        assert computed_for(chats) == (warm, sum(map(len, chats)))

"""A prefix is computed once, by real pipelines behind two routers, with default flags."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.harness.checkpoints import edit_config, random_prompt
from benchmarks.harness.families import WRITERS
from benchmarks.harness.named import named_cluster
from tests.support.streams import bits

CASES = {
    "dense": ("llama", "--prefill-replicas 3 --prefill-pp 1 --decode-replicas 2"),
    "hybrid": ("qwen3.5", "--prefill-replicas 3 --prefill-pp 1 --decode-replicas 2"),
    "colocated": ("gemma3", "--prefill-replicas 0 --decode-replicas 2 --kv-transport torch"),
}


def counted(router, name):
    return sum(each["counters"].get(name, 0) for each in router.state()["pipelines"])


def answer_together(routers, prompts):
    """Returns the replies, and the share of the prompts' tokens that was computed. The routers take turns."""

    def ask(number):
        return routers[number % len(routers)].complete(prompts[number], 20, return_token_ids=True)

    before = counted(routers[0], "prompt_tokens_computed")
    with ThreadPoolExecutor(len(prompts)) as clients:
        replies = list(clients.map(ask, range(len(prompts))))
    share = (counted(routers[0], "prompt_tokens_computed") - before) / sum(map(len, prompts))
    print(f"{share:.2%} of the prompts' tokens were computed")
    return replies, share


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("family", "layout"), CASES.values(), ids=CASES)
def test_a_prefix_is_computed_once_through_any_router_and_keeps_its_bits(tmp_path, family, layout):
    model = WRITERS[family](tmp_path / "model")
    edit_config(model, max_position_embeddings=16384)
    flags = [*layout.split(), "--max-total-tokens=65536"]
    with named_cluster() as cluster:
        first, second = routers = [cluster.ready_router(model, *flags) for _ in range(2)]

        prompts = [random_prompt(12_000) + random_prompt(100, seed) for seed in range(1, 13)]
        replies, share = answer_together(routers, prompts)
        assert share < 0.13  # 9% is needed
        cached = sum(reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies)
        assert sum(router.metric("baton_prefix_tokens_total") for router in routers) == cached
        waited = max(range(12), key=lambda number: first.trace(replies[number]["id"])["cached_from"]["waited"])
        alone = first.complete(prompts[waited], 20, cache_salt="another tenant")
        assert alone["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        assert bits(alone) == bits(replies[waited])

        chats = [random_prompt(2000, seed) for seed in range(20, 26)]
        replies, _ = answer_together([first], chats)
        answers = [reply["choices"][0]["token_ids"] for reply in replies]
        turns = [chat + answer + random_prompt(40, 30) for chat, answer in zip(chats, answers, strict=True)]
        assert answer_together([second], turns[::-1])[1] < 0.06  # 2% is needed

        # So many at once outweigh the hit, and some go to the decode pipeline that lacks it.
        exported = counted(first, "exported_tokens")
        prompts = [turns[0] + random_prompt(100, seed) for seed in range(40, 64)]
        replies, share = answer_together([second], prompts)
        assert share < 0.09  # 5% is needed
        if "--prefill-replicas 0" in layout:
            assert counted(first, "exported_tokens") > exported
        fetched = max(range(24), key=lambda number: first.trace(replies[number]["id"])["cached_from"]["pipeline"])
        assert bits(first.complete(prompts[fetched], 20, cache_salt="a third")) == bits(replies[fetched])
        first.assert_clean()

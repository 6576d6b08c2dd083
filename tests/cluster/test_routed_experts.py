"""`return_routed_experts` between real pipelines, against the experts that transformers chooses."""

import base64
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.harness.checkpoints import random_prompt
from benchmarks.harness.families import WRITERS
from tests.support.faults import FaultyServer

FLAGS = "--kv-cache-dtype float32 --chunked-prefill-size 16 --local-prefill-tokens 0 --speculative-algorithm ngram"


def chosen_by(model, tokens):
    chosen = {}

    def hook(index):
        return lambda _, inputs: chosen.update({index: inputs[1].sort().values})

    layers = model.model.layers
    mixtures = [(index, layer.mlp.experts) for index, layer in enumerate(layers) if hasattr(layer.mlp, "experts")]
    hooks = [experts.register_forward_pre_hook(hook(index)) for index, experts in mixtures]
    with torch.inference_mode():
        model(torch.tensor([tokens]))
    for each in hooks:
        each.remove()
    dense = torch.zeros_like(next(iter(chosen.values())))
    return torch.stack([chosen.get(index, dense) for index in range(len(layers))], 1).numpy()


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("family", "layout"),
    [("deepseek-v3", "--prefill-pp 2 --decode-pp 3"), ("qwen3-next", "--prefill-tp 1 --decode-tp 2")],
)
def test_each_tokens_experts_come_through_stages_roles_the_cache_and_a_crash(tmp_path, family, layout):
    folder = WRITERS[family](tmp_path / "model")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with FaultyServer(tmp_path, folder, *f"{FLAGS} {layout}".split()) as server, ThreadPoolExecutor(1) as client:

        def generate(prompt, asks=True, **params):
            params = {"max_new_tokens": 40, "temperature": 0, "ignore_eos": True, **params}
            body = {"input_ids": prompt, "sampling_params": params, "return_routed_experts": asks}
            return server.http.post("/generate", json=body, timeout=300).raise_for_status().json()

        def check(prompt, reply):
            routed = np.frombuffer(base64.b64decode(reply["meta_info"]["routed_experts"]), np.int32)
            expected = chosen_by(model, (prompt + reply["output_ids"])[:-1])
            np.testing.assert_array_equal(routed.reshape(expected.shape), expected)

        prompt = random_prompt(100)
        first = generate(prompt, asks=False)
        assert "routed_experts" not in first["meta_info"]
        turn = prompt + first["output_ids"] + random_prompt(30, seed=1)
        check(turn, reply := generate(turn))
        assert reply["meta_info"]["cached_tokens"] == 128

        prompt = random_prompt(10, seed=2) * 5
        for reply in generate(prompt, n=3, temperature=1, seed=0):
            check(prompt, reply)
        check(prompt, generate(prompt, logit_bias={"7": 100}))
        assert server.pipeline("decode-0")["counters"]["accepted_draft_tokens"]

        prompt, process = random_prompt(60, seed=3), server.process_of("decode-0/0")
        server.rules.set("pause", "decode-0/0", at=70)
        pending = client.submit(generate, prompt)
        server.rules.struck("pause")
        process.kill()
        server.rules.clear()
        check(prompt, pending.result())
        server.assert_clean()

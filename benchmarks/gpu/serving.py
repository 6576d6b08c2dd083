"""Whole servers on the first card, through HTTP. A rehearsal's run on the CPU kernels.

Random weights write no real text, so the requests decide how often a drafter's guess is right.
"""

import itertools
import json
import math
import os
import random
import statistics
import string
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from baton.common.checkpoints.config import read_config
from baton.common.checkpoints.files import HEAD, INDEX
from baton.common.checkpoints.tensors import expected_tensors
from baton.common.models.config import ModelConfig
from benchmarks.gpu.card import Sizes, sizes_of
from benchmarks.gpu.jobs import Measurements, Settings
from benchmarks.harness.cluster import Server

END = "<|end|>"
DRAWN_ROWS = 1024

REQUESTS = {
    "plain": {},
    "penalties": {"repetition_penalty": 1.05, "presence_penalty": 0.5},
    "grammar": {"regex": "[a-z ]*"},
    # Two tokens at odds of 4 to 1, so one that is copied from earlier in the text is right 68 times in 100.
    "repeats": {"logit_bias": {"300": 100, "301": 100 - math.log(4)}},
}


def write_model(folder: Path, shape: ModelConfig) -> None:
    """Its logits are all nearly equal. The index comes last, and so shows that the rest is whole."""
    config = {
        "model_type": "llama",
        "dtype": "bfloat16",
        "eos_token_id": 0,
        "vocab_size": shape.vocab_size,
        "hidden_size": shape.hidden_size,
        "intermediate_size": shape.intermediate_size,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "max_position_embeddings": 4096,
    }
    (folder / "config.json").write_text(json.dumps(config))
    _tokenizer(shape.vocab_size).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": END}))

    @cache
    def drawn(*size: int) -> torch.Tensor:
        if len(size) == 1:
            return torch.ones(size, dtype=torch.bfloat16)
        rows = (torch.randn(DRAWN_ROWS, size[1]) * size[1] ** -0.5).bfloat16()
        return rows.repeat(math.ceil(size[0] / DRAWN_ROWS), 1)[: size[0]]

    files = {}
    for name, expected in expected_tensors(read_config(folder)).items():
        tensor, files[name] = drawn(*expected.shape), f"{name}.safetensors"
        save_file({name: tensor / 100 if name == HEAD else tensor}, folder / files[name])
    (folder / INDEX).write_text(json.dumps({"weight_map": files}))


def _tokenizer(vocab_size: int) -> Tokenizer:
    """Every byte, and then short words, which a grammar's mask must go through."""
    letters = (itertools.product(string.ascii_lowercase, repeat=length) for length in itertools.count(2))
    words = map("".join, itertools.chain.from_iterable(letters))
    texts = itertools.chain([END], sorted(pre_tokenizers.ByteLevel.alphabet()), words)
    tokenizer = Tokenizer(models.BPE(dict(zip(texts, range(vocab_size), strict=False)), []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END])
    return tokenizer


def _server(settings: Settings, *, prefill_replicas: int = 0, drafter: str = "none") -> Server:
    sizes = sizes_of(settings)
    if not (settings.scratch / INDEX).exists():
        write_model(settings.scratch, sizes.dense)
    flags = ["--prefill-replicas", prefill_replicas, "--speculative-algorithm", drafter, "--local-prefill-tokens", 0]
    flags += ["--max-running-requests", sizes.streams, "--max-total-tokens", sizes.streams * sizes.context + 4096]
    flags += ["--device", "cpu"] if settings.is_rehearsal else ["--device", "cuda", "--kernels", "triton"]
    first_card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    environment = {"CUDA_VISIBLE_DEVICES": first_card, "TRITON_INTERPRET": "0", "HF_HUB_OFFLINE": "1"}
    return Server(settings.scratch, *flags, env=environment)


def _complete(server: Server, sizes: Sizes, prompt_tokens: int, tokens: int, fields: dict) -> int:
    """Returns the answer's length. The prompt is new, so no cache has it."""
    prompt = random.choices(range(1, sizes.dense.vocab_size), k=prompt_tokens)
    return server.complete(prompt, tokens, temperature=1, logprobs=None, **fields)["usage"]["completion_tokens"]


def token_seconds(server: Server, sizes: Sizes, streams: int, fields: dict) -> float:
    """For each token of one stream, after a short round that warms up."""
    with ThreadPoolExecutor(streams) as pool:
        for tokens in sizes.short, sizes.answer:
            began = time.perf_counter()
            lengths = list(pool.map(partial(_complete, server, sizes, 2, tokens), [fields] * streams))
            seconds = time.perf_counter() - began
    return seconds / statistics.mean(lengths)


def prompt_seconds(server: Server, sizes: Sizes) -> float:
    times = []
    for _ in range(sizes.repeats):
        began = time.perf_counter()
        _complete(server, sizes, sizes.chunk, 1, {})
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def _streams(server: Server, sizes: Sizes, kinds: list[str], prefix: str = "") -> Measurements:
    for kind, (name, streams) in itertools.product(kinds, [("one", 1), ("many", sizes.streams)]):
        yield f"{prefix}{kind} {name}", partial(token_seconds, server, sizes, streams, REQUESTS[kind])


def plain(settings: Settings) -> Measurements:
    with _server(settings) as server:
        yield "prompt", partial(prompt_seconds, server, sizes_of(settings))
        yield from _streams(server, sizes_of(settings), list(REQUESTS))


def speculating(settings: Settings) -> Measurements:
    with _server(settings, drafter="ngram") as server:
        yield from _streams(server, sizes_of(settings), ["plain", "repeats"], "drafted ")


def both_roles(settings: Settings) -> Measurements:
    with _server(settings, prefill_replicas=1) as server:
        yield "handed prompt", partial(prompt_seconds, server, sizes_of(settings))

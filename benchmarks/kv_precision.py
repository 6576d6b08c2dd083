"""How far a real model's logprobs, served by a real cluster, lie from transformers' in float32, for each KV dtype.

python -m benchmarks.kv_precision [MODEL ...]
"""

import argparse
import functools
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoTokenizer

from baton.common.checkpoints.source import locate
from baton.common.errors import UserError
from benchmarks.harness.checkpoints import Oracle
from benchmarks.harness.cluster import ROOT, Server

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
KV_DTYPES = ["float32", "float16", "bfloat16", "fp8", "fp8_e5m2"]
QUESTIONS = [
    "Explain how a relay race works.",
    "Write a Python function that merges two sorted lists.",
    "What is 17 times 23? Show your steps.",
    "Summarise this text.\n\n" + " ".join((ROOT / "LICENSE").read_text().split()[:500]),
]
FLAGS = ["--cpu-arithmetic", "float32", "--local-prefill-tokens", 0]
NEW_TOKENS = 48
TOLERANCE = 1e-3

Distributions = Callable[[tuple[int, ...]], Tensor]


def chat_prompts(folder: Path) -> list[list[int]]:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    return [tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False) for chat in chats]


def compare(server: Server, prompts: list[list[int]], distributions: Distributions) -> tuple[list[Tensor], int]:
    """Each logprob less the oracle's, by prompt, and how many generated tokens the oracle also chooses."""
    errors, agreed = [], 0
    for prompt in prompts:
        choice = server.complete(prompt, NEW_TOKENS, echo=True, return_token_ids=True)["choices"][0]
        tokens = torch.tensor(prompt + choice["token_ids"])
        rows = distributions(tuple(tokens[:-1].tolist()))
        expected = rows.gather(1, tokens[1:, None])[:, 0]
        errors.append(torch.tensor(choice["logprobs"]["token_logprobs"][1:]) - expected)
        agreed += int((rows.argmax(1) == tokens[1:])[-NEW_TOKENS:].sum())
    return errors, agreed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS, metavar="MODEL", help="hub ids or folders")
    parser.add_argument("--kv", nargs="+", default=KV_DTYPES, choices=KV_DTYPES, help="(default: all)")
    arguments = parser.parse_args()
    missed = []
    print("| Model | KV | Logprobs | Largest error | Mean error | Same greedy token | Perplexity |")
    print("|---|---|---|---|---|---|---|")
    for model in arguments.models:
        folder = locate(model)
        prompts = chat_prompts(folder)
        distributions = functools.lru_cache(len(prompts))(Oracle(folder).distributions)
        for dtype in arguments.kv:
            with Server(folder, *FLAGS, "--kv-cache-dtype", dtype) as server:
                differences, agreed = compare(server, prompts, distributions)
            errors = torch.cat(differences).abs()
            # Of the prompts alone. The answers are the server's own choice, which would flatter it.
            perplexity = torch.cat([each[:-NEW_TOKENS] for each in differences]).mean().neg().expm1()
            figures = f"{errors.max():.1e} | {errors.mean():.1e} | {agreed} of {len(prompts) * NEW_TOKENS}"
            print(f"| {Path(model).name} | {dtype} | {len(errors)} | {figures} | {perplexity:+.2%} |", flush=True)
            if dtype == "float32" and not errors.max() <= TOLERANCE:
                missed.append(model)
    if missed:
        sys.exit(f"With float32 KV, {' and '.join(missed)} missed the tolerance of {TOLERANCE}.")


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(str(error))

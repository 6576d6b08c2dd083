"""A real mixture of experts on real servers: against transformers, and against its own bits in another layout.

python -m benchmarks.experts_served [MODEL]
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from transformers import AutoTokenizer

from baton.common.checkpoints.source import locate
from benchmarks.experts import MIXTURE
from benchmarks.harness.checkpoints import Oracle
from benchmarks.harness.cluster import Server

FLAGS = "--kernels native --kv-cache-dtype float32 --local-prefill-tokens 0 --context-length 1024"
FLAGS += " --max-total-tokens 2048 --max-running-requests 4"
FIRST = "--prefill-pp 2 --decode-pp 1 --chunked-prefill-size 256"
SECOND = "--prefill-pp 1 --decode-pp 2 --chunked-prefill-size 37 --page-size 32"
QUESTIONS = [
    "What is the capital of France?",
    "Explain how a relay race works.",
    "Write a Python function that merges two sorted lists.",
]
NEW_TOKENS = 32
TOLERANCE = 1e-3


def chat_of(question):
    return [{"role": "user", "content": question}]


def answer(server, prompt):
    """The new tokens, and the logprobs of all tokens but the first."""
    (choice,) = server.complete(prompt, NEW_TOKENS, echo=True, return_token_ids=True)["choices"]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"][1:]


def chats(server):
    body = {"model": server.model, "messages": chat_of(QUESTIONS[0]), "temperature": 0, "max_tokens": NEW_TOKENS}
    reply = server.http.post("/v1/chat/completions", json=body).raise_for_status().json()
    text = reply["choices"][0]["message"]["content"]
    print(f"{QUESTIONS[0]} {text!r}")
    return "Paris" in text and {chunk["computed_by"] for chunk in server.trace(reply["id"])["chunks"]} == {"prefill-0"}


def survives_a_kill(server, prompt, tokens, logprobs):
    stage = server.process_of("decode-0/1")
    events = server.stream(prompt, NEW_TOKENS, return_token_ids=True)
    first = next(events)
    stage.kill()
    choices = [event["choices"][0] for event in (first, *events)]
    same_tokens = [token for choice in choices for token in choice["token_ids"]] == tokens
    streamed = [value for choice in choices for value in choice["logprobs"]["token_logprobs"]]
    return same_tokens and streamed == logprobs[-NEW_TOKENS:] and server.trace(first["id"])["attempts"] > 1


def errors_against(oracle, prompts, answers):
    """The oracle reads the server's own tokens, so that a near tie cannot send the two apart."""
    for prompt, (tokens, logprobs) in zip(prompts, answers, strict=True):
        text = prompt + tokens
        rows = oracle.distributions(text[:-1])
        yield (torch.tensor(logprobs) - rows[range(len(rows)), text[1:]]).abs()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default=MIXTURE, help="a hub id or a folder")
    folder = locate(parser.parse_args().model)
    template = AutoTokenizer.from_pretrained(folder).apply_chat_template
    prompts = [template(chat_of(question), add_generation_prompt=True, return_dict=False) for question in QUESTIONS]
    results = []

    def check(claim, holds):
        results.append(holds)
        print(f"{claim}: {'met' if holds else 'MISSED'}", flush=True)

    with Server(folder, *FLAGS.split(), *FIRST.split()) as server:
        check("A chat through prefill, transfer and decode", chats(server))
        answers = [answer(server, prompt) for prompt in prompts]
    with Server(folder, *FLAGS.split(), *SECOND.split()) as server, ThreadPoolExecutor(len(prompts)) as clients:
        together = list(clients.map(lambda prompt: answer(server, prompt), prompts))
        check("The same bits with other stages, chunks, pages and batch mates", together == answers)
        check("The same bits after a killed decode stage", survives_a_kill(server, prompts[1], *answers[1]))
        server.assert_clean()
    errors = torch.cat(list(errors_against(Oracle(folder), prompts, answers)))
    summary = f"largest error {errors.max():.1e}, mean {errors.mean():.1e}, limit {TOLERANCE}"
    check(f"{len(errors)} logprobs against transformers, {summary}", errors.max() <= TOLERANCE)
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())

"""Scores three small local tasks with lm-eval, through Baton and through its own `hf` backend, and compares them.

Needs `pip install 'lm-eval[api]' accelerate`, and a server started with `--kv-cache-dtype float32`:

    python benchmarks/clients/lm_eval_parity.py http://127.0.0.1:8000
"""

import argparse
import json
import sys
import urllib.request

import datasets
import lm_eval
from transformers import AutoTokenizer

TOLERANCE = 1e-3
CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Iceland": "Reykjavík",
    "Kenya": "Nairobi",
    "Colombia": "Bogotá",
    "Malaysia": "Kuala Lumpur",
    "Canada": "Ottawa",
    "Argentina": "Buenos Aires",
}


def task(name: str, rows: list[dict[str, object]], **fields: object) -> dict[str, object]:
    def load(**_: object) -> dict[str, datasets.Dataset]:
        return {"test": datasets.Dataset.from_list(rows)}

    return {"task": name, "custom_dataset": load, "test_split": "test", **fields}


def tasks() -> list[dict[str, object]]:
    cities = list(CAPITALS.values())
    rows = [{"country": country, "city": city, "place": cities.index(city)} for country, city in CAPITALS.items()]
    question = "Question: What is the capital of {{country}}?\nAnswer:"
    facts = [f"In {year} she flew to {city}." for year, city in enumerate(cities * 14, 1900)]
    return [
        task("choose", rows, output_type="multiple_choice", doc_to_text=question, doc_to_target="place")
        | {"doc_to_choice": cities, "metric_list": [{"metric": "acc"}]},
        task("write", rows, output_type="generate_until", doc_to_text=question, doc_to_target="city")
        | {"generation_kwargs": {"until": [".", "\n", "?", "!", "Question"], "max_gen_toks": 16, "do_sample": False}},
        task("read", [{"text": " ".join(facts[:count])} for count in (1, 10, len(facts))])
        | {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
    ]


def answers(backend: str, arguments: dict[str, object]) -> dict[str, list[tuple]]:
    """For each task, every request's arguments and the backend's answer."""
    samples = lm_eval.simple_evaluate(backend, arguments, tasks(), batch_size=4, device="cpu", bootstrap_iters=0)
    return {
        name: [pair for row in rows for pair in zip(row["arguments"], (r[0] for r in row["resps"]), strict=True)]
        for name, rows in samples["samples"].items()
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    url = parser.parse_args().url
    with urllib.request.urlopen(f"{url}/v1/models") as reply:
        model = json.load(reply)["data"][0]["root"]
    tokenizer = AutoTokenizer.from_pretrained(model)
    ours = answers("local-completions", {"model": model, "base_url": f"{url}/v1/completions", "max_retries": 1})
    theirs = answers("hf", {"pretrained": model, "dtype": "float32"})

    good = True
    for name, pairs in ours.items():
        worst, different = 0.0, 0
        for (arguments, got), (_, expected) in zip(pairs, theirs[name], strict=True):
            if name == "write":
                different += got != expected
                continue
            if name == "choose":
                different += got[1] != expected[1]  # whether the continuation is the greedy one
                got, expected = got[0], expected[0]
            worst = max(worst, abs(got - expected) / len(tokenizer.encode(arguments[-1], add_special_tokens=False)))
        scores = "" if name == "write" else f", log-likelihoods within {worst:.1e} per token"
        print(f"{name}: {len(pairs)} requests, {different} differ{scores}")
        good &= worst <= TOLERANCE and not different
    return 0 if good else 1


if __name__ == "__main__":
    sys.exit(main())

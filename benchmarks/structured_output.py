"""What structured output costs: streams with a JSON schema beside streams without, and grammars ten times as large.

python -m benchmarks.structured_output speed
python -m benchmarks.structured_output sizes
"""

import argparse
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import httpx
import numpy as np
import psutil

from baton.common.checkpoints.config import read_config
from baton.common.grammar.pool import GrammarPool
from baton.common.grammar.protocol import Vocabulary
from baton.router.grammars import grammar
from baton.router.grammars.reply_grammar import forcing_grammar
from baton.router.intake.params import Constraint
from baton.router.parsing.tools import Function
from benchmarks import servers

STREAMS = 16
TOKENS = 64
MASKS = 200

Schema = dict[str, Any]


def record(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties)}


def people(key: str = "people") -> Schema:
    """So many that no answer ends before `TOKENS`."""
    person = record(
        name={"type": "string"},
        age={"type": "integer", "minimum": 0, "maximum": 120},
        city={"type": "string", "maxLength": 40},
        role={"enum": ["runner", "coach", "judge"]},
        active={"type": "boolean"},
    )
    return record(**{key: {"type": "array", "items": person, "minItems": 20}})


def tokens_per_second(http: httpx.Client, fields_of: Callable[[int], dict[str, Any]]) -> float:
    def stream(number: int) -> None:
        prompt = f"The people of relay team {number}, as JSON:\n"
        body = {"prompt": prompt, "max_tokens": TOKENS, "seed": number, "stream": True, **fields_of(number)}
        reply = http.post("/v1/completions", json=body).raise_for_status()
        assert reply.text.count('data: {"id"') == TOKENS, reply.text[-300:]

    began = time.perf_counter()
    with ThreadPoolExecutor(STREAMS) as threads:
        list(threads.map(stream, range(STREAMS)))
    return STREAMS * TOKENS / (time.perf_counter() - began)


def speed(folder: Path, rounds: int) -> None:
    cases: dict[str, Callable[[int], dict[str, Any]]] = {
        "no schema": lambda _: {"ignore_eos": True},
        "one schema": lambda _: {"guided_json": people()},
        "a new schema for each stream": lambda _: {"guided_json": people(f"team_{random.getrandbits(30)}")},
    }
    rates: dict[str, list[float]] = {name: [] for name in cases}
    with (
        servers.serving(servers.baton(str(folder))) as server,
        httpx.Client(base_url=server.url, timeout=600, trust_env=False) as http,
    ):
        tokens_per_second(http, cases["one schema"])  # starts the workers, and caches the prompts
        for _ in range(rounds):
            for name, fields_of in cases.items():
                rates[name].append(tokens_per_second(http, fields_of))
    for name, own in rates.items():
        ratios = [rate / plain for rate, plain in zip(own, rates["no schema"], strict=True)]
        print(f"{name}: {median(own):.0f} tokens/s, {median(ratios):.0%} ({min(ratios):.0%} to {max(ratios):.0%})")


def _schema(schema: Schema) -> Constraint:
    return grammar.from_schema(schema, "schema")


def _strings(count: int) -> Schema:
    return {f"field_{number}": {"type": "string", "maxLength": 12} for number in range(count)}


def _chain(count: int) -> Constraint:
    links = {f"d{number}": record(next={"$ref": f"#/$defs/d{number + 1}"}) for number in range(count)}
    return _schema({"$ref": "#/$defs/d0", "$defs": links | {f"d{count}": {"type": "null"}}})


def _tools(count: int) -> Constraint:
    functions = [Function(f"tool_{number}", parameters=record(**_strings(4))) for number in range(count)]
    return forcing_grammar(functions, named=False, parallel=True)


SIZES: dict[str, tuple[int, Callable[[int], Constraint]]] = {
    "required properties": (20, lambda count: _schema(record(**_strings(count)))),
    "optional properties": (20, lambda count: _schema({"type": "object", "properties": _strings(count)})),
    "chained definitions": (10, _chain),
    "choices": (100, lambda count: grammar.from_choice([f"choice {n * 7919}" for n in range(count)], "choice")),
    "forced tools": (10, _tools),
    "maxLength": (200, lambda count: _schema({"type": "string", "minLength": count // 2, "maxLength": count})),
    "maxItems": (20, lambda count: _schema({"type": "array", "items": {"type": "integer"}, "maxItems": count})),
    "groups in a regex": (10, lambda count: grammar.from_regex(r"([A-Z][a-z]{1,8}|\d{2,4})[ -]" * count, "regex")),
}


def measure_size(vocabulary: Vocabulary, make: Callable[[int], Constraint], size: int) -> str:
    """Follows a seeded path of allowed tokens through a new pool."""
    pool = GrammarPool(lambda: vocabulary)
    pool.open(grammar.from_regex("warm|up", "regex").source).mask.result()
    workers = psutil.Process().children()[-1].children
    before = sum(worker.memory_full_info().uss for worker in workers())

    began = time.process_time()
    source = make(size).source
    router_seconds = time.process_time() - began
    cursor, rng, seconds = pool.open(source), random.Random(0), []
    for _ in range(MASKS):
        bits = np.frombuffer(cursor.mask.result().bits, np.uint8)
        seconds.append(cursor.last_seconds)
        allowed = np.flatnonzero(np.unpackbits(bits, bitorder="little"))
        if not len(allowed):
            break
        pool.advance(cursor, int(rng.choice(allowed)))
    grown = sum(worker.memory_full_info().uss for worker in workers()) - before
    pool.stop()
    return (
        f"{size}: text {router_seconds * 1e3:.1f} ms, compile {seconds[0] * 1e3:.1f} ms, "
        f"mask {np.mean(seconds[1:]) * 1e3:.2f} ms, {grown / 2**20:.1f} MiB, tier {cursor.tier}"
    )


def sizes(folder: Path) -> None:
    vocabulary = Vocabulary((folder / "tokenizer.json").read_bytes(), read_config(folder).vocab_size)
    for name, (usual, make) in SIZES.items():
        print(name, *(measure_size(vocabulary, make, size) for size in (usual, 10 * usual)), sep="\n  ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["speed", "sizes"])
    parser.add_argument("--model", default=servers.DEFAULT_MODEL, help="hub id or folder")
    parser.add_argument("--rounds", type=int, default=5, help="of each case, in turn")
    arguments = parser.parse_args()
    folder = servers.model_folder(arguments.model)
    print(servers.machine())
    if arguments.what == "speed":
        speed(folder, arguments.rounds)
    else:
        sizes(folder)


if __name__ == "__main__":
    main()

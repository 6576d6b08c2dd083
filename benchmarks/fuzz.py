"""Fuzzes one of Baton's own parsers with atheris, which `pip install atheris` provides.

    python -m benchmarks.fuzz body --seconds 600 --corpus /tmp/corpus

The corpus is kept, so a later run goes on from it. An input that breaks a check is saved beside it as NAME-crash-...;
add it to the parser's examples in benchmarks/harness/parsers.py, which the tests run.
"""

import argparse
from pathlib import Path

_INSTRUMENTED = [
    "baton.common.checkpoints.files",
    "baton.router.front.body",
    "baton.router.front.protobuf_input",
    "baton.router.intake.json_input",
    "baton.router.parsing.channels",
    "baton.router.parsing.text",
    "baton.router.parsing.tool_calls",
]


def main() -> None:
    import atheris

    with atheris.instrument_imports(include=_INSTRUMENTED):
        from benchmarks.harness.parsers import PARSERS

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parser", choices=PARSERS)
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--corpus", type=Path, required=True, help="a folder")
    args = parser.parse_args()

    check, examples = PARSERS[args.parser]
    corpus = args.corpus / args.parser
    corpus.mkdir(parents=True, exist_ok=True)
    for number, example in enumerate(examples):
        (corpus / f"example-{number}").write_bytes(example)
    flags = [f"-max_total_time={args.seconds}", f"-artifact_prefix={corpus}-", "-max_len=2048", "-print_final_stats=1"]
    atheris.Setup(["fuzz", str(corpus), *flags], check)
    atheris.Fuzz()


if __name__ == "__main__":
    main()

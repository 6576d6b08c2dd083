"""How far real models' logprobs lie from transformers' in float32, under each arithmetic of the native kernels.

python -m benchmarks.arithmetic [MODEL ...] [--quantize FORMAT]

It runs one stage in this process. It fails unless the default flags have at most a tenth of the mean error of
transformers in bfloat16, and a quarter of its largest. It gives transformers dequantized weights.
"""

import argparse
import inspect
import math
import sys
import tempfile
import textwrap
from pathlib import Path
from pydoc_data.topics import topics

import torch
import xxhash
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from baton.common.checkpoints.pinned import PinnedCheckpoint, pin_checkpoint
from baton.common.checkpoints.source import locate
from baton.common.errors import UserError
from baton.common.messages import Extent, Work
from baton.common.options import Options
from baton.common.plan.memory import plan_pipeline
from baton.common.plan.resolve import resolve
from baton.common.stage.load import load_model
from benchmarks.harness.cluster import ROOT
from benchmarks.harness.quantized import write_quantized

MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
]
SETTINGS = {
    "default": Options(),
    "float32": Options(cpu_arithmetic="float32"),
    "float32-kv": Options(kv_cache_dtype="float32"),
}
TEXTS = [  # prose, legal text and code, of which each installation has a copy
    " ".join(topics["objects"].split()),
    " ".join((ROOT / "LICENSE").read_text().split()),
    inspect.getsource(textwrap.dedent) + inspect.getsource(textwrap.indent),
]
MEAN_SHARE, LARGEST_SHARE = 1 / 10, 1 / 4  # of the errors of transformers in bfloat16


@torch.inference_mode()
def reference_logprobs(folder: Path, prompts: list[list[int]], dtype: torch.dtype, cache: Path) -> Tensor:
    """Of every token but each prompt's first."""
    saved = cache / f"{xxhash.xxh3_64_hexdigest(repr((folder.resolve(), prompts, dtype)).encode())}.pt"
    if not saved.exists():
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        rows = []
        for prompt in prompts:
            logits = model(torch.tensor([prompt[:-1]]), use_cache=False).logits[0]
            rows.append(logits.float().log_softmax(-1)[range(len(logits)), prompt[1:]])
        torch.save(torch.cat(rows), saved)
    logprobs: Tensor = torch.load(saved)
    return logprobs


def own_logprobs(checkpoint: PinnedCheckpoint, given: Options, prompts: list[list[int]]) -> Tensor:
    longest = math.ceil(max(map(len, prompts)) / given.page_size) * given.page_size
    sizes = {"max_total_tokens": longest, "chunked_prefill_size": longest, "context_length": longest}
    options = resolve(given.model_copy(update=sizes | {"kernels": "native"}), checkpoint.config, gpus=0)
    plan = plan_pipeline(checkpoint.config, options, "decode", 1 << 40)
    runner = load_model(checkpoint, options, plan, 0, threads=torch.get_num_threads())
    values = []
    for request, prompt in enumerate(prompts):
        works = [
            Work(
                request,
                0,
                prompt[:-1],
                (Extent(0, 0, plan.tokens, list(range(plan.pages))),),
                targets=tuple(prompt[1:]),
            )
        ]
        runner.extend_tables(works)
        values += [logprob.value for logprob in runner.forward(works, None).prompt_logprobs[0]]
        runner.end(request)
    return torch.tensor(values)


def report(model: str, settings: str, errors: Tensor) -> tuple[float, float]:
    """Prints a row of the table, and returns its mean and largest error."""
    mean, largest = errors.abs().mean().item(), errors.abs().max().item()
    print(f"| {Path(model).name} | {settings} | {len(errors)} | {mean:.1e} | {largest:.1e} |", flush=True)
    return mean, largest


def main(scratch: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS, metavar="MODEL", help="hub ids or folders")
    parser.add_argument("--settings", nargs="+", default=list(SETTINGS), choices=SETTINGS, help="(default: all)")
    parser.add_argument("--quantize", metavar="FORMAT", help="round each model to this format first, such as awq")
    parser.add_argument("--group", type=int, default=64, help="the inputs that share a scale in it (default: 64)")
    parser.add_argument("--tokens", type=int, default=192, help="of each of the three texts (default: 192)")
    parser.add_argument("--cache", type=Path, default=scratch, help="a folder that keeps transformers' results")
    arguments = parser.parse_args()
    if arguments.tokens < 2:
        parser.error("--tokens must be at least 2")
    arguments.cache.mkdir(parents=True, exist_ok=True)
    missed = []
    print("| Model | Settings | Logprobs | Mean error | Largest error |\n|---|---|---|---|---|")
    for model in arguments.models:
        folder = locate(model)
        tokenizer = AutoTokenizer.from_pretrained(folder)
        prompts = [tokenizer.encode(text)[: arguments.tokens] for text in TEXTS]
        plain = folder
        if arguments.quantize:
            source, copies = folder, arguments.cache / f"{Path(model).name}-{arguments.quantize}-{arguments.group}"
            folder = write_quantized(source, copies / "quantized", arguments.quantize, arguments.group)
            plain = write_quantized(source, copies / "plain", arguments.quantize, arguments.group, dequantized=True)
        expected = reference_logprobs(plain, prompts, torch.float32, arguments.cache)
        rounded = reference_logprobs(plain, prompts, torch.bfloat16, arguments.cache)
        usual_mean, usual_largest = report(model, "transformers in bfloat16", rounded - expected)
        checkpoint = pin_checkpoint(str(folder))
        for name in arguments.settings:
            mean, largest = report(model, name, own_logprobs(checkpoint, SETTINGS[name], prompts) - expected)
            if name == "default" and not (mean <= MEAN_SHARE * usual_mean and largest <= LARGEST_SHARE * usual_largest):
                missed.append(model)
    if missed:
        sys.exit(f"The default flags missed the limits on {' and '.join(missed)}.")


if __name__ == "__main__":
    try:
        with tempfile.TemporaryDirectory() as folder:
            main(Path(folder))
    except UserError as error:
        sys.exit(str(error))

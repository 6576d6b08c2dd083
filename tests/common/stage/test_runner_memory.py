"""The plan against a real process's resident memory."""

import json
import math
import subprocess
import sys

import pytest

from baton.common.checkpoints.config import read_config
from baton.common.models.shard import model_shard
from baton.common.plan.memory import CPU_POOL_TOKENS
from benchmarks.harness.checkpoints import write_checkpoint
from benchmarks.harness.quantized import write_quantized
from tests.support.pipelines import CPU_KERNELS, LocalPipeline
from tests.support.shapes import write_shape

MIB = 1 << 20
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# One shard, started through the calls that the launcher makes, with a loader that may leave garbage behind.
STAGE = """
import gc, json, os, sys
from pathlib import Path
import baton.common.grammar.tiers, baton.common.stage.load, baton.decode.sampling.sampler
from baton.common.checkpoints.pinned import pin_checkpoint
from baton.common.options import Options
from baton.common.plan.memory import plan_pipeline, share_bytes
from baton.common.plan.resolve import resolve
from baton.common.runtime.actor import Assignment
from baton.common.transfer.credentials import Credentials
from baton.decode.actor import DecodeActor

def memory():
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return {name: int(fields[key].split()[0]) << 10 for name, key in [("now", "VmRSS"), ("peak", "VmHWM")]}

def litter():
    cycle = [bytearray(b"x") * 10_000 for _ in range(int(sys.argv[3]) // 10_000)]
    cycle.append(cycle)
    return bytearray(10_000)  # above the garbage, so that the heap cannot simply shrink

class Actor(DecodeActor):
    def make_model(self, *arguments):
        report["start"] = memory()
        model = super().make_model(*arguments)
        self.pin = litter()
        report["loaded"] = memory()
        return model

def plan():
    return plan_pipeline(config, options, "decode", share_bytes(actor.host("127.0.0.1").device_bytes, options, 2))

gc.disable()
checkpoint = pin_checkpoint(sys.argv[1])
report, config = {}, checkpoint.config
options = resolve(Options(kernels=sys.argv[2], decode_pp=2, max_running_requests=32), config, gpus=0)
actor = Actor(Assignment("decode-0", 1, config, options, Credentials("secret"), "warning"), checkpoint)
# A share that holds less than the default pool, so that the pool's size does depend on the budget.
both_shares = (2600 << 20) + 2 * baton.common.grammar.tiers.pool_bytes(config.vocab_size)
options = options.model_copy(update={"mem_fraction_static": both_shares / actor.host("127.0.0.1").device_bytes})
actor.load(plan(), 1, None, None, Path(f"/proc/self/fd/{os.memfd_create('weights')}"))
report["ready"] = memory()
pin = litter()
shard = actor.plan.shards[1]
report |= {"plan": vars(shard) | {"pages": None}, "step": shard.step_bytes, "blocks": len(actor.model.pages.memory)}
print(json.dumps(report | {"next_blocks": plan().pages, "transformers": "transformers" in sys.modules}), flush=True)
os._exit(0)
"""


@pytest.fixture(scope="module")
def hollow(tmp_path_factory):
    """A 300 MB checkpoint of zeros, in a sparse file."""
    sizes = {"num_hidden_layers": 40, "vocab_size": 16384, "max_position_embeddings": 2048}
    folder = write_shape(tmp_path_factory.mktemp("hollow"), "smollm2-135m", **sizes)
    config = read_config(folder)
    parameters = model_shard(config, (0, config.layers)).parameters.values()
    shapes = {tensor.name: tensor.shape for parameter in parameters for tensor in parameter.tensors()}
    entries, end = {}, 0
    for name, shape in shapes.items():
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    header = json.dumps(entries).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + end)
    return folder


def start_stage(folder, kernels, garbage=0):
    command = [sys.executable, "-c", STAGE, str(folder), kernels, str(garbage)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


@pytest.fixture(scope="module")
def clean_start(hollow):
    reports = {}
    return lambda kernels: reports.get(kernels) or reports.setdefault(kernels, start_stage(hollow, kernels))


@linux_only
@pytest.mark.parametrize("kernels", CPU_KERNELS)
def test_loading_needs_a_stages_own_weights_and_two_tensors(clean_start, kernels):
    report = clean_start(kernels)
    growth, largest = report["loaded"]["peak"] - report["start"]["now"], 16384 * 576 * 2
    assert report["plan"]["weight_bytes"] * 0.9 < growth < report["plan"]["weight_bytes"] + 2 * largest
    assert not report["transformers"]


@linux_only
def test_the_worst_step_stays_within_its_terms_without_the_margin(clean_start):
    """On the reference kernels, which need the most scratch."""
    report = clean_start("reference")
    assert report["ready"]["peak"] - report["loaded"]["now"] < report["plan"]["pool_bytes"] + report["step"]


@linux_only
@pytest.mark.parametrize("kernels", CPU_KERNELS)
def test_the_pool_is_resident_when_a_stage_is_ready(clean_start, kernels):
    report = clean_start(kernels)
    assert report["plan"]["pool_bytes"] > 80 * MIB
    assert report["ready"]["now"] - report["loaded"]["now"] > report["plan"]["pool_bytes"] - 20 * MIB


@linux_only
def test_fault_pool_too_small_loader_garbage_neither_shrinks_the_pool_nor_stays_resident(hollow, clean_start):
    clean, littered = clean_start("reference"), start_stage(hollow, "reference", garbage=300_000_000)
    assert littered["loaded"]["now"] > clean["loaded"]["now"] + 250 * MIB
    # The second plan was made with garbage resident, as a replacement's would be.
    assert littered["blocks"] == littered["next_blocks"] == clean["blocks"] < CPU_POOL_TOKENS // 16
    assert littered["ready"]["now"] < clean["ready"]["now"] + 30 * MIB


@pytest.mark.parametrize("kernels", CPU_KERNELS)
@pytest.mark.parametrize(("awq", "tied", "pp", "tp"), [(False, True, 1, 1), (False, False, 2, 4), (True, True, 2, 2)])
def test_the_plan_counts_the_bytes_that_are_loaded(tmp_path, kernels, awq, tied, pp, tp):
    folder = write_checkpoint(tmp_path / "dense", "qwen3", attention_bias=True, tie_word_embeddings=tied)
    folder = write_quantized(folder, tmp_path / "awq", "awq", 64) if awq else folder
    pipeline = LocalPipeline(folder, pp=pp, tp=tp, kernels=kernels, context_length=16, kv_cache_dtype="float16")
    for runner, shard in zip(pipeline.runners, pipeline.plan.shards, strict=True):
        loaded = sum(weight.nbytes for weight in runner.weights.by_name.values())
        assert 0.9 * shard.weight_bytes < loaded <= shard.weight_bytes
        assert runner.pages.memory.nbytes == shard.pool_bytes

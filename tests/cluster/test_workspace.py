import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from baton.common.checkpoints.config import read_config
from baton.common.options import Options
from baton.common.plan.memory import plan_pipeline
from baton.common.plan.resolve import resolve
from benchmarks.harness.checkpoints import random_prompt, write_checkpoint
from benchmarks.harness.cluster import Server

# A real vocabulary on a tiny model: the logits of one whole prompt would take 200 MB.
SHAPE = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 49_152}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
SETTINGS = {"chunked_prefill_size": 1024, "max_total_tokens": 32_768, "max_running_requests": 32}


def memory(pid, field):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10


def test_fault_workspace_exhausted(tmp_path):
    config = read_config(write_checkpoint(tmp_path, **SHAPE, **HEADS))
    options = resolve(Options(**SETTINGS), config, gpus=0)
    flags = [f"--{name}={value}" for name, value in SETTINGS.items()]
    with Server(tmp_path, *flags, "--device", "cpu") as server, ThreadPoolExecutor(480) as clients:
        pipelines = server.state()["pipelines"]
        at_rest = {stage["pid"]: memory(stage["pid"], "VmRSS") for each in pipelines for stage in each["stages"]}

        def ask(number):
            reply = server.complete(random_prompt(1000, seed=number), 2, echo=number % 24 == 0)
            return len(reply["choices"][0]["logprobs"]["token_logprobs"])

        assert list(clients.map(ask, range(480))) == [2 if number % 24 else 1002 for number in range(480)]
        for pipeline in server.assert_clean()["pipelines"]:
            assert (pipeline["epoch"], pipeline["counters"].get("steps_failed", 0)) == (1, 0)
            plan = plan_pipeline(config, options, pipeline["role"], share_bytes=1 << 40)
            for stage, shard in zip(pipeline["stages"], plan.shards, strict=True):
                peak = memory(stage["pid"], "VmHWM")
                assert peak <= stage["planned_bytes"] == shard.resident_bytes
                # The margin could hide a step that outgrows its own term.
                assert peak - at_rest[stage["pid"]] <= shard.step_bytes + shard.staging_bytes + shard.pool_bytes

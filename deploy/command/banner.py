"""What `baton serve` prints once it is ready."""

import json
import shlex

from rich.console import Console
from rich.table import Table

from baton.common.plan.memory import short_pool_cure
from baton.deploy.config import Config
from baton.kernels.arithmetic import native_is_built
from baton.router.cluster import Cluster


def show_ready(
    console: Console, config: Config, cluster: Cluster, url: str, grpc_address: str | None, seconds: float
) -> None:
    options = cluster.options
    table = Table("pipeline", "layers of each stage", "TP", "host", "kernels", "KV pool", box=None)
    for info in cluster.pipeline_infos.values():
        layers = [stage["layers"] for stage in info.stages if stage["rank"] == 0]
        table.add_row(
            info.id,
            " ".join(f"[{first},{end})" for first, end in layers),
            str(options.tp(info.role)),
            " ".join(dict.fromkeys(stage["host"] for stage in info.stages)),
            info.kernels,
            f"{info.pool_tokens:,} tokens",
        )
    console.print(table)
    names = {stage["instruction_set"] for each in cluster.pipeline_infos.values() for stage in each.stages} - {None}
    if names:
        console.print(f"The native kernels use {' and '.join(sorted(names))} instructions.")
    if config.kernels == "auto" and any("reference" in str(each.kernels) for each in cluster.pipeline_infos.values()):
        console.print(f"The slower reference kernels run. {_why_reference(options.device)}")
    if options.device == "cuda" and options.prefill_replicas and options.kv_transport == "zmq":
        console.print("KV passes through host memory, which is slow. If GPUs are shared, try --prefill-replicas 0.")
    if cluster.pool_tokens < cluster.context_length:
        console.print(
            f"The KV pool holds {cluster.pool_tokens:,} tokens, less than the context of {cluster.context_length:,}: "
            f"longer requests are refused. For a larger pool, {short_pool_cure(options)}."
        )
    if grpc_address:
        console.print(f"The gRPC API is at {grpc_address}")
    body = json.dumps(
        {"model": config.served_name, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 64}
    )
    key = ""
    if config.api_key:
        name = "$BATON_API_KEY" if len(config.api_key) == 1 else "KEY"
        key = f' -H "Authorization: Bearer {name}"'
    console.print(f"Baton is ready at {url} after {seconds:.1f} s. Try:")
    console.print(f"  curl {url}/v1/chat/completions -H 'Content-Type: application/json'{key} -d {shlex.quote(body)}")


def _why_reference(device: str) -> str:
    if device == "cpu" and not native_is_built():
        return "The native ones are not built: install a C++ compiler and Python's headers, and then Baton again."
    faster = "native" if device == "cpu" else "triton"
    return f"Start with --kernels {faster} to see why."

"""A whole router in a process of its own, in front of scripted pipelines. It needs neither Ray nor weights.

It measures itself, in processor time, so that its figures hold on a busy machine too.
"""

import argparse
import asyncio
import gc
import os
import secrets
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import uvicorn
import uvloop

from baton.common import messages as m
from baton.common.errors import UserError
from baton.common.options import ResolvedOptions
from baton.common.transfer.control import ControlClient
from baton.common.transfer.credentials import Credentials
from baton.deploy.command.logs import start_logging
from baton.deploy.config import Config
from baton.router.cluster import Cluster
from baton.router.collector import collect_as_memory_grows
from baton.router.front.app import create_app
from baton.router.front.connection import http_config
from baton.router.front.grpc_front import start_grpc
from baton.router.generate.service import Service
from baton.router.intake.keys import Keys
from baton.router.membership import Membership, PipelineInfo
from baton.router.ops.routes import add_routes
from benchmarks import servers
from benchmarks.harness.scripted import CHUNK_TOKENS, ROLES, ScriptedPipelines

CONTEXT = 2**17
_SECRET = "BATON_BENCHMARK_SECRET"
_TICK_SECONDS = 0.001


class Reading(msgspec.Struct):
    """Seconds since the reading before. Stalls are 0 unless that one asked for them."""

    processor: float = 0.0  # of all the router's threads
    longest_turn: float = 0.0  # of the event loop: its processor time, and that of collections on other threads
    longest_wait: float = 0.0  # for a turn, by the clock: also for the interpreter lock, and for a core


class _Meter:
    def __init__(self) -> None:
        self._reading = Reading()
        self._began = time.process_time()
        self._ticking: asyncio.TimerHandle | None = None
        self._collection_began = 0.0
        self._collected = 0.0  # seconds, on other threads
        gc.callbacks.append(self._note_collection)

    async def read(self, stalls: bool) -> dict[str, Any]:
        """Watching for stalls takes processor time itself."""
        reading, self._reading = self._reading, Reading()
        now = time.process_time()
        reading.processor, self._began = now - self._began, now
        if self._ticking:
            self._ticking.cancel()
        if stalls:
            self._tick(self._used(), time.perf_counter())
        return msgspec.structs.asdict(reading)

    def _used(self) -> float:
        return time.thread_time() + self._collected

    def _tick(self, used_before: float, before: float) -> None:
        used, now, reading = self._used(), time.perf_counter(), self._reading
        reading.longest_turn = max(reading.longest_turn, used - used_before)
        reading.longest_wait = max(reading.longest_wait, now - before)
        self._ticking = asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick, used, now)

    def _note_collection(self, phase: str, _: object) -> None:
        if phase == "start":
            self._collection_began = time.thread_time()
        elif threading.current_thread() is not threading.main_thread():
            self._collected += time.thread_time() - self._collection_began


@dataclass(frozen=True)
class LoneRouter:
    server: servers.Server
    grpc_address: str
    pipelines: ScriptedPipelines

    def read_meter(self, *, then_watch_stalls: bool = False) -> Reading:
        reply = servers.get(self.server.port, f"/meter?stalls={then_watch_stalls}")
        if reply is None:
            raise UserError("The router does not answer.")
        return msgspec.json.decode(reply, type=Reading)


@contextmanager
def lone_router(folder: Path) -> Iterator[LoneRouter]:
    """Only the tokenizer and the config in `folder` are read."""
    secret = secrets.token_hex()
    with socket.create_server((servers.HOST, 0)) as probe:
        grpc_port = probe.getsockname()[1]
    with closing(ScriptedPipelines(Credentials(secret))) as pipelines:
        command = [sys.executable, "-m", __name__, str(folder), *pipelines.addresses, "--grpc-port", str(grpc_port)]
        with servers.serving(servers.Launch(command, "/ready", {_SECRET: secret})) as server:
            yield LoneRouter(server, f"{servers.HOST}:{grpc_port}", pipelines)


def _cluster(config: Config, addresses: list[str]) -> Cluster:
    options = ResolvedOptions(
        prefill_pp=2,
        chunked_prefill_size=CHUNK_TOKENS,
        context_length=CONTEXT,
        kernels="native",
        dtype="float32",
        kv_cache_dtype="float32",
        device="cpu",
        kv_transport="zmq",
    )
    cluster, infos = Cluster(options, config.max_queued_requests), {}
    for role, address in zip(ROLES, addresses, strict=True):
        name = f"{role}-0"
        layout = m.Layout(name, epoch=1, tp=1, shards=(m.Shard(name, "", (0, 1), (0, 1)),))
        infos[name] = PipelineInfo(name, role, 1, "ready", pool_tokens=CONTEXT, layout=layout, address=address)
    membership = Membership(0, infos, {}, colocated=False, pool_tokens=CONTEXT, serving="", trial_router=None)
    cluster.follow(membership, partial(ControlClient, credentials=Credentials(os.environ[_SECRET]), router=0))
    cluster.open = True
    return cluster


async def _serve(arguments: argparse.Namespace) -> None:
    config = Config(model=str(arguments.folder))
    start_logging(config)
    cluster = _cluster(config, arguments.pipelines)
    service = Service(
        cluster,
        folder=arguments.folder,
        model=config.model,
        served_name=config.served_name,
        vocab_size=msgspec.json.decode((arguments.folder / "config.json").read_bytes())["vocab_size"],
        eos_token_ids=[],
        chat_template=None,
        keys=Keys(),
    )
    app = create_app(service)
    add_routes(app, cluster, config.served_name)
    app.get("/meter")(_Meter().read)
    grpc_server = await start_grpc(service, arguments.host, arguments.grpc_port)
    collecting = asyncio.create_task(collect_as_memory_grows())
    try:
        await uvicorn.Server(http_config(app, host=arguments.host, port=arguments.port)).serve()
    finally:
        collecting.cancel()
        await grpc_server.stop(None)
        service.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("pipelines", nargs=len(ROLES))
    parser.add_argument("--host", required=True)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--grpc-port", type=int, required=True)
    uvloop.run(_serve(parser.parse_args()))

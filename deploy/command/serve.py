"""`baton serve`: check what can be checked, start Ray, then run the router until a signal comes."""

import asyncio
import errno
import gc
import ipaddress
import logging
import os
import signal
import socket
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import psutil
import uvicorn
import uvloop
from rich.console import Console

from baton.common.errors import UserError
from baton.common.messages import Role
from baton.common.release import release
from baton.common.runtime.actor import StageActor
from baton.common.transfer.credentials import endpoint
from baton.decode.actor import DecodeActor
from baton.deploy.cluster.ray_session import own_node_lost
from baton.deploy.command.banner import show_ready
from baton.deploy.command.front import front_config, read_tls
from baton.deploy.command.logs import start_logging
from baton.deploy.command.seat import Seat, take_seat
from baton.deploy.command.signals import Signals
from baton.deploy.config import Config, SamplingDefaults
from baton.prefill.actor import PrefillActor
from baton.router.cluster import Cluster
from baton.router.front.app import create_app
from baton.router.generate.service import Service
from baton.router.member import Member
from baton.router.membership import StoppedError
from baton.router.ops.rollout import MayLoad
from baton.router.ops.routes import add_routes

log = logging.getLogger(__name__)
console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)

ACTORS: Mapping[Role, type[StageActor]] = {"prefill": PrefillActor, "decode": DecodeActor}
_BACKLOG = 2048
_LAST_WRITES_SECONDS = 2


def serve(config: Config, actors: Mapping[Role, type[StageActor]] = ACTORS) -> None:
    start_logging(config)
    release()  # of the files as they were imported
    read_tls(config)  # so that a bad certificate is known before the model loads
    signals = Signals()
    with ExitStack() as stack:
        stack.callback(signals.ignore)
        listener = stack.enter_context(_bind(config.host, config.port, "--port"))
        grpc_socket = None
        if config.grpc_port is not None:  # held until gRPC binds it itself, so that a busy port is known at once
            grpc_socket = stack.enter_context(_bind(config.host, config.grpc_port, "--grpc-port"))
        thread = stack.enter_context(ThreadPoolExecutor(1))
        seat = take_seat(config, actors, stack, signals, console.print)
        signals.defer()
        cluster = Cluster(seat.options, config.max_queued_requests, seat.router, _own_address(listener))
        if not signals.received:
            # Not earlier: starting Ray changes the environment, and a thread that reads it meanwhile can crash.
            loading_service = thread.submit(make_service, config, cluster, seat)
            try:
                uvloop.run(_run(config, cluster, seat, loading_service, listener, grpc_socket, signals))
            except StoppedError as stopped:
                log.warning("%s", stopped)


def _own_address(listener: socket.socket) -> str:
    """How `baton status` names this router."""
    host, port = listener.getsockname()[:2]
    return endpoint(socket.gethostname() if ipaddress.ip_address(host).is_unspecified else host, port)


def _bind(host: str, port: int, flag: str) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except (socket.gaierror, UnicodeError):
        reason = "no such host"
        cure = "--host"
    except OSError as error:
        reason = os.strerror(error.errno or errno.EINVAL).lower()
        cure = flag if error.errno in (errno.EADDRINUSE, errno.EACCES) else "--host"
    raise UserError(f"Cannot listen on {endpoint(host, port)}: {reason}; choose another {cure}.")


def make_service(config: Config, cluster: Cluster, seat: Seat) -> Service:
    """Runs on a thread while stages start, so it must import nothing: two threads importing one package break it."""
    snapshot = seat.snapshot
    with seat.small_files() as folder:
        return Service(
            cluster,
            folder=folder,
            exported=seat.tokenizer(folder),
            model=config.model,
            served_name=config.served_name,
            vocab_size=snapshot.config.vocab_size,
            eos_token_ids=snapshot.config.eos_token_ids,
            chat_template=config.chat_template,
            tool_call_parser=config.tool_call_parser,
            reasoning_parser=config.reasoning_parser,
            api_key=config.api_key,
            admin_api_key=config.admin_api_key,
            other_names=(config.served_model_name or ())[1:],
            template_variables=config.default_chat_template_kwargs,
            seed=config.seed,
            model_defaults=config.generation_config == "auto",
            defaults=(config.override_generation_config or SamplingDefaults()).model_dump(exclude_none=True),
        )


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `Signals` handles them, since /health and the streams must go on for a while after SIGTERM


async def _run(
    config: Config,
    cluster: Cluster,
    seat: Seat,
    loading_service: Future[Service],
    listener: socket.socket,
    grpc_socket: socket.socket | None,
    signals: Signals,
) -> None:
    member = Member(cluster, seat.supervisor, seat.credentials)
    starting = asyncio.create_task(member.start())
    stopping = asyncio.create_task(signals.first())
    failing = asyncio.create_task(_fatal_failure(seat, member))
    server = serving = grpc_server = grpc_port = None
    try:
        while not (loading_service.done() or signals.received):
            await asyncio.sleep(0.02)
        if signals.received:  # a terminal's Ctrl-C also reaches the tokenizer's loader, so ignore its failure
            return
        service = loading_service.result()
        app = create_app(service)
        host, port = listener.getsockname()[:2]
        add_routes(app, cluster, config.served_name, may_load=MayLoad.on(host, config.admin_api_key))
        member.has_routes.set()
        tls = read_tls(config)
        server = _Server(
            front_config(app, config, tls, backlog=_BACKLOG, timeout_graceful_shutdown=_LAST_WRITES_SECONDS)
        )
        serving = asyncio.create_task(server.serve([listener]))
        if grpc_socket:
            from baton.router.front.grpc_front import start_grpc

            grpc_port = grpc_socket.getsockname()[1]
            grpc_socket.close()
            grpc_server = await start_grpc(service, host, grpc_port, tls)
        await asyncio.wait([starting, stopping, failing], return_when=asyncio.FIRST_COMPLETED)
        if starting.done() and not stopping.done():
            starting.result()
            gc.freeze()
            cluster.scale, cluster.roll_out = member.scale, member.roll_out
            cluster.open = True
            _announce(config, cluster, host, port, grpc_port)
            await asyncio.wait([stopping, failing], return_when=asyncio.FIRST_COMPLETED)
        if not stopping.done():
            raise UserError(failing.result())
        if cluster.open and stopping.result() == signal.SIGTERM:
            await _drain(cluster, config.shutdown_timeout, signals)
    finally:
        cluster.open = False
        cluster.fail_all("The server shut down before the answer was complete.")
        for task in (starting, stopping, failing):
            task.cancel()
        await asyncio.gather(starting, stopping, failing, return_exceptions=True)
        await member.leave()
        if seat.own_supervisor:
            await seat.own_supervisor.stop()
        if server and serving:
            server.should_exit = True
            await serving
        if grpc_server:
            await grpc_server.stop(_LAST_WRITES_SECONDS)


async def _fatal_failure(seat: Seat, member: Member) -> str:
    """Returns once only a new start of Baton can help, with the reason. Until then, it keeps the router a member."""

    async def node_lost() -> str:
        await own_node_lost()
        return "The Ray node of this host has died, so no stage can start any more; start Baton again."

    causes = [node_lost(), member.run()]
    if seat.own_supervisor:  # a named cluster never gives up, since a new router would find it no different
        causes.append(seat.own_supervisor.pipelines.failures.gave_up())
    tasks = [asyncio.create_task(cause) for cause in causes]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _announce(config: Config, cluster: Cluster, host: str, port: int, grpc_port: int | None) -> None:
    address = ipaddress.ip_address(host)
    if not address.is_loopback and not config.api_key:
        deeds = "use" if config.admin_api_key else "use and scale"
        log.warning("Listening on %s without --api-key: anyone who can reach it may %s this server.", host, deeds)
    if address.is_unspecified:
        host = "127.0.0.1" if address.version == 4 else "::1"
    scheme = "https" if config.ssl_certfile else "http"
    url = f"{scheme}://{endpoint(host, port)}"
    grpc_address = endpoint(host, grpc_port) if grpc_port else None
    seconds = time.time() - psutil.Process().create_time()
    show_ready(console, config, cluster, url, grpc_address, seconds)


async def _drain(cluster: Cluster, seconds: float, signals: Signals) -> None:
    """Take no new request, and wait for the others until the deadline or another signal."""
    cluster.open = False
    dispatcher = cluster.dispatcher
    log.info(
        "Shutting down after %d requests, in at most %g s", dispatcher.queue.queued + dispatcher.queue.running, seconds
    )
    deadline = time.monotonic() + seconds
    while not dispatcher.idle and len(signals.received) == 1 and time.monotonic() < deadline:
        await asyncio.sleep(0.05)

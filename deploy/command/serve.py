"""`baton serve`: an engine, with HTTP and gRPC in front of it, until a signal comes."""

import asyncio
import errno
import ipaddress
import logging
import os
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager

import psutil
import uvicorn
import uvloop
from rich.console import Console

from baton.common.errors import UserError
from baton.common.transfer.credentials import endpoint
from baton.deploy.cluster.tasks import first_of
from baton.deploy.command.banner import show_ready
from baton.deploy.command.front import front_config, read_tls
from baton.deploy.command.logs import start_logging
from baton.deploy.command.signals import Interrupted, Signals
from baton.deploy.config import Config
from baton.deploy.engine.channel import Actors
from baton.deploy.engine.engine import ACTORS, Engine, open_engine
from baton.router.cluster import Cluster
from baton.router.collector import collect_as_memory_grows
from baton.router.front.app import create_app
from baton.router.membership import StoppedError
from baton.router.ops.rollout import MayLoad
from baton.router.ops.routes import add_routes

log = logging.getLogger(__name__)
console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)

_BACKLOG = 2048
_LAST_WRITES_SECONDS = 2


def serve(config: Config, actors: Actors = ACTORS) -> None:
    start_logging(config)
    read_tls(config)  # so that a bad certificate is known before the model loads
    signals = Signals()
    with ExitStack() as stack:
        stack.callback(signals.ignore)
        listener = stack.enter_context(_bind(config.host, config.port, "--port"))
        grpc_socket = None
        if config.grpc_port is not None:  # held until gRPC binds it itself, so that a busy port is known at once
            grpc_socket = stack.enter_context(_bind(config.host, config.grpc_port, "--grpc-port"))
        try:
            uvloop.run(_run(config, actors, listener, grpc_socket, signals))
        except StoppedError as stopped:
            log.warning("%s", stopped)
        except (Interrupted, UserError):
            if not signals.received:  # a terminal's Ctrl-C also reaches the tokenizer's loader, which then fails
                raise


async def _run(
    config: Config, actors: Actors, listener: socket.socket, grpc_socket: socket.socket | None, signals: Signals
) -> None:
    host, port = listener.getsockname()[:2]
    # The engine closes first, so that the fronts can still send each request its ending.
    async with AsyncExitStack() as fronts, AsyncExitStack() as stack:
        opening = open_engine(config, address=_own_address(listener), say=console.print, actors=actors)
        engine = await first_of(stack.enter_async_context(opening), signals.interrupt())
        _start_http(config, engine, listener, fronts)
        grpc_port = None
        if grpc_socket:
            grpc_port = await _start_grpc(config, engine, grpc_socket, fronts)
        await first_of(signals.interrupt(), engine.start())
        _announce(config, engine.cluster, host, port, grpc_port)
        await first_of(signals.wait(), engine.failure(), collect_as_memory_grows())
        if signals.received[0] == signal.SIGTERM:
            queue, seconds = engine.cluster.dispatcher.queue, config.shutdown_timeout
            log.info("Shutting down after %d requests, in at most %g s", queue.queued + queue.running, seconds)
            await first_of(engine.drain(), signals.wait(count=2), asyncio.sleep(seconds))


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


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `Signals` handles them, since /health and the streams must go on for a while after SIGTERM


def _start_http(config: Config, engine: Engine, listener: socket.socket, fronts: AsyncExitStack) -> None:
    app = create_app(engine.service)
    may_load = MayLoad.on(listener.getsockname()[0], config.admin_api_key)
    add_routes(app, engine.cluster, config.served_name, may_load=may_load)
    server = _Server(
        front_config(app, config, read_tls(config), backlog=_BACKLOG, timeout_graceful_shutdown=_LAST_WRITES_SECONDS)
    )
    serving = asyncio.create_task(server.serve([listener]))

    async def stop() -> None:
        server.should_exit = True
        await serving

    fronts.push_async_callback(stop)


async def _start_grpc(config: Config, engine: Engine, held: socket.socket, fronts: AsyncExitStack) -> int:
    """Returns its port."""
    from baton.router.front.grpc_front import start_grpc

    host: str = held.getsockname()[0]
    port: int = held.getsockname()[1]
    held.close()
    server = await start_grpc(engine.service, host, port, read_tls(config))
    fronts.push_async_callback(server.stop, _LAST_WRITES_SECONDS)
    return port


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

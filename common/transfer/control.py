"""A router's link to a pipeline: one long-lived gRPC stream, commands one way and reports the other."""

import hmac
import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import NamedTuple

import grpc
import msgspec

from baton.common.messages import Command, Report
from baton.common.tokens import pack, unpack
from baton.common.transfer.credentials import TLS_NAME, Credentials, endpoint

log = logging.getLogger(__name__)

_SERVICE, _METHOD = "baton.Pipeline", "Control"
_PROOF, _ROUTER = "baton-proof-bin", "baton-router"
MAX_ROUTERS = 1024
MAX_MESSAGE_BYTES = 1 << 30
_NEVER = 2**31 - 1  # as gRPC's timeouts spell it
_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.so_reuseport", 0),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    # gRPC's own timers would break the stream to a peer that was only paused. The router's probe finds a dead one.
    ("grpc.keepalive_time_ms", _NEVER),
    ("grpc.http2.ping_timeout_ms", _NEVER),
    ("grpc.http2.settings_timeout", _NEVER),
]


class ControlStream:
    """A pipeline's end of one router's stream."""

    def __init__(self, router: int, context: grpc.ServicerContext) -> None:
        self.router = router
        # Bounded: a router is never sent a token unasked, and one that stays silent is dropped.
        self.reports: SimpleQueue[Report | None] = SimpleQueue()
        self._context = context

    def send(self, report: Report) -> None:
        self.reports.put(report)

    def drop(self) -> None:
        self._context.cancel()
        self.reports.put(None)


class Connected(NamedTuple):
    stream: ControlStream


class Commands(NamedTuple):
    stream: ControlStream
    commands: list[Command]


class Disconnected(NamedTuple):
    stream: ControlStream


FromRouter = Connected | Commands | Disconnected


class ControlServer:
    """A pipeline's end of all its streams."""

    def __init__(self, deliver: Callable[[FromRouter], None], host: str, credentials: Credentials) -> None:
        self._deliver = deliver
        self._proof = credentials.derive("grpc")
        handler = grpc.stream_stream_rpc_method_handler(
            self._serve, msgspec.msgpack.Decoder(list[Command]).decode, msgspec.msgpack.encode
        )
        service = grpc.method_handlers_generic_handler(_SERVICE, {_METHOD: handler})
        self._server = grpc.server(ThreadPoolExecutor(MAX_ROUTERS), [service], options=_OPTIONS)
        if credentials.certificate and credentials.private_key:
            tls = grpc.ssl_server_credentials([(credentials.private_key, credentials.certificate)])
            port = self._server.add_secure_port(endpoint(host, 0), tls)
        else:
            port = self._server.add_insecure_port(endpoint(host, 0))
        self.address = endpoint(host, port)
        self._server.start()

    def close(self) -> None:
        self._server.stop(grace=None).wait()

    def _serve(self, batches: Iterator[list[Command]], context: grpc.ServicerContext) -> Iterator[Report]:
        metadata = dict(context.invocation_metadata())
        proof = metadata.get(_PROOF)
        if not (isinstance(proof, bytes) and hmac.compare_digest(proof, self._proof)):
            log.warning("Refused a peer at %s that lacks the cluster's secret", context.peer())
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "this is not the cluster's secret")
        if _ROUTER not in metadata:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "a router must give its number")
        stream = ControlStream(int(metadata[_ROUTER]), context)
        threading.Thread(target=self._listen, args=(stream, batches), name="baton-commands", daemon=True).start()
        yield from iter(stream.reports.get, None)

    def _listen(self, stream: ControlStream, batches: Iterator[list[Command]]) -> None:
        self._deliver(Connected(stream))
        try:
            for commands in batches:
                self._deliver(Commands(stream, unpack(commands)))
        except grpc.RpcError:
            log.debug("router %d has gone", stream.router)
        finally:
            self._deliver(Disconnected(stream))
            stream.reports.put(None)


class ControlClient:
    """The router's end. Every method raises ConnectionError once the stream has broken."""

    def __init__(self, address: str, credentials: Credentials, router: int) -> None:
        if credentials.certificate:
            tls = grpc.ssl_channel_credentials(credentials.certificate)
            options = [*_OPTIONS, ("grpc.ssl_target_name_override", TLS_NAME)]
            self._channel = grpc.aio.secure_channel(address, tls, options)
        else:
            self._channel = grpc.aio.insecure_channel(address, _OPTIONS)
        method: grpc.aio.StreamStreamMultiCallable[list[Command], Report] = self._channel.stream_stream(
            f"/{_SERVICE}/{_METHOD}", msgspec.msgpack.encode, msgspec.msgpack.Decoder(Report).decode
        )
        self._call = method(metadata=((_PROOF, credentials.derive("grpc")), (_ROUTER, str(router))))

    async def send(self, commands: list[Command]) -> None:
        """One call at a time."""
        try:
            await self._call.write(pack(commands))
        except Exception as error:  # gRPC has three unrelated types for a stream that has ended
            raise ConnectionError("its stream to the router broke") from error

    async def receive(self) -> Report:
        try:
            report = await self._call.read()
        except grpc.aio.AioRpcError as error:
            raise ConnectionError(f"its stream to the router broke ({error.code().name})") from error
        if not isinstance(report, Report):
            raise ConnectionError("its stream to the router ended")
        return report

    async def close(self) -> None:
        await self._channel.close(None)

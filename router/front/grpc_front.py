"""The public gRPC front, as baton.proto describes it, and the standard health service.

After a change to baton.proto, run this in the repository's root:

    cd src && python -m grpc_tools.protoc -I . --python_out=. --pyi_out=. baton/router/front/baton.proto
"""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import islice
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import grpc
from grpc_health.v1 import health_pb2

from baton.common.errors import UserError
from baton.common.messages import Logprob
from baton.common.transfer.credentials import endpoint
from baton.router.backend import OverloadedError, Prompt
from baton.router.front import baton_pb2
from baton.router.front.body import convert
from baton.router.front.connection import most_connections
from baton.router.front.fragments import in_slices
from baton.router.front.protobuf_input import load_request
from baton.router.front.tls import Tls
from baton.router.generate.generation import Delta, Generation
from baton.router.generate.service import DEFAULT_MAX_TOKENS, Service
from baton.router.grammars import grammar
from baton.router.intake import limits
from baton.router.intake.access_log import CALLER, Caller
from baton.router.intake.budget import Lease
from baton.router.intake.errors import REFUSALS, RequestError, explain
from baton.router.intake.keys import offered_keys
from baton.router.intake.params import GenerationRequest, Params
from baton.router.intake.reply_budget import current_reply

log = logging.getLogger(__name__)

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

_NAME = "baton.v1.Baton"
_WATCH_SECONDS = 0.25
_IDLE_SECONDS = 75  # a channel connects again by itself
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    408: grpc.StatusCode.RESOURCE_EXHAUSTED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
}


def _options() -> list[tuple[str, int]]:
    return [
        ("grpc.so_reuseport", 0),  # with it, a second server would silently take half of the first one's calls
        ("grpc.max_receive_message_length", limits.BODY_BYTES),
        ("grpc.http2.bdp_probe", 0),  # the probe widens the window, and so lets in messages that we have not asked for
        ("grpc.max_allowed_incoming_connections", most_connections(share=1 / 8)),
        ("grpc.server_handshake_timeout_ms", int(limits.SENDING_SECONDS * 1000)),
        ("grpc.max_connection_idle_ms", _IDLE_SECONDS * 1000),
    ]


async def start_grpc(service: Service, host: str, port: int, tls: Tls | None = None) -> grpc.aio.Server:
    server = grpc.aio.server(options=_options(), maximum_concurrent_rpcs=limits.CONNECTIONS)
    front, health = _Front(service), _Health(service)
    to_bytes = health_pb2.HealthCheckResponse.SerializeToString
    from_bytes = health_pb2.HealthCheckRequest.FromString
    services: dict[str, dict[str, Any]] = {
        # On the wire this is the proto's unary-stream method, but gRPC then leaves the reading and parsing to us.
        _NAME: {"Generate": grpc.stream_stream_rpc_method_handler(front.generate)},
        "grpc.health.v1.Health": {
            "Check": grpc.unary_unary_rpc_method_handler(health.check, from_bytes, to_bytes),
            "Watch": grpc.unary_stream_rpc_method_handler(health.watch, from_bytes, to_bytes),
        },
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(*item) for item in services.items()])
    address = endpoint(host, port)
    try:
        # gRPC would print its own failure at length, and not pass on the cause.
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
        if tls:
            port = server.add_secure_port(address, grpc.ssl_server_credentials([(tls.key, tls.chain)]))
        else:
            port = server.add_insecure_port(address)
    except (OSError, RuntimeError) as error:
        cause = str(getattr(error, "strerror", None) or "the port is taken").partition(" (")[0]
        raise UserError(f"Cannot listen for gRPC on {address}: {cause}; choose another --grpc-port.") from None
    await server.start()
    log.info("The gRPC API listens on %s", endpoint(host, port))
    return server


class _Front:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._receiver = _Receiver()

    async def generate(self, _: object, context: Context) -> None:
        """gRPC cancels this coroutine when the client cancels, which leaves the generation and so aborts it."""
        service = self._service
        caller = Caller(f"gRPC {_NAME}/Generate", context.peer(), _metadata(context, "x-request-id") or None)
        CALLER.set(caller)
        try:
            service.keys.check_client(offered_keys(_metadata(context, "authorization").encode()))
            generation = await self._prepare(context)
            async with service.admit(generation):
                with generation:
                    await _send_replies(generation, context)
            return
        except grpc.aio.BaseError:
            raise  # the call itself has ended, so nobody is left to tell
        except Exception as error:
            if not isinstance(error, REFUSALS):
                log.exception("A gRPC call failed")
            status, message = explain(error).status, explain(error).message
            service.refusals.add(status, explain(error).reason, caller)
        await context.abort(_CODES.get(status, grpc.StatusCode.INTERNAL), message)

    async def _prepare(self, context: Context) -> Generation:
        service = self._service
        with Lease(service.bodies) as lease:
            message = await self._receiver.receive(context)
            if not lease.fits(len(message)):
                raise OverloadedError("The server is busy with other large requests; try again shortly.")
            lease.add(len(message))
            return await service.threads.run(lambda raw: service.prepare(_translate(raw)), message)


class _Receiver:
    """A message's size is known only once it is here, so few are let in at once, and one for each connection."""

    def __init__(self) -> None:
        self._slots = asyncio.Semaphore(limits.GRPC_RECEIVING)
        self._connections: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._waiting = 0  # for a slot

    async def receive(self, context: Context) -> bytes:
        connection = self._connections.setdefault(context.peer(), asyncio.Lock())
        try:
            async with asyncio.timeout(limits.GRPC_WAITING_SECONDS) as wait, connection, self._slot():
                wait.reschedule(None)
                message = await self._read(context)
        except TimeoutError:
            raise OverloadedError("The server is busy receiving other requests; try again shortly.") from None
        if not isinstance(message, bytes):
            raise RequestError("The call ended without a request.")
        return message

    @asynccontextmanager
    async def _slot(self) -> AsyncIterator[None]:
        self._waiting += 1
        try:
            await self._slots.acquire()
        finally:
            self._waiting -= 1
        try:
            yield
        finally:
            self._slots.release()

    async def _read(self, context: Context) -> object:
        """A call gets another turn in its slot only if no other call waits for one."""
        reading = asyncio.ensure_future(context.read())
        turn = min(limits.GRPC_TURN_SECONDS, limits.SENDING_SECONDS)
        seconds = 0
        try:
            while True:
                await asyncio.wait([reading], timeout=turn)
                if reading.done():
                    return reading.result()
                seconds += turn
                if self._waiting or seconds >= limits.SENDING_SECONDS:
                    raise RequestError(f"The request did not arrive in {seconds} s.", status=408)
        finally:
            reading.cancel()


async def _send_replies(generation: Generation, context: Context) -> None:
    while deltas := await generation.read():
        last = deltas[-1] if generation.drained else None
        # Messages that are joined as bytes parse as one, so the first reply is the prompt's logprobs and a token.
        parts = [part for prompt in generation.take_new_prompts() for part in await _prompt_parts(prompt)]
        for delta in deltas:
            parts.append(_reply(generation, delta, delta is last).SerializeToString())
            try:
                async with asyncio.timeout(limits.READING_SECONDS):
                    await context.write(b"".join(parts))
            except TimeoutError:
                raise RequestError("The client has stopped reading its stream.", status=408) from None
            parts.clear()


async def _prompt_parts(prompt: Prompt) -> list[bytes]:
    parts = []
    scored = zip(islice(prompt.tokens, 1, None), prompt.logprobs or (), strict=False)
    async for some in in_slices(scored, prompt.top_logprobs):
        logprobs = [_logprob(token, logprob) for token, logprob in some]
        parts.append(baton_pb2.GenerateReply(prompt_logprobs=logprobs).SerializeToString())
        current_reply().reserve(len(parts[-1]))
    return parts


def _metadata(context: Context, key: str) -> str:
    for name, value in context.invocation_metadata() or ():
        if name == key:
            return str(value)
    return ""


def _translate(message: bytes) -> GenerationRequest:
    request = load_request(message)
    if request.text and request.token_ids:
        raise RequestError("Give either text or token_ids.")
    for field in ("logprobs", "prompt_logprobs"):
        if getattr(request, field) > limits.LOGPROBS:
            raise RequestError(f"{field} must be at most {limits.LOGPROBS}.")
    sampling = request.sampling
    fields = {field.name: value for field, value in sampling.ListFields()} | {
        "logit_bias": {str(token): bias for token, bias in sampling.logit_bias.items()},
        "stop": list(sampling.stop),
        "stop_token_ids": list(sampling.stop_token_ids),
        "priority": request.priority,
        "cache_salt": request.cache_salt,
    }
    constraint = None
    if request.HasField("json_schema"):
        constraint = grammar.from_schema(request.json_schema, "json_schema")
    elif request.HasField("regex"):
        constraint = grammar.from_regex(request.regex, "regex")
    elif request.HasField("choice"):
        constraint = grammar.from_choice(list(request.choice.options), "choice")
    return GenerationRequest(
        prompts=[request.text or list(request.token_ids)],
        params=convert(fields, Params),
        id_prefix="grpc",
        streamed=True,
        prompt_field="token_ids" if request.token_ids else "text",
        default_max_tokens=DEFAULT_MAX_TOKENS,
        logprobs=request.logprobs if request.HasField("logprobs") else None,
        prompt_logprobs=request.prompt_logprobs if request.HasField("prompt_logprobs") else None,
        grammar=constraint,
    )


def _reply(generation: Generation, delta: Delta, last: bool) -> baton_pb2.GenerateReply:
    reply = baton_pb2.GenerateReply(
        id=generation.id, index=delta.index, token_id=delta.token, text=delta.text, finish_reason=delta.finish
    )
    if delta.token is not None and delta.logprob is not None:
        reply.logprob.CopyFrom(_logprob(delta.token, delta.logprob))
    if last:
        reply.usage.prompt_tokens = generation.prompt_tokens
        reply.usage.completion_tokens = generation.completion_tokens
        reply.usage.cached_tokens = generation.cached_tokens
    return reply


def _logprob(token: int, logprob: Logprob) -> baton_pb2.Logprob:
    alternatives = [baton_pb2.Logprob(token_id=other, value=value) for other, value in logprob.top]
    return baton_pb2.Logprob(token_id=token, value=logprob.value, alternatives=alternatives)


class _Health:
    """Asks the backend each time, as /ready does. It is a probe, so it needs no key."""

    def __init__(self, service: Service) -> None:
        self._backend = service.backend

    async def check(self, request: Any, context: Context) -> Any:
        status = self._status(request.service)
        if status == "SERVICE_UNKNOWN":
            await context.abort(grpc.StatusCode.NOT_FOUND, "No such service.")
        return health_pb2.HealthCheckResponse(status=status)

    async def watch(self, request: Any, context: Context) -> AsyncIterator[Any]:
        last_sent = None
        while True:
            status = self._status(request.service)
            if status != last_sent:
                last_sent = status
                yield health_pb2.HealthCheckResponse(status=status)
            await asyncio.sleep(_WATCH_SECONDS)

    def _status(self, name: str) -> str:
        if name not in ("", _NAME):
            return "SERVICE_UNKNOWN"
        if self._backend.ready:
            return "SERVING"
        self._backend.note_turned_away()
        return "NOT_SERVING"

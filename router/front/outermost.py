"""The layers outside the guard, which therefore see its refusals too."""

from collections.abc import Awaitable, Sequence

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton.router.intake.access_log import CALLER, Caller, Refusals
from baton.router.intake.errors import explain

_PROBES = frozenset(("/health", "/ready", "/ping"))  # their 503 is an answer, not a refusal
_LOOK_UPS = "/admin/requests/"  # and so is their 404, which the page gets every second for a forgotten request
_FOR_BROWSERS = frozenset(("/generate", "/tokenize", "/detokenize", "/health", "/ready", "/ping", "/version"))


class CallLog:
    def __init__(self, app: ASGIApp, refusals: Refusals) -> None:
        self._app = app
        self._refusals = refusals

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in _PROBES:
            await self._app(scope, receive, send)
            return
        given = dict(scope["headers"]).get(b"x-request-id", b"").decode(errors="replace")
        address, _ = scope["client"] or ("an unknown address", 0)
        caller = Caller(f"{scope['method']} {scope['path']}", address, given or None)
        CALLER.set(caller)

        def watch(message: Message) -> Awaitable[None]:  # not a coroutine, since every token passes through it
            status = message.get("status", 0)
            if status >= 400 and not (status == 404 and scope["path"].startswith(_LOOK_UPS)):
                self._refusals.add(status, caller.reason, caller)
            return send(message)

        try:
            await self._app(scope, receive, watch)
        except Exception as error:
            self._refusals.add(500, explain(error).reason, caller)  # Starlette sends that reply from further out
            raise


class Cors:
    """Opens the client's routes to other websites. Any other route, and so every admin route, stays closed to them."""

    def __init__(self, app: ASGIApp, origins: Sequence[str], credentials: bool) -> None:
        self._closed = app
        self._open = CORSMiddleware(
            app,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            allow_credentials=credentials,
            expose_headers=["X-Request-Id", "Retry-After"],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path", "")
        app = self._open if path.startswith("/v1/") or path in _FOR_BROWSERS else self._closed
        await app(scope, receive, send)

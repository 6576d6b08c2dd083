"""What every HTTP request meets before any route: the API keys, its origin, and the limits on requests and bodies."""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton.router.backend import OverloadedError
from baton.router.front.connection import most_connections
from baton.router.front.origin import check_origin
from baton.router.front.reply import BODY_LEASE, error_response
from baton.router.generate.service import Service
from baton.router.intake import limits
from baton.router.intake.budget import Lease
from baton.router.intake.errors import REFUSALS, RequestError
from baton.router.intake.keys import offered_keys

_OPEN_PATHS = frozenset(("/", "/health", "/ping", "/ready", "/metrics", "/openapi.json"))
_BUCKET_PATH = "/update_weights_from_distributed"
_ADMIN_PATHS = frozenset(  # SGLang's and vLLM's
    (
        *("/flush_cache", "/reset_prefix_cache", "/update_weights_from_disk"),
        *("/pause_generation", "/continue_generation", "/abort_request"),
        *("/init_weights_update_group", _BUCKET_PATH, "/destroy_weights_update_group"),
        *("/release_memory_occupation", "/resume_memory_occupation"),
    )
)


def _is_admin(path: str) -> bool:
    return path.startswith("/admin/") or path in _ADMIN_PATHS


def _changes_server(method: str, path: str) -> bool:
    """SGLang's routes do so even with GET."""
    return path in _ADMIN_PATHS or (_is_admin(path) and method not in ("GET", "HEAD"))


def _body_limit(path: str) -> int:
    """The operator's routes parse their bodies on the event loop."""
    if path == _BUCKET_PATH:
        return limits.BUCKET_BODY_BYTES
    return limits.ADMIN_BODY_BYTES if _is_admin(path) else limits.BODY_BYTES


def keys_in(scope: Scope) -> list[bytes]:
    headers = dict(scope["headers"])
    return offered_keys(headers.get(b"authorization", b""), headers.get(b"x-api-key", b""))


class Guard:
    """Closed by default, so that a route added later needs the key too."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service
        self._in_progress = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        path, headers = scope["path"], dict(scope["headers"])
        try:
            if path not in _OPEN_PATHS and not path.startswith("/static/"):
                keys = self._service.keys
                check = keys.check_admin if _is_admin(path) else keys.check_client
                check(keys_in(scope))
                if _changes_server(scope.get("method", "GET"), path):
                    check_origin(headers, has_key=bool(keys.client or keys.admin))
                if self._in_progress >= most_connections():
                    raise OverloadedError("The server has no connection to spare; try again shortly.")
            body = _CountedBody(self._service, receive, path, headers.get(b"content-length"))
        except REFUSALS as refusal:
            await error_response(refusal, path)(scope, receive, send)
            return
        self._in_progress += 1
        try:
            with body.lease as scope[BODY_LEASE]:
                await self._app(scope, body.receive, send)
        finally:
            self._in_progress -= 1


class _CountedBody:
    """Counts a body as it comes, so a client that announces much and sends little takes room from nobody.

    Past a small size, it is read only while all of it would fit. Without Content-Length, that is the largest body.
    """

    def __init__(self, service: Service, receive: Receive, path: str, announced: bytes | None) -> None:
        self._budget = service.bodies
        self._receive = receive
        self.lease = Lease(self._budget)
        self._limit = _body_limit(path)
        self._final_size = self._limit if announced is None else int(announced)
        self._check_size(self._final_size)
        self._deadline = asyncio.get_running_loop().time() + limits.UPLOAD_SECONDS
        self._complete = False

    async def receive(self) -> Message:
        if self._complete:
            return await self._receive()  # only a hang-up can follow, at any time
        try:
            async with asyncio.timeout_at(self._deadline):
                message = await self._receive()
        except TimeoutError:
            raise RequestError(f"The request body did not arrive in {limits.UPLOAD_SECONDS} s.", status=408) from None
        self._complete = not message.get("more_body")
        if arrived := len(message.get("body", b"")):
            size = self.lease.size + arrived
            self._check_size(size)
            if size > self._budget.small and not self.lease.fits(self._final_size):
                await self._wait_for_room()  # meanwhile the rest stays with the client
            self.lease.add(arrived)
        return message

    def _check_size(self, size: int) -> None:
        if size > self._limit:
            raise RequestError(f"The request body is larger than {self._limit} bytes.", status=413)

    async def _wait_for_room(self) -> None:
        busy = "The server is busy with other large requests; try again shortly."
        if len(self._budget.waiting) >= limits.WAITING_BODIES:
            raise OverloadedError(busy)
        try:
            async with asyncio.timeout(limits.WAITING_SECONDS):
                await self.lease.wait_for_room(self._final_size)
        except TimeoutError:
            raise OverloadedError(busy) from None

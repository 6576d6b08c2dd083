"""POST /admin/rollout, and SGLang's name for it."""

import ipaddress
import logging
from contextlib import suppress
from enum import Enum, auto
from typing import Annotated, Literal, TypeVar
from urllib.parse import urlsplit

import msgspec
from fastapi import Request, Response

from baton.common.errors import UserError
from baton.router.backend import UnavailableError
from baton.router.cluster import Cluster
from baton.router.front.body import parse
from baton.router.front.reply import json_response
from baton.router.front.unsupported import Neutral
from baton.router.intake.access_log import note_reason
from baton.router.intake.errors import REFUSALS, RequestError, explain
from baton.router.ops.json_body import check_is_json

log = logging.getLogger(__name__)

Body = TypeVar("Body")
Name = Annotated[str, msgspec.Meta(min_length=1, max_length=1024, pattern=r"^[^\x00-\x1f\x7f]*(?!\n)$")]


class Rollout(msgspec.Struct, forbid_unknown_fields=True):
    """A hub id, or a folder on the server's hosts."""

    model: Name
    revision: Name | None = None
    drain_timeout: Annotated[float, msgspec.Meta(ge=0)] | None = None  # seconds for the calls on the old weights


class UpdateWeights(msgspec.Struct):
    """SGLang's other fields tune how it loads, and are ignored."""

    model_path: Name
    load_format: Literal["auto", "safetensors"] = "auto"


_NOT_HONOURED: Neutral = {"abort_all_requests": (), "keep_pause": ()}


class MayLoad(Enum):
    """Who may load weights."""

    ADMIN = auto()  # the guard has checked the admin key
    THIS_MACHINE = auto()
    NOBODY = auto()

    @classmethod
    def on(cls, bound_address: str, admin_keys: tuple[str, ...] | None) -> "MayLoad":
        if admin_keys:
            return cls.ADMIN
        return cls.THIS_MACHINE if ipaddress.ip_address(bound_address).is_loopback else cls.NOBODY

    def allows(self, request: Request) -> bool:
        if self is MayLoad.THIS_MACHINE:  # a web page can point its own name at loopback, but the Host gives it away
            return _names_loopback(request.headers.get("host", ""))
        return self is MayLoad.ADMIN


class Rollouts:
    def __init__(self, cluster: Cluster, may_load: MayLoad) -> None:
        self._cluster = cluster
        self._may_load = may_load

    async def roll_out(self, request: Request) -> None:
        wanted = await self._read(request, Rollout, {})
        await self._roll_out(wanted, refusal_status=409)

    async def update_weights(self, request: Request) -> Response:
        """SGLang's clients read `success` and `message`, whatever the status."""
        try:
            wanted = await self._read(request, UpdateWeights, _NOT_HONOURED)
            version = await self._roll_out(Rollout(wanted.model_path), refusal_status=400)
        except REFUSALS as error:
            refusal = explain(error)
            note_reason(refusal.reason)
            reply = json_response({"success": False, "message": refusal.message, **refusal.body()})
            reply.status_code = refusal.status
            return reply
        return json_response({"success": True, "message": f"Now serving version {version}.", "num_paused_requests": 0})

    async def _read(self, request: Request, kind: type[Body], unsupported: Neutral) -> Body:
        if not self._may_load.allows(request):
            message = "Loading weights needs --admin-api-key, unless the server listens and is called on loopback."
            raise RequestError(message, status=403)
        check_is_json(request)
        return parse(await request.body(), kind, unsupported)

    async def _roll_out(self, wanted: Rollout, refusal_status: int) -> str:
        cluster = self._cluster
        if cluster.roll_out is None or not cluster.open:
            raise UnavailableError("The server is starting or shutting down.")
        # Nothing here watches for a hang-up, so only a later rollout ends one that has begun.
        try:
            return await cluster.roll_out(wanted.model, wanted.revision, wanted.drain_timeout)
        except UserError as error:
            log.warning("A rollout failed: %s", error)
            raise RequestError(str(error), status=refusal_status) from None


def _names_loopback(host_header: str) -> bool:
    with suppress(ValueError):
        host = urlsplit(f"//{host_header}").hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    return False

"""POST /admin/rollout."""

import ipaddress
import logging
from contextlib import suppress
from enum import Enum, auto
from typing import Annotated
from urllib.parse import urlsplit

import msgspec
from fastapi import Request

from baton.common.errors import UserError
from baton.router.backend import UnavailableError
from baton.router.cluster import Cluster
from baton.router.front.body import parse
from baton.router.intake.errors import RequestError
from baton.router.ops.json_body import check_is_json

log = logging.getLogger(__name__)

Name = Annotated[str, msgspec.Meta(min_length=1, max_length=1024, pattern=r"^[^\x00-\x1f\x7f]*(?!\n)$")]


class Rollout(msgspec.Struct, forbid_unknown_fields=True):
    """A hub id, or a folder on the server's hosts."""

    model: Name
    revision: Name | None = None
    drain_timeout: Annotated[float, msgspec.Meta(ge=0)] | None = None  # seconds for the calls on the old weights


class MayLoad(Enum):
    """Who may load weights, or use a trainer's controls."""

    ADMIN = auto()  # the guard has checked the admin key
    THIS_MACHINE = auto()
    NOBODY = auto()

    @classmethod
    def on(cls, bound_address: str, admin_keys: tuple[str, ...] | None) -> "MayLoad":
        if admin_keys:
            return cls.ADMIN
        return cls.THIS_MACHINE if ipaddress.ip_address(bound_address).is_loopback else cls.NOBODY

    def check(self, request: Request) -> None:
        # A web page can point its own name at loopback, but the Host gives it away.
        is_local = self is MayLoad.THIS_MACHINE and _names_loopback(request.headers.get("host", ""))
        if not (is_local or self is MayLoad.ADMIN):
            message = "This route needs --admin-api-key, unless the server listens and is called on loopback."
            raise RequestError(message, status=403)


async def roll_out(cluster: Cluster, may_load: MayLoad, request: Request) -> None:
    may_load.check(request)
    check_is_json(request)
    wanted = parse(await request.body(), Rollout, {})
    if cluster.roll_out is None or not cluster.open:
        raise UnavailableError("The server is starting or shutting down.")
    # Nothing here watches for a hang-up, so only a later rollout ends one that has begun.
    try:
        await cluster.roll_out(wanted.model, wanted.revision, wanted.drain_timeout)
    except UserError as error:
        log.warning("A rollout failed: %s", error)
        raise RequestError(str(error), status=409) from None


def _names_loopback(host_header: str) -> bool:
    with suppress(ValueError):
        host = urlsplit(f"//{host_header}").hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    return False

"""POST /admin/scale and /admin/retire."""

import logging
from collections.abc import Awaitable
from typing import Annotated, Any

import msgspec
from fastapi import Request

from baton.common.errors import UserError
from baton.router.backend import UnavailableError
from baton.router.cluster import Cluster
from baton.router.front.body import parse
from baton.router.intake.errors import RequestError
from baton.router.ops.json_body import check_is_json
from baton.router.ops.rollout import Name

log = logging.getLogger(__name__)

_CLOSED = "The server is starting or shutting down."


class Scale(msgspec.Struct, forbid_unknown_fields=True):
    """How many pipelines each role shall have. A role that is left out, or null, keeps its number."""

    prefill: Annotated[int, msgspec.Meta(ge=0)] | None = None
    decode: Annotated[int, msgspec.Meta(ge=1)] | None = None


class Retire(msgspec.Struct, forbid_unknown_fields=True):
    """The pipeline to replace under another name."""

    pipeline: Name


async def scale(cluster: Cluster, request: Request) -> dict[str, Any]:
    check_is_json(request)
    wanted = parse(await request.body(), Scale)
    if cluster.scale is None or not cluster.open:
        raise UnavailableError(_CLOSED)
    return await _state_after(cluster, cluster.scale(wanted.prefill, wanted.decode))


async def retire(cluster: Cluster, request: Request) -> dict[str, Any]:
    check_is_json(request)
    wanted = parse(await request.body(), Retire)
    if cluster.retire is None or not cluster.open:
        raise UnavailableError(_CLOSED)
    if wanted.pipeline not in cluster.pipeline_infos:
        names = ", ".join(cluster.pipeline_infos)
        raise RequestError(f"There is no pipeline {wanted.pipeline}; this server has {names}.", status=404)
    return await _state_after(cluster, cluster.retire(wanted.pipeline))


async def _state_after(cluster: Cluster, change: Awaitable[None]) -> dict[str, Any]:
    """Nothing here watches for a hang-up, so only a later change or a shutdown ends one that has begun."""
    try:
        await change
    except UserError as error:
        log.warning("A change of pipelines was not made: %s", error)
        raise RequestError(str(error), status=409) from None
    log.info("The pipelines are now %s", ", ".join(cluster.pipeline_infos))
    return await cluster.state()

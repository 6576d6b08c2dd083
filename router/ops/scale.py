"""POST /admin/scale."""

import logging
from typing import Annotated, Any

import msgspec
from fastapi import Request

from baton.common.errors import UserError
from baton.router.backend import UnavailableError
from baton.router.cluster import Cluster
from baton.router.front.body import parse
from baton.router.intake.errors import RequestError
from baton.router.ops.json_body import check_is_json

log = logging.getLogger(__name__)


class Scale(msgspec.Struct, forbid_unknown_fields=True):
    """How many pipelines each role shall have. A role that is left out, or null, keeps its number."""

    prefill: Annotated[int, msgspec.Meta(ge=0)] | None = None
    decode: Annotated[int, msgspec.Meta(ge=1)] | None = None


async def scale(cluster: Cluster, request: Request) -> dict[str, Any]:
    check_is_json(request)
    wanted = parse(await request.body(), Scale)
    if cluster.scale is None or not cluster.open:
        raise UnavailableError("The server is starting or shutting down.")
    # Nothing here watches for a hang-up, so a change that has begun runs to its end. Only shutdown cancels it.
    try:
        await cluster.scale(wanted.prefill, wanted.decode)
    except UserError as error:
        log.warning("A change of scale was refused: %s", error)
        raise RequestError(str(error), status=409) from None
    log.info("The pipelines are now %s", ", ".join(cluster.pipeline_infos))
    return await cluster.state()

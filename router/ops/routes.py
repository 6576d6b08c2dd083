"""The operator's routes."""

from typing import Annotated, Any

from fastapi import FastAPI, Query, Request, Response

from baton.router.cluster import Cluster
from baton.router.front.reply import json_response
from baton.router.ops import rollout, scale
from baton.router.ops.json_body import body_spec
from baton.router.ops.metrics import CONTENT_TYPE, Metrics
from baton.router.ops.page import add_page
from baton.router.ops.peers import AllRouters
from baton.router.ops.requests import MOST_LISTED, Order
from baton.router.ops.rollout import MayLoad, Rollout
from baton.router.ops.training import add_trainer_routes


def add_routes(app: FastAPI, cluster: Cluster, model_name: str, *, may_load: MayLoad = MayLoad.NOBODY) -> None:
    metrics = cluster.observer = Metrics(cluster, model_name)
    metrics.refusals = app.state.refusals.counts
    routers = AllRouters(cluster, metrics.roles, app.state.refusals)
    add_trainer_routes(app, cluster, may_load)
    add_page(app)

    async def with_roles(state: dict[str, Any]) -> dict[str, Any]:
        return state | {"roles": await routers.roles(), "page_size": cluster.options.page_size}

    @app.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    @app.head("/metrics", include_in_schema=False)
    async def scrape() -> Response:
        """Prometheus metrics."""
        return Response(metrics.render(), media_type=CONTENT_TYPE)

    @app.get("/admin/state")
    async def state() -> dict[str, Any]:
        """Pipelines, pools, chunks and queues, fresh from the live pipelines."""
        return await with_roles(await cluster.state())

    @app.post("/admin/scale", openapi_extra=body_spec(scale.Scale))
    async def change_scale(request: Request) -> dict[str, Any]:
        """Add or remove pipelines, and answer with the new state."""
        return await with_roles(await scale.scale(cluster, request))

    @app.post("/admin/retire", openapi_extra=body_spec(scale.Retire))
    async def retire(request: Request) -> dict[str, Any]:
        """Move a pipeline's streams and replace it under another name, and answer with the new state."""
        return await with_roles(await scale.retire(cluster, request))

    @app.post("/admin/rollout", openapi_extra=body_spec(Rollout))
    async def roll_out(request: Request) -> dict[str, Any]:
        """Move to other weights of the same architecture and tokenizer, and answer with the new state."""
        await rollout.roll_out(cluster, may_load, request)
        return await state()

    @app.get("/admin/requests")
    async def list_requests(
        order: Order = "newest", limit: Annotated[int, Query(ge=1, le=MOST_LISTED)] = 50
    ) -> Response:
        """Running and recent requests."""
        return json_response({"requests": await routers.listing(order, limit)})

    @app.get("/admin/requests/{request_id:path}")
    async def show_request(request_id: str, index: Annotated[int | None, Query(ge=0)] = None) -> Response:
        """A request by its id, short id or X-Request-Id. `index` picks from a batch. Default: its slowest prompt."""
        return json_response(await routers.detail(request_id, index))

"""The operator's routes."""

from typing import Any

from fastapi import FastAPI, HTTPException, Request

from baton.router.cluster import Cluster
from baton.router.ops import scale


def add_routes(app: FastAPI, cluster: Cluster, model_name: str) -> None:
    @app.get("/admin/state")
    async def state() -> dict[str, Any]:
        """Pipelines, pools, chunks and queues, fresh from the live pipelines."""
        return await cluster.state()

    @app.post("/admin/scale", openapi_extra=scale.OPENAPI)
    async def change_scale(request: Request) -> dict[str, Any]:
        """Add or retire pipelines, and answer with the new state."""
        return await scale.scale(cluster, request)

    @app.get("/admin/requests/{request_id}")
    async def request(request_id: str) -> dict[str, Any]:
        """The attempts and committed chunks of a running or recent request."""
        traces = cluster.dispatcher.traces(request_id)
        if not traces:
            raise HTTPException(404, "No running or recent request has this id.")
        chunks = [{"start": start, "end": end, "computed_by": source} for start, end, source in traces[0].chunks]
        return {"attempts": traces[0].attempts, "chunks": chunks}

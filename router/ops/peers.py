"""The operator's look-ups over all the routers of a cluster. Each router knows only its own requests."""

import heapq
import time
from dataclasses import asdict
from typing import Any

from baton.router.cluster import Cluster
from baton.router.intake.errors import RequestError
from baton.router.ops.requests import Order, Requests, UnknownRequestError
from baton.router.ops.roles import Roles

Json = dict[str, Any]
_Refusal = tuple[str, str | None, int]  # a `RequestError`'s message, field and status


class AllRouters:
    def __init__(self, cluster: Cluster, roles: Roles) -> None:
        self._cluster = cluster
        self._roles = roles
        self._requests = Requests(cluster.dispatcher.trace_log)
        cluster.answerers |= {"roles": self._own_roles, "listing": self._own_listing, "detail": self._detail_for_a_peer}

    async def roles(self) -> Json:
        """Backlogs add up. The ratios describe pipelines, which are the same for every router."""
        peers = await self._cluster.ask_peers("roles")
        roles = self._own_roles()
        for role, load in roles.items():
            for name in ("backlog_requests", "backlog_tokens"):
                load[name] += sum(peer[role][name] for peer in peers.values())
        return roles

    async def listing(self, order: Order, limit: int) -> list[Json]:
        peers = await self._cluster.ask_peers("listing", order, limit)
        rows = [row for listing in (self._own_listing(order, limit), *peers.values()) for row in listing]
        return heapq.nlargest(limit, rows, key=lambda row: row["arrived" if order == "newest" else "seconds"])

    async def detail(self, request_id: str, index: int) -> Json:
        try:
            return self._own_detail(request_id, index)
        except UnknownRequestError:
            for answer in (await self._cluster.ask_peers("detail", request_id, index)).values():
                if isinstance(answer, dict):
                    return answer
                if answer:
                    message, field, status = answer
                    raise RequestError(message, field, status=status) from None
            raise

    def _own_roles(self) -> Json:
        return {role: asdict(load) for role, load in self._roles.loads().items()}

    def _own_listing(self, order: Order, limit: int) -> list[Json]:
        return [row | {"router": self._cluster.router} for row in self._requests.listing(order, limit, time.time())]

    def _own_detail(self, request_id: str, index: int) -> Json:
        return self._requests.detail(request_id, index, time.time()) | {"router": self._cluster.router}

    def _detail_for_a_peer(self, request_id: str, index: int) -> Json | _Refusal | None:
        try:
            return self._own_detail(request_id, index)
        except UnknownRequestError:
            return None
        except RequestError as error:
            return error.message, error.param, error.status

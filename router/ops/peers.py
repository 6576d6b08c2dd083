"""The operator's look-ups over all the routers of a cluster. Each router knows only its own requests."""

import heapq
import time
from dataclasses import asdict
from typing import Any

from baton.router.cluster import Cluster
from baton.router.intake.access_log import Refusals
from baton.router.intake.errors import RequestError
from baton.router.ops.requests import Order, Requests, UnknownRequestError
from baton.router.ops.roles import Roles

Json = dict[str, Any]
_Refusal = tuple[str, str | None, int]  # a `RequestError`'s message, field and status


class AllRouters:
    def __init__(self, cluster: Cluster, roles: Roles, refusals: Refusals) -> None:
        self._cluster = cluster
        self._roles = roles
        self._requests = Requests(cluster.dispatcher.trace_log, refusals.recent)
        cluster.answerers |= {"roles": self._own_roles, "listing": self._own_listing, "detail": self._own_detail}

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

    async def detail(self, request_id: str, index: int | None) -> Json:
        """Calls on several routers may have one X-Request-Id, and then the newest counts."""
        own = self._own_detail(request_id, index)
        if isinstance(own, dict) and own["id"] == request_id:
            return own
        answers = [own, *(await self._cluster.ask_peers("detail", request_id, index)).values()]
        if details := [each for each in answers if isinstance(each, dict)]:
            return max(details, key=lambda detail: detail["arrived"])
        for message, field, status in (each for each in answers if isinstance(each, tuple | list)):
            raise RequestError(message, field, status=status)
        raise UnknownRequestError

    def _own_roles(self) -> Json:
        return {role: asdict(load) for role, load in self._roles.loads().items()}

    def _own_listing(self, order: Order, limit: int) -> list[Json]:
        return [row | {"router": self._cluster.router} for row in self._requests.listing(order, limit, time.time())]

    def _own_detail(self, request_id: str, index: int | None) -> Json | _Refusal | None:
        try:
            return self._requests.detail(request_id, index, time.time()) | {"router": self._cluster.router}
        except UnknownRequestError:
            return None
        except RequestError as error:
            return error.message, error.param, error.status

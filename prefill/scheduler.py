"""The prefill role.

    Read --> waiting --all blocks at once--> fetch what decode has and we lack
                                             send what we have and decode lacks
                                             compute and send the rest, chunk by chunk --last release--> gone

Every request here already holds a grant, so memory is always taken decode first and no two requests wait for
each other. Blocks stay until the prompt is complete, since later chunks attend to them.
"""

from baton.common import messages as m
from baton.common.scheduler.core import Scheduler
from baton.common.scheduler.ledger import Chunk, Intake, Outlet
from baton.common.scheduler.state import Limits, Tenant


class PrefillScheduler(Scheduler[Tenant]):
    sends_counted_as = "chunks"

    def __init__(self, layout: m.Layout, limits: Limits) -> None:
        # One step more than there are stages, so that the first stage need not wait for the last one's reply.
        super().__init__(layout, limits, depth=len(layout.shards) // layout.tp + 1)

    def _request(self, command: m.Command) -> None:
        assert isinstance(command, m.Read), f"prefill got {type(command).__name__}"
        # Logprobs come only from computing, so a scored prompt skips no more than decode has committed.
        reuse = len(command.tokens) if command.scores is None else command.start
        tenant = Tenant(command.request, command.attempt, command.tokens, False, command.scores, reuse, command.alone)
        tenant.outlet = Outlet(command.request, command.attempt, command.to, command.start, tenant.prompt_end)
        self._enter(tenant)

    def _admit(self) -> None:
        while self._waiting:
            tenant = self._waiting.first
            if not self._hold(tenant, tenant.prompt_end, self._cached_blocks(tenant)):
                return
            assert tenant.outlet
            if tenant.done < tenant.outlet.next:
                tenant.intake = Intake(tenant.attempt, tenant.done, tenant.outlet.next, self.layout.shards)
            self._events.append(m.Admitted(tenant.request, tenant.attempt, tenant.done))
            self._wake(tenant)

    def _committed(self, tenant: Tenant, chunk: Chunk) -> None:
        self.counters["fetches_committed"] += 1
        self.counters["fetched_tokens"] += chunk.end - chunk.start
        self._events.append(m.Committed(tenant.request, chunk.attempt, chunk.start, chunk.end, chunk.source))

    def _transfer_failed(self, tenant: Tenant, detail: str) -> None:
        self._drop(tenant, "transfer", detail)

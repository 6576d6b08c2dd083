"""The pipelines that a router can reach, and which of them a call may use.

A call takes a version when its first request is opened, and keeps it through every retry. So neither its tokens nor
its KV ever come from two versions of the model, unless a trainer pauses it: see `holding.py`.
"""

from dataclasses import dataclass, field

from baton.common import messages as m
from baton.router.controls import Controls
from baton.router.dispatch.outages import Outages
from baton.router.dispatch.records import Pipeline
from baton.router.dispatch.settings import Settings

VERSION_GONE = m.Error("unavailable", "A rollout has removed the weights that this request began on; send it again.")


@dataclass(frozen=True)
class Versions:
    serving: str | None = ""  # the one that new calls take; none while a rollout makes them wait
    # Each version and role with a pipeline that is ready or on its way.
    listed: frozenset[tuple[str, m.Role]] = frozenset({("", "prefill"), ("", "decode")})
    controls: Controls = field(default_factory=Controls)


class Fleet:
    def __init__(self, settings: Settings, colocated: bool) -> None:
        self.pipelines: dict[m.Role, list[Pipeline]] = {"prefill": [], "decode": []}
        self.colocated = colocated  # the cluster is meant to have no prefill pipeline
        self.versions = Versions()
        self.outages = Outages(settings.timeout)
        self._local_fallback = settings.local_fallback

    def accepting(self, role: m.Role, version: str | None) -> list[Pipeline]:
        if self.versions.controls.holds_calls:
            return []
        return [each for each in self.pipelines[role] if each.accepting and each.version == version]

    def has(self, role: m.Role) -> bool:
        """Whether a pipeline of any version takes requests, or will as soon as the rollout has started it."""
        return self.versions.serving is None or any(each.accepting for each in self.pipelines[role])

    def update_outages(self, now: float) -> bool:
        """Returns whether one has begun or ended."""
        changed = self.outages.update("decode", not self.has("decode"), now)
        return self.outages.update("prefill", not (self.colocated or self.has("prefill")), now) or changed

    def reads_locally(self, version: str | None, now: float) -> bool:
        """Whether decode reads every prompt of that version itself."""
        if self.colocated or (version, "prefill") not in self.versions.listed:
            return True
        return self.falls_back(now)

    def falls_back(self, now: float) -> bool:
        """Whether prefill has been down for so long that decode does its work."""
        return self._local_fallback and self.outages.has_lasted("prefill", now)

    def is_gone(self, version: str | None) -> bool:
        return version is not None and (version, "decode") not in self.versions.listed

"""What routers and the supervisor tell each other. None of it is on the path of a request.

    router --RouterInfo, four times a second--> supervisor --News, when there is any--> router

Both are whole states, not changes, so either side can miss some, or start again, and still come to agree.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from baton.common import messages as m
from baton.common.errors import UserError
from baton.router.controls import Control, Controls


class StoppedError(UserError):
    """`baton stop` has removed the cluster."""


@dataclass
class PipelineInfo:
    """A pipeline across its epochs, as the supervisor describes it."""

    id: str
    role: m.Role
    epoch: int = 0
    state: Literal["starting", "ready", "draining"] = "starting"
    version: str = ""  # the fingerprint of its model
    stages: list[dict[str, Any]] = field(default_factory=list)  # one for each rank
    blocks: int = 0  # its pool's pages
    pool_tokens: int = 0
    kernels: str | None = None
    layout: m.Layout | None = None  # while the epoch is ready or draining
    address: str = ""  # where routers reach it then
    restarts: int = 0
    loss: str | None = None  # the cause of the last restart
    problem: str | None = None  # why it cannot be replaced, and the cure


@dataclass(frozen=True)
class Desired:
    """What the operator wants. Their calls only edit this, and the reconciler brings it about."""

    version: str
    pipelines: Mapping[m.Role, int]
    retired: frozenset[str] = frozenset()  # pipelines to replace under other names
    drain_timeout: float | None = None  # seconds for the calls on another version, once that takes no new ones


@dataclass(frozen=True)
class Decision:
    """What the autoscaler made of the load."""

    time: float  # by the wall clock
    prefill: int
    decode: int
    reason: str


@dataclass(frozen=True)
class Membership:
    revision: int
    pipeline_infos: dict[str, PipelineInfo]
    routers: dict[int, str]  # the address of each, by its number
    colocated: bool
    pool_tokens: int
    serving: str | None  # the version that new calls take; none while a rollout makes them wait
    trial_router: int | None  # the one that may run a trial of suspects
    models: dict[str, tuple[str, str | None]] = field(default_factory=dict)  # each version's, with its revision
    desired: Desired | None = None
    waiting_for: list[str] = field(default_factory=list)  # what keeps the cluster from that, other than a load
    decisions: list[Decision] = field(default_factory=list)  # the autoscaler's last
    controls: Controls = field(default_factory=Controls)


class StreamFailure(NamedTuple):
    """A router cannot use a pipeline."""

    reason: str
    fatal: bool  # if not, the fault may be that router's own


@dataclass(frozen=True)
class RouterInfo:
    """A router, as it describes itself to the supervisor."""

    router: int
    address: str
    revision: int  # of the membership that it follows
    busy: frozenset[str] = frozenset()  # the pipelines that have requests of its
    versions: frozenset[str] = frozenset()  # those that its calls are on
    wants_trial: bool = False
    stream_failures: dict[tuple[str, int], StreamFailure] = field(default_factory=dict)  # by pipeline and epoch
    holds_calls: bool = False  # no version serves, and a new call has had to wait


class Question(NamedTuple):
    """From one router to all the others, for an operator's route that covers the whole cluster."""

    topic: str
    arguments: tuple[Any, ...]


class News(NamedTuple):
    membership: Membership | None  # if it has changed
    questions: dict[int, Question]  # by the number to answer with
    log_lines: list[tuple[int, str]]  # the supervisor's, each with its level


class SupervisorCalls(Protocol):
    """What a router asks of the supervisor, wherever that runs."""

    async def start(self) -> None:
        """Returns once the cluster has had all its first pipelines. Raises UserError."""

    async def scale(self, prefill: int | None, decode: int | None) -> None:
        """Like the next two, it raises UserError if its wish cannot be met, or a later one replaces it."""

    async def roll_out(self, model: str, revision: str | None, drain_timeout: float | None) -> str:
        """Returns the version that then serves."""

    async def retire(self, pipeline: str) -> None: ...

    async def control(self, control: Control) -> str:
        """Returns the message for the trainer."""

    async def membership(self) -> Membership: ...

    async def check_in(self, router_info: RouterInfo) -> None: ...

    async def leave(self, router: int) -> None: ...

    async def news(self, router: int, revision: int) -> News:
        """Waits until there is some for a router that follows that revision, but only for a few seconds."""

    async def ask(self, router: int, question: Question) -> dict[int, Any]:
        """The answers of the other routers, by their numbers. Those that are slow are left out."""

    async def answer(self, router: int, number: int, answer: object) -> None: ...

"""A trainer's controls, under SGLang's routes and fields. They act on the whole cluster, through any router."""

import logging
import time
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from fastapi import FastAPI, Request, Response
from msgspec import Meta, Struct

from baton.common.errors import UserError
from baton.router import controls
from baton.router.backend import UnavailableError
from baton.router.cluster import Cluster
from baton.router.front.body import parse
from baton.router.front.reply import json_response
from baton.router.intake.access_log import note_reason
from baton.router.intake.errors import REFUSALS, RequestError, explain
from baton.router.ops.json_body import body_spec, check_is_json
from baton.router.ops.rollout import MayLoad, Name

log = logging.getLogger(__name__)

Body = TypeVar("Body")
Json = dict[str, Any]
WeightVersion = Name | int | None
Rank = Annotated[int, Meta(ge=1, le=2**16)]
Shape = Annotated[tuple[Annotated[int, Meta(ge=1, lt=2**31)], ...], Meta(max_length=8)]

_DEFAULT_GROUP = "weight_update_group"
_DTYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3"}
_DTYPES |= {"int64": "I64", "int32": "I32", "int8": "I8", "uint8": "U8"}


class PauseGeneration(Struct):
    """`retract` and `in_place` are the same here: calls wait, and their KV stays in the prefix cache."""

    mode: Literal["abort", "retract", "in_place"] = "abort"


class ContinueGeneration(Struct):
    pass


class AbortRequest(Struct):
    """`rid` is the one given to /generate, or the id of any reply."""

    rid: str = ""
    abort_all: bool = False


class UpdateWeights(Struct):
    """SGLang's other fields tune how it loads, and are ignored."""

    model_path: Name
    load_format: Literal["auto", "safetensors"] = "auto"
    weight_version: WeightVersion = None
    abort_all_requests: bool = False
    keep_pause: bool = False


class InitGroup(Struct):
    master_address: Name
    master_port: Annotated[int, Meta(ge=1, le=65535)]
    rank_offset: Rank
    world_size: Rank
    group_name: Name = _DEFAULT_GROUP
    backend: Literal["gloo", "nccl"] = "nccl"


class DestroyGroup(Struct):
    group_name: Name = _DEFAULT_GROUP


class UpdateFromGroup(Struct):
    """Rank 0 broadcasts each tensor, in this order."""

    names: list[str]
    dtypes: list[str]
    shapes: list[Shape]
    group_name: Name = _DEFAULT_GROUP
    weight_version: WeightVersion = None
    load_format: Literal["auto"] = "auto"
    abort_all_requests: bool = False

    def tensors(self) -> tuple[controls.Announced, ...]:
        if not len(self.names) == len(self.dtypes) == len(self.shapes):
            raise RequestError("names, dtypes and shapes must have the same length.", "names")
        dtypes = [_DTYPES.get(name.removeprefix("torch."), "") for name in self.dtypes]
        if not all(dtypes):
            raise RequestError(f"Each of dtypes must be one of {', '.join(_DTYPES)}.", "dtypes")
        return tuple(map(controls.Announced, self.names, dtypes, self.shapes))


class Occupation(Struct):
    """With no tags, all memory is meant. CUDA graphs go and come with the other two."""

    tags: list[Literal["weights", "kv_cache", "cuda_graph"]] = msgspec.field(default_factory=list)

    def memory(self) -> frozenset[controls.Memory]:
        kinds: tuple[controls.Memory, ...] = ("weights", "kv_cache")
        return frozenset(kind for kind in kinds if kind in self.tags or not self.tags)


def _as_text(weight_version: WeightVersion) -> str | None:
    return None if weight_version is None else str(weight_version)


class TrainerCalls:
    """Each method returns the reply's message, or raises one of the refusals."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        cluster.answerers["abort"] = self._abort_own

    async def pause(self, body: PauseGeneration) -> str:
        return await self._control(controls.Pause(aborts=body.mode == "abort"))

    async def go_on(self, body: ContinueGeneration) -> str:
        return await self._control(controls.Continue())

    async def abort(self, body: AbortRequest) -> str:
        if not (body.rid or body.abort_all):
            raise RequestError("Give rid or abort_all.", "rid")
        name = None if body.abort_all else body.rid
        self._abort_own(name)
        await self._cluster.ask_peers("abort", name)
        return "Aborted."

    async def load_folder(self, body: UpdateWeights) -> str:
        for field in ("abort_all_requests", "keep_pause"):
            if getattr(body, field) and not self._cluster.holds_calls:
                raise RequestError(f"{field} needs /pause_generation first: with no pause, this is a rollout.", field)
        if body.abort_all_requests:
            await self.abort(AbortRequest(abort_all=True))
        return await self._control(controls.LoadFolder(body.model_path, _as_text(body.weight_version)))

    async def join(self, body: InitGroup) -> str:
        if body.rank_offset >= body.world_size:
            raise RequestError("rank_offset must be less than world_size.", "rank_offset")
        master = body.master_address.strip("[]"), body.master_port
        return await self._control(
            controls.JoinGroup(body.group_name, *master, body.rank_offset, body.world_size, body.backend)
        )

    async def leave(self, body: DestroyGroup) -> str:
        return await self._control(controls.LeaveGroup(body.group_name))

    async def receive(self, body: UpdateFromGroup) -> str:
        bucket = controls.ReceiveBucket(body.group_name, body.tensors(), _as_text(body.weight_version))
        if body.abort_all_requests:
            await self.abort(AbortRequest(abort_all=True))
        return await self._control(bucket)

    async def release(self, body: Occupation) -> str:
        return await self._control(controls.Release(body.memory()))

    async def resume(self, body: Occupation) -> str:
        return await self._control(controls.Resume(body.memory()))

    def _abort_own(self, name: str | None) -> None:
        self._cluster.dispatcher.abort_by_name(name, time.time())
        self._cluster.flush()

    async def _control(self, control: controls.Control) -> str:
        """Nothing here watches for a hang-up, so what has begun runs to its end."""
        cluster = self._cluster
        if cluster.control is None or not cluster.open:
            raise UnavailableError("The server is starting or shutting down.")
        try:
            return await cluster.control(control)
        except UserError as error:
            log.warning("A trainer's call failed: %s", error)
            raise RequestError(str(error)) from None


def add_trainer_routes(app: FastAPI, cluster: Cluster, may_load: MayLoad) -> None:
    trainer = TrainerCalls(cluster)

    def add(path: str, kind: type[Body], act: Callable[[Body], Awaitable[str]], summary: str, **more: object) -> None:
        async def route(request: Request) -> Response:
            """SGLang's clients read `success` and `message`, whatever the status."""
            try:
                may_load.check(request)
                if raw := await request.body():
                    check_is_json(request)
                message = await act(parse(raw or b"{}", kind, {}))
            except REFUSALS as error:
                refusal = explain(error)
                note_reason(refusal.reason)
                return json_response({"success": False, "message": refusal.message, **refusal.body()}, refusal.status)
            return json_response({"success": True, "message": message, **more})

        app.post(path, name=path[1:], description=summary, openapi_extra=body_spec(kind))(route)

    add("/pause_generation", PauseGeneration, trainer.pause, "Stop generating. New calls wait.", status="ok")
    add("/continue_generation", ContinueGeneration, trainer.go_on, "End a pause.", status="ok")
    add("/abort_request", AbortRequest, trainer.abort, "End calls, which return their tokens so far.")
    summary = "Load other weights: in place during a pause, and otherwise as /admin/rollout does."
    add("/update_weights_from_disk", UpdateWeights, trainer.load_folder, summary, num_paused_requests=0)
    add("/init_weights_update_group", InitGroup, trainer.join, "Join a trainer's process group.")
    add("/update_weights_from_distributed", UpdateFromGroup, trainer.receive, "Receive a bucket of new weights.")
    add("/destroy_weights_update_group", DestroyGroup, trainer.leave, "Leave a trainer's process group.")
    add("/release_memory_occupation", Occupation, trainer.release, "Lend the device's memory. New calls wait.")
    add("/resume_memory_occupation", Occupation, trainer.resume, "Take the device's memory back.")

    @app.get("/get_weight_version")
    async def get_weight_version() -> Json:
        """The trainer's name for the weights that new calls get, or else their fingerprint."""
        return {"weight_version": cluster.weight_version}

    @app.get("/v1/loads")
    async def loads() -> Json:
        """The prompts of each router. slime aborts again and again until there are none."""
        counts = [cluster.answerers["counts"](), *(await cluster.ask_peers("counts")).values()]
        return {"loads": [{"num_running_reqs": each["running"], "num_waiting_reqs": each["queued"]} for each in counts]}

"""What Baton asks of a running Ray cluster's hosts, before it places any stage on them."""

import logging
import os
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from logging.handlers import QueueHandler
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TypeVar

import psutil
import ray

from baton.common.errors import UserError
from baton.common.messages import Role
from baton.common.options import Options
from baton.common.plan.cards import Cards, Hosts
from baton.common.plan.layout import choose_layout, roles, shard_count
from baton.common.plan.memory import format_bytes
from baton.deploy.cluster.ray_session import local_gpu_bytes

log = logging.getLogger(__name__)

T = TypeVar("T")

_ROLES: tuple[Role, ...] = ("prefill", "decode")
_CARD_QUERY_SECONDS = 60.0
_SILENT_SECONDS = 15.0


def expected_gpus(given: Options, layers: int, resources: Mapping[str, float]) -> int:
    """The cluster's GPUs, with one for each rank whose host has yet to join.

    The count decides for good whether ranks share cards, so it must not depend on which hosts were the quickest.
    """
    gpus = int(resources.get("GPU", 0))
    if not gpus:
        return shard_count(given) if given.device == "cuda" else 0
    layout = choose_layout(given, layers, gpus)
    for role in roles(layout):
        ranks = layout.replicas(role) * layout.pp(role) * layout.tp(role)
        gpus += max(ranks - int(resources.get(f"baton_{role}", ranks)), 0)
    return gpus


def cluster_hosts(resource: str) -> Hosts:
    """Those that have joined. A rank takes one of `resource`, and one of its role's if any host offers that."""
    offers = [node["Resources"] for node in _nodes_with(resource)]
    role_slots = {
        role: tuple(int(min(offer[resource], offer.get(f"baton_{role}", 0))) for offer in offers)
        for role in _ROLES
        if any(f"baton_{role}" in offer for offer in offers)
    }
    return Hosts(tuple(int(offer[resource]) for offer in offers), role_slots)


def cluster_cards() -> Cards | None:
    """The GPUs that have joined. None if there are none, or a host does not tell their size."""
    task: Any = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(_gpu_bytes_of_host)
    asked = [task.options(label_selector={"ray.io/node-id": node["NodeID"]}).remote() for node in _nodes_with("GPU")]
    try:
        answers: list[list[int]] = ray.get(asked, timeout=_CARD_QUERY_SECONDS) if asked else []
    except ray.exceptions.RayError:
        return None
    if not (answers and all(answers)):
        return None
    return Cards.on(cluster_hosts("GPU"), [size for sizes in answers for size in sizes])


def _gpu_bytes_of_host() -> list[int]:
    if not os.environ.get("CUDA_VISIBLE_DEVICES"):  # Ray may hide them all from a task that asks for none
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    return local_gpu_bytes()


def nodes_offering(resources: Iterable[str]) -> set[str]:
    """Ray's ids of those that have all of these, whether or not they are free."""
    return set.intersection(*({node["NodeID"] for node in _nodes_with(name)} for name in resources))


def _nodes_with(resource: str) -> list[dict[str, Any]]:
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    return [node for node in nodes if node["Alive"] and node["Resources"].get(resource)]


def on_a_worker(read: Callable[[], T], timeout: float) -> T:
    """Reads a model on a host that runs stages, and so needs the weights anyway. That is this host, if it is one.

    Only the wait for such a host has the timeout, since a download may take any time.
    """
    workers = [node["NodeID"] for node in _nodes_with("CPU")]
    if _own_node() in workers:
        return read()
    worker = workers[0] if workers else _first_worker(timeout)
    there = {"ray.io/node-id": worker}
    # It asks for no CPU, since stages may hold them all. Its process ends with it, which frees what it has read.
    task: Any = ray.remote(num_cpus=0, max_calls=1, max_retries=0, label_selector=there)(_read_and_report)
    try:
        for reference in task.remote(read):
            result: T | UserError | _Line = ray.get(reference)
            if isinstance(result, UserError):
                raise result
            if not isinstance(result, _Line):
                return result
            log.info("%s", result.text)
    except ray.exceptions.RayTaskError:
        raise
    except ray.exceptions.RayError as error:
        raise UserError(f"The worker that was reading the model is gone ({type(error).__name__}); try again.") from None
    raise AssertionError("the task ends with its result")


class _Line(NamedTuple):
    text: str


def _read_and_report(read: Callable[[], T]) -> Iterator[T | UserError | _Line]:
    """Yields what `read` logs, and then its result. Ray would relay no output to a named cluster's router."""
    host = socket.gethostname()
    records: SimpleQueue[logging.LogRecord | None] = SimpleQueue()
    logger = logging.getLogger("baton")
    logger.setLevel(logging.INFO)
    logger.addHandler(QueueHandler(records))
    with ThreadPoolExecutor(1) as thread:
        reading = thread.submit(read)
        reading.add_done_callback(lambda _: records.put(None))
        while True:
            try:
                record = records.get(timeout=_SILENT_SECONDS)
            except Empty:  # a download logs nothing
                written = format_bytes(psutil.Process().io_counters().write_chars)
                yield _Line(f"On {host}: still opening the model, with {written} downloaded")
                continue
            if record is None:
                break
            yield _Line(f"On {host}: {record.getMessage()}")
    try:
        yield reading.result()
    except UserError as error:
        yield UserError(f"On the worker {host}: {error}")


def _own_node() -> str:
    node: str = ray.get_runtime_context().get_node_id()
    return node


def _first_worker(timeout: float) -> str:
    """Asking for a CPU also makes Ray's autoscaler start a host."""
    log.info("Waiting for a host with a CPU to join the Ray cluster")
    asked = ray.remote(num_cpus=1)(_own_node).remote()
    try:
        node: str = ray.get(asked, timeout=timeout)
    except ray.exceptions.GetTimeoutError:
        ray.cancel(asked)
        raise UserError(
            f"No host with a CPU for a stage joined the Ray cluster in {timeout:g} s; add a worker."
        ) from None
    return node

"""Starts or joins Ray so that it stays on loopback when local, reports to nobody, and leaves nothing behind.

Call it in a process that exists for Ray, on the main thread, and before Ray is imported. It changes the environment,
and a local Ray ends with all of the process's children.
"""

import asyncio
import ctypes
import logging
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from baton.common.errors import UserError
from baton.deploy.cluster import sweeper

if TYPE_CHECKING:
    from ray.job_config import JobConfig

log = logging.getLogger(__name__)

_OBJECT_STORE_BYTES = 80 << 20  # only small replies pass through it
_LONGEST_TEMP_FOLDER = 16  # Ray's sockets go under it, and a socket's path has room for 107 bytes
_HEAD_SECONDS = 10
_NODE_POLL_SECONDS = 5.0
_UNWANTED_STARTERS = ("start_monitor", "start_api_server")
"""The methods of Ray's private `Node` class that start its autoscaler and the server that sends usage reports."""
_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",  # even "disabled" is reported
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_DEDUP_LOGS": "0",
    "RAY_IGNORE_UNHANDLED_ERRORS": "1",  # the supervisor reports a stage's error itself, once
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}
_NORMAL_PRIORITY = {"RAY_worker_niceness": "0"}  # Ray's default is 15, at which any busy program takes a stage's cores


def local_gpus() -> int:
    return len(local_gpu_bytes())


def local_gpu_bytes() -> list[int]:
    """Of each GPU. Asks the driver, since importing torch would cost seconds and hundreds of megabytes."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, device, nbytes = ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    sizes = []
    for ordinal in range(count.value):
        failed = driver.cuDeviceGet(ctypes.byref(device), ordinal)
        if failed or driver.cuDeviceTotalMem_v2(ctypes.byref(nbytes), device):
            return []
        sizes.append(nbytes.value)
    return sizes


def local_environment(home: Path) -> dict[str, str]:
    """The variables for a local cluster's processes.

    A Ray head asks cloud metadata addresses who hosts it, even with usage statistics off, unless its HOME
    holds a ray_bootstrap_config.yaml. So it gets a HOME of its own, while the user's caches stay where they are.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    cache = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
    defaults = {
        "XDG_CACHE_HOME": cache,
        "HF_HOME": str(Path(cache, "huggingface")),
        "TRITON_HOME": str(Path.home()),
        "PYTHONUSERBASE": str(Path.home() / ".local"),
    }
    kept = {name: os.path.expanduser(os.environ.get(name, default)) for name, default in defaults.items()}
    return {
        **kept,
        **_QUIET,
        **_NORMAL_PRIORITY,
        "HOME": str(home),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this is what keeps Ray on loopback
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_memory_monitor_refresh_ms": "0",  # the memory plan, not Ray, decides who has too much
    }


@contextmanager
def without_autoscaler_or_reporter() -> Iterator[None]:
    """Keeps `ray.init` from starting its autoscaler, which binds a fixed port, and its usage reporter.

    A private cluster needs neither, but Ray has no setting for them. So this replaces two of its private methods, and
    it is the only place where Baton does that. If a later Ray lacks one, the process starts, with a warning. It still
    contacts nobody, because of `local_environment`.
    """
    from ray._private.node import Node

    def start_nothing(node: Node, **_: object) -> None:
        node._webui_url = ""  # `start_api_server` sets it, and `ray.init` reads it

    originals = {}
    for name in _UNWANTED_STARTERS:
        if hasattr(Node, name):
            originals[name] = getattr(Node, name)
            setattr(Node, name, start_nothing)
        else:
            log.warning("This version of Ray has no Node.%s, so it may start a process that Baton does not need.", name)
    try:
        yield
    finally:
        for name, original in originals.items():
            setattr(Node, name, original)


def _job_config() -> "JobConfig":
    """Ray would put our working directory first on each stage's path, where it could hide the installed package.

    It spares only the jobs of its own remote client, which differ in nothing else that we use.
    """
    from ray.job_config import JobConfig

    return JobConfig(_client_job=True)


@contextmanager
def local_ray(cpus: int, gpus: int) -> Iterator[Path]:
    """A private cluster, and a scratch folder that goes with it."""
    parent = tempfile.gettempdir()
    if len(parent) > _LONGEST_TEMP_FOLDER:
        parent = "/tmp"
    scratch = Path(tempfile.mkdtemp(prefix="baton-", dir=parent))
    sweeper_command = [sys.executable, "-P", sweeper.__file__, str(scratch)]
    sweeping = subprocess.Popen(sweeper_command, stdin=subprocess.PIPE, process_group=0)
    users_home = str(Path.home())
    os.environ.update(local_environment(scratch))
    import ray

    try:
        with _explained("Ray did not start"), without_autoscaler_or_reporter():
            ray.init(
                address="local",
                num_cpus=cpus,
                num_gpus=gpus,
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=False,
                logging_level=logging.ERROR,
                job_config=_job_config(),
                _node_ip_address="127.0.0.1",
                _temp_dir=str(scratch),
            )
        os.environ["HOME"] = users_home
        yield scratch
    finally:
        descendants = psutil.Process().children(recursive=True)
        ray.shutdown()
        for process in descendants:  # Ray only asks them to exit, which a frozen stage cannot do
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(descendants, timeout=0.2)
        shutil.rmtree(scratch, ignore_errors=True)
        sweeping.communicate()


@contextmanager
def joined_ray(address: str, cluster: str | None = None) -> Iterator[Path]:
    """Joins a running Ray. Yields the path of a scratch folder, which each host creates when it needs it.

    A named cluster's processes are found in a namespace of its own, and belong to no router's log.
    """
    os.environ.update(_QUIET)
    import ray

    try:
        with _explained(f"Cannot join the Ray cluster at {address} from this host"):
            if address != "auto":  # Ray itself would retry for minutes
                _check_reachable(address)
            ray.init(
                address=address,
                namespace=cluster and f"baton-{cluster}",
                log_to_driver=not cluster,
                logging_level=logging.ERROR,
                job_config=_job_config(),
                runtime_env={"env_vars": _NORMAL_PRIORITY},
            )
        yield Path("/tmp", f"baton-{secrets.token_hex(8)}")
    finally:
        ray.shutdown()


@contextmanager
def _explained(failure: str) -> Iterator[None]:
    """Ray raises errors of many types, whose first line has the cause."""
    try:
        yield
    except Exception as error:
        message = str(getattr(error, "strerror", None) or error)
        reason = message.strip().partition("\n")[0].rstrip(".")
        raise UserError(f"{failure}: {reason}.") from None


def _check_reachable(address: str) -> None:
    host, _, port = address.rpartition(":")
    socket.create_connection((host.strip("[]"), int(port)), _HEAD_SECONDS).close()


def head_address() -> str:
    import ray

    return str(ray.get_runtime_context().gcs_address)


async def own_node_lost(period: float = _NODE_POLL_SECONDS) -> None:
    """Returns once Ray has declared the router's own node dead. From then on, the router cannot start any stage."""
    import ray

    own = ray.get_runtime_context().get_node_id()
    while True:
        await asyncio.sleep(period)
        with suppress(ray.exceptions.RayError):  # a head that does not answer has declared nothing
            nodes = await asyncio.to_thread(ray.nodes)
            if not any(node["NodeID"] == own and node["Alive"] for node in nodes):
                return

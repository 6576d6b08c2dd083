"""Starts Baton or a peer on a free loopback port for the length of a benchmark."""

import os
import platform
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException
from pathlib import Path

import psutil

from baton.common.errors import UserError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
LLAMA_LOOKUP = "--spec-type ngram-simple --spec-ngram-simple-size-n 2 --spec-ngram-simple-size-m 3"
CORES = sorted(os.sched_getaffinity(0))
HOST = "127.0.0.1"
THAW_SECONDS = 1  # for the timers that fell due while a server was frozen
_START_SECONDS = 600
_STOP_SECONDS = 20


@dataclass(frozen=True)
class Launch:
    """A command, and the flags that tell it where to listen."""

    command: list[str]
    ready_path: str
    environment: dict[str, str] = field(default_factory=dict)
    address_flags: str = "--host {host} --port {port}"
    model: str | None = None  # what requests must call it, unless it is the first that the server lists


@dataclass(frozen=True)
class Server:
    port: int
    process: psutil.Process
    ready_seconds: float

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    def signal_all(self, number: signal.Signals) -> None:
        send_signal(process_family(self.process), number)


@contextmanager
def thawed(server: Server) -> Iterator[None]:
    """Servers are frozen outside their turns, since even an idle one interrupts the threads of another."""
    server.signal_all(signal.SIGCONT)
    time.sleep(THAW_SECONDS)
    try:
        yield
    finally:
        server.signal_all(signal.SIGSTOP)


def process_family(process: psutil.Process) -> list[psutil.Process]:
    """The process and all its descendants, or nothing once it has gone."""
    try:
        return [process, *process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def send_signal(processes: Sequence[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def baton(model: str, flags: Sequence[str] = ()) -> Launch:
    """Speculation is off unless `flags` name it: answers to random tokens loop, which flatters a drafter."""
    if not any(flag.startswith("--speculative") for flag in flags):
        flags = [*flags, "--speculative-algorithm", "none"]
    return Launch([sys.executable, "-m", "baton.deploy.command.cli", "serve", model, *flags], "/ready")


def llama_cpp(program: Path, gguf: Path, flags: Sequence[str] = (), slots: int = 16, slot_tokens: int = 4096) -> Launch:
    """All the cores, flash attention, and by default a slot for each request of the batch workload."""
    command = [str(program), "-m", str(gguf), "-t", str(len(CORES)), "-fa", "on"]
    command += ["-c", str(slot_tokens * slots), "-np", str(slots), *flags]
    return Launch(command, "/health", llama_environment(program))


def llama_environment(program: Path) -> dict[str, str]:
    """llama.cpp's libraries lie beside its programs."""
    folders = filter(None, [str(program.parent), os.environ.get("LD_LIBRARY_PATH")])
    return {"LD_LIBRARY_PATH": os.pathsep.join(folders)}


def vllm(program: Path, folder: Path, flags: Sequence[str], pool_gib: int) -> Launch:
    """In its faster dtype: without instructions for bfloat16, that is float32."""
    dtype = "bfloat16" if has_bfloat16() else "float32"
    environment = {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": HOST,
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "VLLM_CPU_KVCACHE_SPACE": str(pool_gib),
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, CORES)),
        "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
    }
    return Launch([str(program), "serve", str(folder), "--dtype", dtype, *flags], "/health", environment)


def pace(program: Path, folder: Path, flags: Sequence[str], pool_gib: int) -> Launch:
    """AMD's server, which needs instructions for bfloat16. Its engine listens on a port of its own."""
    command = [str(program), "--server_model", str(folder), "--serve_type", "continuous_batch"]
    command += ["--kv_cache_type", "SLAB_POOL", "--kv_cache_memory_gb", str(pool_gib), *flags]
    address_flags = "--router_host {host} --router_port {port} --server_host {host} --server_port {inner_port}"
    return Launch(command, "/v1/health", {"HF_HUB_OFFLINE": "1"}, address_flags, model=str(folder))


def model_folder(model: str) -> Path:
    """Downloads the model if need be, so that no server is timed doing it."""
    from huggingface_hub import snapshot_download

    if Path(model).is_dir():
        return Path(model)
    patterns = ["*.json", "*.safetensors", "*.jinja", "*.txt"]
    return Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns=["*/*"]))


def _processor() -> dict[str, str]:
    lines = [line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines()]
    return {key.strip(): value.strip() for key, _, value in lines}


def _features() -> list[str]:
    processor = _processor()
    flags = processor.get("flags", processor.get("Features", "")).split()  # x86, Arm
    return [flag for flag in ("avx2", "avx512f", "avx512_vnni", "avx512_bf16", "amx_bf16", "bf16") if flag in flags]


def has_bfloat16() -> bool:
    return any(feature.endswith("bf16") for feature in _features())


def machine() -> str:
    name = _processor().get("model name", platform.machine())
    return ", ".join([f"{len(CORES)} cores of {name}", *_features()])


def get(port: int, path: str) -> bytes | None:
    """The body of a 200 reply."""
    with suppress(OSError, HTTPException), closing(HTTPConnection(HOST, port, timeout=10)) as connection:
        connection.request("GET", path)
        reply = connection.getresponse()
        if reply.status == 200:
            return reply.read()
    return None


@contextmanager
def serving(launch: Launch) -> Iterator[Server]:
    """Yields once the server is ready, and leaves none of its processes behind. Its log is kept on a failure."""
    with socket.create_server((HOST, 0)) as outer, socket.create_server((HOST, 0)) as inner:
        port, inner_port = outer.getsockname()[1], inner.getsockname()[1]
    command = [*launch.command, *launch.address_flags.format(host=HOST, port=port, inner_port=inner_port).split()]
    with tempfile.NamedTemporaryFile(prefix="baton-benchmark-", suffix=".log", delete=False) as log:
        began = time.perf_counter()
        try:
            process = psutil.Popen(
                command, env=os.environ | launch.environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        except OSError as error:
            raise UserError(f"Could not run {command[0]}: {error.strerror}.") from None
    try:
        while get(port, launch.ready_path) is None:
            if process.poll() is not None or time.perf_counter() - began > _START_SECONDS:
                raise UserError(f"{command[0]} did not become ready.")
            time.sleep(0.1)
        yield Server(port, process, time.perf_counter() - began)
    except UserError as error:
        raise UserError(f"{error} The log of the server on port {port} is {log.name}.") from None
    finally:
        _stop(process)
    os.unlink(log.name)


def _stop(process: psutil.Popen) -> None:
    family = process_family(process)
    send_signal(family, signal.SIGCONT)  # a benchmark may have frozen them, and a frozen server cannot shut down
    send_signal([process], signal.SIGTERM)
    psutil.wait_procs([process], timeout=_STOP_SECONDS)
    send_signal(family, signal.SIGKILL)

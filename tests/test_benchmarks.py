import importlib
import pkgutil
import re
import signal
import sys
from pathlib import Path

import pytest

from benchmarks import servers
from benchmarks.gpu.targets import JOBS

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.mark.parametrize("name", sorted(path.stem for path in BENCHMARKS.glob("*.py")))
def test_a_benchmark_still_finds_what_it_imports(name):
    assert callable(getattr(importlib.import_module(f"benchmarks.{name}"), "main", None)) == (
        "__main__" in (BENCHMARKS / f"{name}.py").read_text()
    )


def test_every_job_of_the_gpu_benchmark_still_finds_what_it_imports():
    pytest.importorskip("triton")
    assert all(callable(pkgutil.resolve_name(job.function)) for job in JOBS)


def test_no_benchmark_imports_from_the_tests():
    importing = re.compile(r"(?m)^\s*(from|import) tests\b")
    assert [path.name for path in BENCHMARKS.rglob("*.py") if importing.search(path.read_text())] == []


STUB_SERVER = """
import http.server, pathlib, signal, sys

def shut_down(*_):
    pathlib.Path(sys.argv[1]).touch()
    sys.exit()

signal.signal(signal.SIGTERM, shut_down)
http.server.HTTPServer(("127.0.0.1", int(sys.argv[-1])), http.server.SimpleHTTPRequestHandler).serve_forever()
"""


def test_a_server_that_a_benchmark_left_frozen_still_shuts_down_by_itself(tmp_path):
    launch = servers.Launch([sys.executable, "-c", STUB_SERVER, str(tmp_path / "shut-down")], ready_path="/")
    with servers.serving(launch) as server:
        server.signal_all(signal.SIGSTOP)
    assert (tmp_path / "shut-down").exists()


@pytest.mark.parametrize(("features", "dtype"), [(["avx2"], "float32"), (["avx512f", "avx512_bf16"], "bfloat16")])
def test_vllm_runs_in_the_dtype_that_is_faster_on_the_processor(monkeypatch, features, dtype):
    monkeypatch.setattr(servers, "_features", lambda: features)
    assert servers.vllm(Path("vllm"), Path("model"), [], pool_gib=1).command[-2:] == ["--dtype", dtype]

"""These tests need a GPU. With TRITON_INTERPRET=1, those that only need Triton run on the CPU instead."""

import os

import pytest
import torch

from baton.common.transfer.nccl import configure_nccl

configure_nccl("127.0.0.1", timeout=60)


@pytest.fixture
def device():
    if os.environ.get("TRITON_INTERPRET") == "1":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return torch.device("cuda", 0)


@pytest.fixture
def gpu(device):
    if device.type != "cuda":
        pytest.skip("the interpreter cannot stand in for a GPU here")
    return device


@pytest.fixture(params=["float16", "bfloat16", "float32"])
def dtype(request, device):
    if device.type == "cpu" and request.param == "bfloat16":
        pytest.skip("the interpreter's bfloat16 products are wrong")
    return getattr(torch, request.param)


@pytest.fixture
def kernels(device, dtype):
    from baton.kernels.cuda.kernels import TritonKernels

    torch.manual_seed(0)
    return TritonKernels(device, dtype)


@pytest.fixture
def recorded_graphs(device, monkeypatch):
    """Under the interpreter, a capture records graphs too."""
    if device.type == "cpu":
        from tests.gpu.recorded import capture

        monkeypatch.setattr("baton.common.batching.graphs.StepGraphs.capture", capture)


@pytest.fixture
def small_chunks(monkeypatch):
    """Three tokens are a chunk already, so that small cases reach both kinds of attention kernel."""
    monkeypatch.setattr("baton.kernels.cuda.scratch.SHORT_QUERY", 2)

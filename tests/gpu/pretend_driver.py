"""Builds `pretend_driver.c`, and puts it in the place of CUDA's driver."""

import ctypes
import subprocess
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import pytest
import torch

from baton.common.transfer import cuda_driver, windows


@cache
def _library():
    triton = find_spec("triton") or pytest.skip("cuda.h comes with Triton")
    headers = Path(triton.origin).parent / "backends/nvidia/include"
    with TemporaryDirectory() as folder:
        command = ["c++", "-xc", "-shared", "-fPIC", f"-I{headers}", Path(__file__).with_suffix(".c")]
        subprocess.run([*command, "-o", f"{folder}/driver.so"], check=True)
        return ctypes.CDLL(f"{folder}/driver.so")


class PretendedDriver:
    def __init__(self, monkeypatch):
        self._monkeypatch, self._library = monkeypatch, _library()
        monkeypatch.setattr(cuda_driver, "_driver", _library)
        monkeypatch.setattr(cuda_driver, "_primary_context", cuda_driver._primary_context.__wrapped__)
        self.refuse("")

    def refuse(self, function):
        self._refused = ctypes.c_char_p.in_dll(self._library, "failing")  # which keeps the name alive
        self._refused.value = function.encode()

    @property
    def held(self):
        return ctypes.c_int.in_dll(self._library, "held").value

    def take_cpu_links(self):
        """Links between CPU mailboxes then use a GPU's windows, and every driver call that goes with them."""
        stream = SimpleNamespace(cuda_stream=cuda_driver.create_stream(0, -1))
        self._monkeypatch.setattr(torch.cuda, "current_stream", lambda gpu: stream)
        self._monkeypatch.setattr(windows, "open_window", lambda _, *place: windows.GpuWindow(0, *place))

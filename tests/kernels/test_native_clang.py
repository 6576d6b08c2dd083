import shutil
import subprocess
from pathlib import Path

import pytest

SOURCES = Path(__file__).parents[2] / "kernels/cpu/src"


@pytest.mark.skipif(not shutil.which("clang++"), reason="Clang is not installed")
def test_clang_reads_the_kernels_as_gcc_does():
    """The sources assert what the two have differed on: the alignment of a vector that may start at any float."""
    command = ["clang++", "-std=c++17", "-fsyntax-only", SOURCES / "isa_portable.cpp"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

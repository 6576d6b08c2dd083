import importlib
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.mark.parametrize("name", sorted(path.stem for path in BENCHMARKS.glob("*.py")))
def test_a_benchmark_still_finds_what_it_imports(name):
    assert callable(getattr(importlib.import_module(f"benchmarks.{name}"), "main", None)) == (
        "__main__" in (BENCHMARKS / f"{name}.py").read_text()
    )

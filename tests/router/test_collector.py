import asyncio
import gc
import weakref
from types import SimpleNamespace

import pytest

from baton.router import collector
from tests.router.test_cluster import until


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.mark.parametrize("grown", ["rss", "blocks"])
def test_old_garbage_is_collected_only_once_memory_has_grown(monkeypatch, grown):
    """Blocks grow alone while garbage fills the pages that earlier garbage left resident."""
    memory, thresholds = SimpleNamespace(rss=2**30, blocks=2**22), gc.get_threshold()
    monkeypatch.setattr("sys.getallocatedblocks", lambda: memory.blocks)
    monkeypatch.setattr(collector.psutil, "Process", lambda: SimpleNamespace(memory_info=lambda: memory))
    monkeypatch.setattr(collector, "_CHECK_SECONDS", 0.001)

    async def serve():
        collecting = asyncio.create_task(collector.collect_as_memory_grows())
        await asyncio.sleep(0)
        cycle = Cycle()
        garbage = weakref.ref(cycle)
        gc.collect()
        del cycle
        survivors = [[] for _ in range(300_000)]  # enough for Python's own rule
        await asyncio.sleep(0.01)
        assert garbage() and survivors
        vars(memory)[grown] *= 2
        await until(lambda: not garbage())
        collecting.cancel()

    try:
        asyncio.run(serve())
    finally:
        gc.unfreeze()
    assert gc.get_threshold() == thresholds

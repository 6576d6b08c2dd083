import asyncio
from types import SimpleNamespace as Fake

import pytest

from baton.common.errors import UserError
from baton.common.options import Options
from baton.deploy.cluster.cache_folder import check_cache_folder


def check(*, role="decode", started=False):
    """The path is a file on the second of two hosts."""
    hosts = [Fake(address=address) for address in ("first", "first", "second")]

    async def call(index, function, path):
        return "Not a directory" if hosts[index].address == "second" else None

    state = Fake(options=Options(kv_cache_dir="/kv"), started=started)
    asyncio.run(check_cache_folder(state, Fake(role=role, hosts=hosts, call=call)))


def test_a_bad_folder_stops_only_the_first_start_of_a_pipeline_that_would_use_it():
    with pytest.raises(UserError, match="--kv-cache-dir /kv cannot be used on second: Not a directory"):
        check()
    check(started=True)
    check(role="prefill")

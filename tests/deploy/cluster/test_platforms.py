import asyncio
from types import SimpleNamespace as Fake

from baton.common.errors import UserError
from baton.common.options import Options
from baton.common.runtime.actor import Loaded
from baton.deploy.cluster.platforms import announce_platforms


def group(role="decode", *, is_lost=False):
    heard = [set(), set()]

    async def call(index, function, *arguments):
        if is_lost:
            raise UserError("lost")
        function(Fake(cache_key=Fake(add_platforms=heard[index].update)), *arguments)

    return Fake(role=role, layout=True, hosts=["a", "b"], call=call, heard=heard)


def test_every_shard_with_a_folder_hears_of_other_hardware_whichever_starts_first():
    state = Fake(options=Options(kv_cache_dir="/kv"), platforms=set(), groups={"lost": group(is_lost=True)})

    def start(name, role, platform):
        state.groups[name] = group(role)
        asyncio.run(announce_platforms(state, [Loaded("", "triton", "", platform)]))
        return state.groups[name]

    first = start("decode-0", "decode", "H20")
    assert first.heard == [set(), set()]
    start("prefill-0", "prefill", "H100")
    assert first.heard == [{"H20", "H100"}] * 2
    assert start("decode-1", "decode", "H20").heard == first.heard

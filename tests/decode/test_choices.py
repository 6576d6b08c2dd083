"""What the choices of one long prompt cost, from the router through a real stream to the sampler."""

import asyncio
import tracemalloc
from queue import SimpleQueue

import msgspec

from baton.common import messages as m
from baton.common.stage.stage import Stage
from baton.common.transfer.control import ControlClient, ControlServer
from baton.common.transfer.credentials import Credentials
from baton.decode.sampling.penalties import Penalties
from baton.decode.scheduler import DecodeScheduler
from tests.router.dispatch.test_dispatcher import Router
from tests.support.schedulers import finish, layout, limits

PROMPT = range(1000, 21_000)


class PenalizingModel:
    def __init__(self):
        self.penalties = []

    def begin(self, opened, prepared):
        self.penalties.append(Penalties(opened))

    def extend_tables(self, works):
        pass


async def serve_until_all_run(router, scheduler, stage):
    heard, credentials = SimpleQueue(), Credentials("secret")
    server = ControlServer(heard.put, "127.0.0.1", credentials)
    client = ControlClient(server.address, credentials, 0)
    await client.send([])
    for _ in ("connected", "nothing"):
        await asyncio.to_thread(heard.get, timeout=60)
    while len(stage.model.penalties) < 256:
        for commands in router.take_commands().values():
            await client.send(commands)
            for command in (await asyncio.to_thread(heard.get, timeout=60)).commands:
                scheduler.command(command)
        step = scheduler.next_step(0.0)
        stage._bookkeep(msgspec.msgpack.decode(msgspec.msgpack.encode(step), type=m.Step))
        finish(scheduler, step)
        router.report(router.pipelines[0], *scheduler.take_events())
    await client.close()
    server.close()


def test_two_calls_of_128_choices_hold_less_than_a_copy_of_the_prompt_for_each():
    router = Router()
    scheduler = DecodeScheduler(layout("decode-0"), limits(pages=8192, max_running=512, chunk_tokens=8192))
    stage = Stage(layout("decode-0"), 0, PenalizingModel(), print, None, None)
    tracemalloc.start()
    try:
        for call in "ab":
            router.submit(call, PROMPT, n=128, repetition_penalty=1.1)
        asyncio.run(serve_until_all_run(router, scheduler, stage))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 256 * 4 * len(PROMPT)


def test_choices_that_wait_for_their_long_prompt_keep_no_other_call_in_the_router():
    router = Router()
    for call in "ab":
        router.submit(call, [5] * 130_000, n=128)
    router.submit("short")
    (commands,) = router.take_commands().values()
    assert commands[-1].prompt_length == 3

import asyncio
import json
from types import SimpleNamespace

import pytest

from baton.router.front.connection import Later
from baton.router.front.fragments import PART_BYTES
from baton.router.front.reply_body import Stencil, StreamedBody


@pytest.mark.parametrize("text", ["", "100%b", '\0"\\', "é\u2028"])
def test_a_stencil_gives_the_event_whatever_its_text_and_its_other_fields_hold(text):
    frame = Stencil({"model": "%s\0%", "text": Stencil.TEXT}).fill(text).decode()
    data, blank = frame.splitlines()
    assert (json.loads(data.removeprefix("data: ")), blank) == ({"model": "%s\0%", "text": text}, "")


class Wire:
    def __init__(self):
        self.flow, self.writes = SimpleNamespace(write_paused=False), []
        self.body = StreamedBody(self.send, SimpleNamespace(flow=self.flow, write=self.write, writes=Later(8)))

    def write(self, body):
        self.writes.append(body)

    async def send(self, message):
        self.write(message["body"])


def test_what_one_callback_adds_shares_a_write_and_nothing_is_added_for_a_client_that_is_behind():
    async def play():
        wire = Wire()
        for event in (1, 2):
            wire.body.add_events([event])
            wire.body.flush_soon()
        await asyncio.sleep(0)
        assert wire.writes == [b"data: 1\n\ndata: 2\n\n"] and wire.body.is_free
        wire.flow.write_paused = True
        assert not wire.body.is_free

    asyncio.run(play())


@pytest.mark.parametrize("turns", range(5))
def test_nothing_comes_between_the_writes_of_a_long_event_or_after_the_last(turns):
    long = "a" * 3 * PART_BYTES

    async def play():
        wire = Wire()
        wire.body.add_events([long])
        wire.body.flush_soon()
        wire.body.ping_while_silent(0, None)
        for _ in range(turns):
            await asyncio.sleep(0)
        wire.body.add_events(["end"])
        await wire.body.flush(more=False)
        await asyncio.sleep(0.005)
        wire.body.close()
        return wire.writes

    writes = asyncio.run(play())
    assert b"".join(writes) == b'data: "%b"\n\ndata: "end"\n\n' % long.encode()
    assert max(map(len, writes)) < 2 * PART_BYTES

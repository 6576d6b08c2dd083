import asyncio

from baton.common import messages as m
from baton.common.options import Options
from baton.decode.scheduler import DecodeScheduler
from baton.router.cluster import Cluster, Listing
from tests.support.schedulers import layout, limits


class Stream:
    """To an idle scheduler. After that many messages it swallows the rest, and raises nothing."""

    def __init__(self, messages):
        self.left, self.swallowed = messages, []
        self.scheduler, self.reports = DecodeScheduler(layout("decode-0"), limits()), asyncio.Queue()
        self.receive = self.reports.get

    async def send(self, commands):
        if not self.left:
            self.swallowed += commands
            return
        self.left -= 1
        for command in commands:
            self.scheduler.command(command)
        self.reports.put_nowait(m.Report(self.scheduler.take_events(), self.scheduler.status()))


def test_a_stream_is_given_up_only_once_it_has_gone_silent():
    async def serve():
        cluster, listing, stream = Cluster(Options(watchdog_timeout=0.01), 1), Listing("decode-0", "decode"), Stream(10)
        cluster.attach(listing, layout("decode-0"), stream)
        listening = asyncio.create_task(cluster.listen(listing))
        reason = await asyncio.wait_for(cluster.probe(listing), 60)
        listening.cancel()
        return reason, stream

    reason, stream = asyncio.run(serve())
    assert "silent" in reason
    assert stream.left == 0 < len(stream.swallowed)

import asyncio
from dataclasses import replace

import msgspec
import pytest

from baton.common import messages as m
from baton.decode.scheduler import DecodeScheduler
from baton.router.backend import Prompt
from baton.router.cluster import Cluster
from baton.router.membership import Membership, PipelineInfo
from tests.support.schedulers import layout, limits, resolved

DECODE = PipelineInfo("decode-0", "decode", 1, "ready", layout=layout("decode-0"))
PREFILL = PipelineInfo("prefill-0", "prefill", 1, "ready", layout=layout("prefill-0"), address="prefill")


class Stream:
    """To an idle scheduler. After that many messages it swallows the rest, and raises nothing."""

    def __init__(self, messages):
        self.left, self.swallowed = messages, []
        self.scheduler, self.reports = DecodeScheduler(layout("decode-0"), limits()), asyncio.Queue()

    async def receive(self):
        report = await self.reports.get()
        if isinstance(report, Exception):
            raise report
        return report

    async def send(self, commands):
        if not self.left:
            self.swallowed += commands
            return
        self.left -= 1
        for command in commands:
            self.scheduler.command(command)
        self.report(*self.scheduler.take_events())

    def report(self, *events):
        self.reports.put_nowait(m.Report(list(events), self.scheduler.status()))

    async def close(self):
        pass


def follow(cluster, connect, *pipeline_infos):
    listed = {each.id: each for each in pipeline_infos}
    cluster.follow(Membership(cluster.revision + 1, listed, {}, False, 1024, "", None), connect)
    cluster.open = True


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.001)


def test_a_stream_is_given_up_only_once_it_has_gone_silent():
    async def serve():
        cluster, stream = Cluster(resolved(watchdog_timeout=0.01), 1), Stream(10)
        follow(cluster, lambda _: stream, DECODE)
        await until(lambda: cluster.router_info().stream_failures)
        return cluster.router_info().stream_failures["decode-0", 1], stream

    failure, stream = asyncio.run(serve())
    assert "silent" in failure.reason and not failure.fatal
    assert stream.left == 0 < len(stream.swallowed)


def test_a_stream_that_is_opened_again_repeats_which_peers_have_ended():
    async def serve():
        cluster, first, second = Cluster(resolved(), 8), Stream(1), Stream(1)
        streams = {"": [first, second], "prefill": [Stream(0)]}
        follow(cluster, lambda address: streams[address].pop(0), DECODE, PREFILL)
        await until(lambda: cluster.live["decode-0"].status)
        follow(cluster, None, DECODE)
        await until(lambda: m.Forget(PREFILL.layout) in first.swallowed)
        first.reports.put_nowait(ConnectionError("broken"))
        await until(lambda: second.swallowed)
        assert second.swallowed == [m.Forget(PREFILL.layout)]

    asyncio.run(serve())


def test_a_stream_that_ends_is_opened_again_with_its_requests_and_no_pipeline_is_forgotten():
    async def serve():
        cluster, first, second, prefill = Cluster(resolved(), 8), Stream(1), Stream(1), Stream(0)
        streams = {"": [first, second], "prefill": [prefill]}
        follow(cluster, lambda address: streams[address].pop(0), DECODE, PREFILL)
        await until(lambda: cluster.live["decode-0"].status)
        cluster.submit([Prompt("a", [1], m.Sampling(9))], print)
        await until(lambda: any(isinstance(each, m.Open) for each in first.swallowed))
        first.reports.put_nowait(ConnectionError("broken"))
        await until(lambda: second.swallowed or cluster.router_info().stream_failures)
        assert [(type(each), each.attempt) for each in second.swallowed] == [(m.Open, 2)]
        assert (cluster.router_info().stream_failures, cluster.dispatcher.totals.sum("retries")) == ({}, 1)
        assert m.Forget(DECODE.layout) not in prefill.swallowed
        follow(cluster, None, replace(DECODE, state="starting", layout=None, restarts=1), PREFILL)
        await until(lambda: m.Forget(DECODE.layout) in prefill.swallowed)
        assert cluster.dispatcher.totals.sum("restarts") == 1

    asyncio.run(serve())


def test_a_pipeline_that_says_it_is_broken_gets_a_fatal_stream_failure():
    async def serve():
        cluster, stream = Cluster(resolved(), 1), Stream(0)
        follow(cluster, lambda _: stream, DECODE)
        stream.report(m.Broken("audit", "the detail"))
        await until(lambda: cluster.router_info().stream_failures)
        return cluster.router_info().stream_failures

    assert asyncio.run(serve()) == {("decode-0", 1): ("its audit failed: the detail", True)}


def test_a_listener_that_raises_ends_its_own_call_and_nothing_else():
    heard = []

    def listener(prompt, choice, event):
        heard.append((prompt.call_id, type(event)))
        if prompt.call_id == "bad" and isinstance(event, m.Generated):
            raise ValueError("its detokenizer broke")

    async def serve():
        cluster, stream = Cluster(resolved(prefill_replicas=0), 8), Stream(0)
        follow(cluster, lambda _: stream, DECODE)
        for name in ("bad", "good"):
            cluster.submit([Prompt(name, [1], m.Sampling(9))], listener)
        bad, good = cluster.live["decode-0"].requests
        grants = [m.Granted(request, 1, 0, False) for request in (bad, good)]
        tokens = [m.Generated(request, 1, 5) for request in (bad, bad, good)]
        stream.report(*grants, *tokens)
        await until(lambda: m.Abort(bad) in stream.swallowed)
        assert not cluster.router_info().stream_failures
        assert list(cluster.live["decode-0"].requests) == [good]
        assert cluster.dispatcher.trace_log.traces("bad")[0].outcome == "error"

    asyncio.run(asyncio.wait_for(serve(), 60))
    assert heard == [("bad", m.Generated), ("good", m.Generated), ("bad", m.Failed)]


def test_the_model_is_the_old_one_while_a_rollout_makes_calls_wait():
    async def shown(serving):
        cluster, models = Cluster(resolved(), 8), {"old": ("first", None), "new": ("second", None)}
        cluster.follow(Membership(0, {}, {}, False, 1024, serving, None, models), None)
        return cluster.model

    assert [asyncio.run(shown(serving)) for serving in ("old", None, "new")] == ["first", "first", "second"]


@pytest.mark.parametrize("caller", ["a call that gives up", "a load balancer"])
def test_while_no_version_serves_a_router_is_not_ready_and_tells_of_anyone_whom_it_holds_up(caller):
    async def serve():
        cluster = Cluster(resolved(), 8)
        cluster.follow(Membership(0, {}, {}, True, 1024, None, None), None)
        cluster.open = True
        assert not (cluster.ready or cluster.router_info().holds_calls)
        if caller == "a load balancer":
            cluster.note_turned_away()
        else:
            cluster.submit([Prompt("call", [1], m.Sampling(1))], print)
            cluster.abort("call")
        assert cluster.router_info().holds_calls
        cluster.follow(Membership(1, {}, {}, True, 1024, "new", None), None)
        assert not cluster.router_info().holds_calls

    asyncio.run(serve())


def test_a_shutdown_reaches_the_calls_that_wait_while_no_pipeline_is_up():
    async def serve():
        cluster, heard = Cluster(resolved(), 8), []
        cluster.open = True
        cluster.submit([Prompt("a", [1], m.Sampling(9))], lambda prompt, choice, event: heard.append(event))
        cluster.fail_all("It shut down.")
        return [event.error.message for event in heard]

    assert asyncio.run(serve()) == ["It shut down."]


@pytest.mark.parametrize("turns", range(4))
def test_a_report_that_arrives_as_its_epoch_ends_does_not_bring_the_epoch_back(turns):
    async def serve():
        cluster, stream = Cluster(resolved(), 8), Stream(1)
        follow(cluster, lambda _: stream, DECODE)
        await until(lambda: cluster.live["decode-0"].status)
        stream.report()
        for _ in range(turns):
            await asyncio.sleep(0)
        follow(cluster, None, replace(DECODE, state="starting", layout=None, restarts=1))
        await asyncio.sleep(0.01)
        return cluster.dispatcher.pipelines["decode"]

    assert asyncio.run(serve()) == []


def test_a_command_for_a_pipeline_with_no_stream_is_an_error_and_its_request_moves(caplog):
    async def serve():
        cluster, stream = Cluster(resolved(), 8), Stream(0)
        follow(cluster, lambda _: Stream(0), DECODE)
        dead = cluster.live["decode-0"]
        follow(cluster, None, replace(DECODE, state="starting", layout=None, restarts=1))
        cluster.stream_up(dead)
        cluster.submit([Prompt("a", [1], m.Sampling(9))], print)
        successor = replace(DECODE, layout=msgspec.structs.replace(DECODE.layout, epoch=2), restarts=1)
        follow(cluster, lambda _: stream, successor)
        await until(lambda: any(isinstance(each, m.Open) for each in stream.swallowed))
        assert cluster.dispatcher.pipelines["decode"] == [cluster.live["decode-0"]]
        assert cluster.dispatcher.totals.sum("missing_requests") == 1

    asyncio.run(serve())
    (error,) = [record.message for record in caplog.records if record.levelname == "ERROR"]
    assert "decode-0 epoch 1 has no stream for its commands (Open)" in error


def test_a_cache_is_flushed_even_if_its_stream_was_down_at_the_time():
    async def serve():
        cluster, streams = Cluster(resolved(), 8), [Stream(0), Stream(0)]
        first, second = streams
        follow(cluster, lambda _: streams.pop(0), DECODE)
        first.reports.put_nowait(ConnectionError("broken"))
        await until(lambda: cluster.router_info().stream_failures)
        await cluster.flush_cache()
        second.report()
        await until(lambda: any(isinstance(each, m.Flush) and each.at for each in second.swallowed))

    asyncio.run(serve())


def test_a_request_whose_command_was_lost_is_found_and_opened_again():
    class Forgetful(Stream):
        async def send(self, commands):
            await super().send([each for each in commands if not (isinstance(each, m.Open) and each.attempt == 1)])

    async def serve():
        cluster, stream = Cluster(resolved(watchdog_timeout=0.3), 8), Forgetful(1000)
        follow(cluster, lambda _: stream, DECODE)
        cluster.submit([Prompt("a", [1], m.Sampling(9))], print)
        await until(lambda: stream.scheduler.status().waiting)
        return cluster.dispatcher.totals.sum("missing_requests")

    assert asyncio.run(serve()) == 1


def test_a_stream_whose_own_code_fails_goes_down_with_a_fatal_stream_failure():
    async def serve():
        cluster = Cluster(resolved(), 1)
        follow(cluster, lambda _: 1 / 0, DECODE)
        await until(lambda: cluster.router_info().stream_failures)
        return cluster.router_info().stream_failures, cluster.ready

    assert asyncio.run(serve()) == ({("decode-0", 1): ("ZeroDivisionError in the router", True)}, False)


def test_a_long_report_is_delivered_in_order_with_turns_for_others_in_between():
    async def serve():
        cluster, stream, heard, seen = Cluster(resolved(prefill_replicas=0), 8), Stream(0), [], set()
        follow(cluster, lambda _: stream, DECODE)
        cluster.submit([Prompt("a", [1], m.Sampling(999))], lambda prompt, choice, event: heard.append(event.token))
        (request,) = cluster.live["decode-0"].requests
        stream.report(m.Granted(request, 1, 0, False), *(m.Generated(request, 1, token) for token in range(256)))
        while len(heard) < 256:
            seen.add(len(heard))
            await asyncio.sleep(0)
        return heard, seen

    heard, seen = asyncio.run(asyncio.wait_for(serve(), 60))
    assert heard == list(range(256)) and len(seen) > 4

"""The real dispatcher, told what its pipelines did by a script."""

import time

from baton.common import messages as m
from baton.router.backend import Prompt
from baton.router.cluster import Cluster
from baton.router.dispatch.records import Pipeline
from baton.router.intake.access_log import Refusals
from baton.router.membership import PipelineInfo
from baton.router.ops.peers import AllRouters
from baton.router.ops.requests import Requests
from baton.router.ops.roles import Roles
from tests.support.schedulers import resolved

EPOCH = 1_000_000.0  # scripts count seconds from here


def add_peer(front):
    """A second router, which the front's own can ask."""
    peer = Cluster(resolved(), max_queued=8, router=1)
    AllRouters(peer, Roles(peer, time.monotonic), Refusals())

    async def ask(question):
        return {1: peer.answerers[question.topic](*question.arguments)}

    front.cluster.routers, front.cluster.ask = {0: "here:8000", 1: "there:8000"}, ask
    return peer


class Story:
    """Events go to the request that arrived last, in its present attempt."""

    def __init__(self, cluster=None):
        self.cluster = cluster or Cluster(resolved(), max_queued=8)
        self.cluster._send = lambda pipeline, commands: None  # the script stands in for the pipelines' streams
        self.dispatcher = self.cluster.dispatcher
        self.requests = Requests(self.dispatcher.trace_log)
        self.up("prefill-0")
        self.up("decode-0")

    def flush(self, time):
        outputs = self.dispatcher.take_outputs(EPOCH + time)
        if self.cluster.observer:
            self.cluster.observer.observe(outputs)
        return outputs

    def up(self, name):
        role = name.partition("-")[0]
        pipeline = self.cluster.live[name] = Pipeline(role, m.Layout(name, 1, 1, ()))
        self.cluster.pipeline_infos[name] = PipelineInfo(name, role, 1, "ready", blocks=100)
        self.dispatcher.pipeline_up(pipeline)
        self.flush(0)
        self.status(name)

    def down(self, time, name):
        self.dispatcher.pipeline_down(self.cluster.live.pop(name), EPOCH + time, "it died")
        self.cluster.pipeline_infos[name].state = "starting"

    def status(self, name, held=0, cached=0, **counters):
        blocks = m.Blocks(100, 100 - held - cached, cached, held)
        self.cluster.live[name].status = m.Status(blocks, 0, 0, counters)

    def arrive(self, time, name="cmpl-a", prompts=(33,), n=1):
        sampling = m.Sampling(max_tokens=9)
        batch = [Prompt(name, [7] * size, sampling, index, n) for index, size in enumerate(prompts)]
        self.dispatcher.submit(batch, EPOCH + time)
        held = self.cluster.live["decode-0"].requests.values()
        self.choices = [choice for choice in held if choice.prompt.call_id == name]
        self.choice = self.choices[0]

    def tell(self, time, name, kind, *fields):
        pipeline = self.cluster.live[name]
        event = kind(self.choice.number, self.choice.attempt.number, *fields)
        self.dispatcher.report(pipeline, m.Report([event], pipeline.status), EPOCH + time)
        self.flush(time)

    def grant(self, time, start=0, cached=0, remote=True):
        self.tell(time, "decode-0", m.Granted, start, remote)
        if remote:
            self.tell(time, "prefill-0", m.Admitted, cached)

    def wait(self, time, name, cause):
        self.tell(time, name, m.Waiting, cause)

    def mark(self, time, event, pipeline="prefill-0", **details):
        self.choice.trace.mark(EPOCH + time, event, pipeline, **details)

    def chunk(self, start, end, spans, committed, source="prefill-0"):
        if spans and self.choice.waits_for == "prefill":
            self.tell(spans[0][0], source, m.Waiting, None)
        spans = tuple((EPOCH + began, EPOCH + ended) for began, ended in spans)
        self.tell(committed, "decode-0", m.Committed, start, end, source, (), spans)

    def token(self, time, finish=None):
        self.tell(time, "decode-0", m.Generated, 5, None, finish)

    def abort(self, time):
        self.dispatcher.abort(self.choice.prompt.call_id, None, None, EPOCH + time)
        self.flush(time)

    def read_prompt(self):
        """Queued for 1 s, two chunks on two stages for 3 s, 0.5 s in transfer, and 0.5 s for the last token."""
        self.grant(0.5)
        self.chunk(0, 16, [(1, 2), (2, 3)], 3.25)
        self.chunk(16, 32, [(2, 3), (3, 4)], 4.5)
        self.token(5)

    def detail(self, time=100, name="cmpl-a", index=0):
        return self.requests.detail(name, index, EPOCH + time)

    def waits(self, time=100):
        return {cause: seconds for cause, seconds in self.detail(time)["waits"].items() if seconds}

    def phases(self, time=100):
        return {phase: seconds for phase, seconds in self.detail(time)["phases"].items() if seconds}

"""The real decode scheduler on a `LocalPipeline`, with no router and no processes."""

import dataclasses
import queue
from collections import defaultdict, deque
from functools import partial

from msgspec.structs import replace

from baton.common import messages as m
from baton.common.plan.limits import scheduler_limits
from baton.common.stage.model import Forward
from baton.common.tokens import unpack
from baton.decode.scheduler import DecodeScheduler
from tests.support.schedulers import layout


class Generator:
    def __init__(self, pipeline, **changes):
        options, self.pipeline = pipeline.options, pipeline
        usual = {"headroom_tokens": 0, "chunk_tokens": 16, "max_running": 64, "attention_knee": 1e9, "lookahead": False}
        limits = dataclasses.replace(scheduler_limits(pipeline.config, options, pipeline.plan), **usual | changes)
        if speculator := pipeline.stages[-1][0].speculator:  # drafts are free, however slow this machine is
            speculator.prices.row = speculator.prices.round = lambda sequences, rows=0: 0.0
        self.scheduler = DecodeScheduler(layout("decode", len(pipeline.stages) if limits.lookahead else 1), limits)
        self.counters = self.scheduler.counters
        self.works = []
        self.prompt_logprobs = []
        self.settled = []  # each forward step's works, as they really ran, and its samples
        self.ahead = []  # the works that were launched before the scheduler had acted on their request's last
        self._launched = deque()
        self._prepared = queue.Queue()

    def generate(self, *opens):
        """Each request's tokens and logprobs. One that is preempted is opened again, as the router would."""
        scheduler, answers = self.scheduler, defaultdict(list)
        running = {each.request: replace(each, local=True) for each in opens}
        for each in running.values():
            scheduler.command(each)
        while (step := scheduler.next_step(0.0)) or running or self._launched:
            if step:
                self._launch(step)
            if self._launched and not (step and scheduler.limits.lookahead):
                self._settle(*self._launched.popleft())
            elif not step and not scheduler._events:
                scheduler.message(self._prepared.get(timeout=100), 0.0)
            while scheduler.limits.lookahead and not self._prepared.empty():
                scheduler.message(self._prepared.get(), 0.0)
            for event in scheduler.take_events():
                assert not isinstance(event, m.Failed), event
                if isinstance(event, m.Generated):
                    answers[event.request].append((event.token, event.logprob))
                    if event.finish:
                        del running[event.request]
                elif isinstance(event, m.Closed):
                    first = running[event.request]
                    tokens = first.tokens + [token for token, _ in answers[event.request]]
                    scheduler.command(replace(first, attempt=event.attempt + 1, tokens=tokens, parent=None))
        assert not scheduler.pool.counts().held
        return [answers[each.request] for each in opens]

    def _launch(self, step):
        for runner in self.pipeline.runners:
            for request in step.ends:
                runner.end(request)
            for begin in unpack(step.begins):
                runner.begin(begin, partial(self._prepared.put, m.Prepared(begin.request, begin.attempt)))
        self.works += step.works
        for work in step.works:
            sequence = self.scheduler._sequences[work.request]
            if work.start > max(sequence.done, sequence.prompt_end):
                self.ahead.append(work)
        self._launched.append((step, self.pipeline.step(step.works) if step.works else Forward()))
        for runner in self.pipeline.runners:
            for copy in step.copies:
                runner.copy(copy)

    def _settle(self, step, result):
        samples, scores = tuple(result.samples()), result.prompt_logprobs
        self.prompt_logprobs += [each.value for logprobs in scores for each in logprobs]
        if step.works:
            self.settled.append((result.real_works or step.works, samples))
        self.scheduler.message(m.StepDone(step.number, 0, None, (), 0, samples, scores), 0.0)


def ask(request, prompt, max_tokens=24, choice=0, parent=None, **sampling):
    settings = m.Sampling(max_tokens, **{"temperature": 0, "logprobs": 2} | sampling)
    return m.Open(request, 1, list(prompt), len(prompt), settings, choice, parent)

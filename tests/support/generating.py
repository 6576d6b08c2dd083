"""The real decode scheduler on a `LocalPipeline`, with no router and no processes."""

import queue
from collections import defaultdict
from functools import partial

from msgspec.structs import replace

from baton.common import messages as m
from baton.common.models.rope import short_context
from baton.common.plan.costs import sampled_rows
from baton.common.tokens import unpack
from baton.decode.scheduler import DecodeScheduler
from tests.support.schedulers import layout, limits


class Generator:
    def __init__(self, pipeline, **changes):
        options, self.pipeline = pipeline.options, pipeline
        usual = {
            "blocks": pipeline.plan.blocks,
            "page_size": options.page_size,
            "draft_tokens": options.draft_tokens,
            "sampled_rows": sampled_rows(options),
            "headroom_tokens": 0,
            "key_overlap": 1 if pipeline.config.taps else 0,
            "short_context": short_context(pipeline.config.ropes, options.context_length),
            "short_rope_offset": options.context_length,
        }
        if speculator := pipeline.stages[-1][0].speculator:  # drafts are free, however slow this machine is
            speculator.prices.row = speculator.prices.round = lambda sequences, rows=0: 0.0
        self.scheduler = DecodeScheduler(layout("decode"), limits(**usual | changes))
        self.counters = self.scheduler.counters
        self.works = []
        self.prompt_logprobs = []
        self._prepared = queue.Queue()

    def generate(self, *opens):
        """Each request's tokens and logprobs. One that is preempted is opened again, as the router would."""
        scheduler, answers = self.scheduler, defaultdict(list)
        running = {each.request: replace(each, local=True) for each in opens}
        for each in running.values():
            scheduler.command(each)
        while (step := scheduler.next_step(0.0)) or running:
            if step:
                self._run(step)
            else:
                scheduler.message(self._prepared.get(timeout=100), 0.0)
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

    def _run(self, step):
        for runner, shard in zip(self.pipeline.runners, self.pipeline.plan.shards, strict=True):
            for request in step.ends:
                runner.end(request)
            for begin in unpack(step.begins):
                runner.begin(begin, partial(self._prepared.put, m.Prepared(begin.request, begin.attempt)))
            for copy in step.copies:
                where = (0, copy.tokens), shard.layers, shard.heads
                runner.write_kv([copy.target], *where, runner.read_kv([copy.source], *where))
        self.works += step.works
        samples = scores = ()
        if step.works:
            result = self.pipeline.step(step.works)
            samples, scores = tuple(result.samples()), result.prompt_logprobs
            self.prompt_logprobs += [each.value for logprobs in scores for each in logprobs]
        self.scheduler.message(m.StepDone(step.number, 0, None, (), 0, samples, scores), 0.0)


def ask(request, prompt, max_tokens=24, choice=0, parent=None, **sampling):
    settings = m.Sampling(max_tokens, **{"temperature": 0, "logprobs": 2} | sampling)
    return m.Open(request, 1, list(prompt), len(prompt), settings, choice, parent)

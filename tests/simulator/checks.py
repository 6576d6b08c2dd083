"""Promises 1 to 5, checked from outside: from the messages, the steps and what clients receive."""

import math

from baton.common import messages as m
from baton.common.retention import Keeps
from baton.router.dispatch.fleet import VERSION_GONE
from baton.router.dispatch.holding import ABORTED
from tests.simulator.model import VOCABULARY, Tables, digest_after, draw, logprob, routed_experts
from tests.simulator.scenario import TRANSFER_TIMEOUT


class Client:
    """Promises 3, 4 and 5 for one prompt."""

    def __init__(self, request, prompt, world):
        self.request, self.prompt, self.world = request, prompt, world
        self.histories = [list(prompt) for _ in range(request.n)]
        self.ended = [False] * request.n
        self.version = None  # of its latest token

    def receive(self, prompt, choice, output):
        request, history = self.request, self.histories[choice]
        assert not self.ended[choice], "promise 5: news after the ending"
        failed = isinstance(output, m.Failed)
        self.ended[choice] = failed or bool(output.finish)
        if failed and output.error == ABORTED:
            self.world.seen["ended: aborted by a pause"] += 1
            assert self.world.supervisor.refits.wanted.aborts, "promise 5: an abort that nobody asked for"
            return
        if failed and output.error == VERSION_GONE:
            assert prompt.version in self.world.cut_versions, "promise 3: a call has lost its version"
            return
        if failed and output.error.code == "unavailable":
            self.world.seen["ended: error, no pipeline"] += 1
            assert self.world.scenario.restart_delay > 20 * TRANSFER_TIMEOUT, f"promise 3: {output.error}"
            return
        if failed:
            poisoned = max(self.prompt) >= VOCABULARY
            self.world.seen["ended: error, poisoned" if poisoned else "ended: error, failed three times"] += 1
            # One fault closes at most two attempts: a transfer's deadline, and then the loss of its pipeline.
            assert poisoned or self.world.faults + self.world.poisoned >= 2, f"promise 3: {output.error}"
            return
        first = len(history) == len(self.prompt)
        scenario, weights = self.world.scenario, self.world.weights_of(prompt.version)
        self.world.seen["call spans versions"] += self.version not in (None, prompt.version)
        self.version = prompt.version
        assert prompt.weight_version.endswith(prompt.version), "promise 4: it names other weights"
        self.world.seen["LongRoPE outgrown"] += not first and len(history) == scenario.short_context + 1
        expected = draw(digest_after(history, scenario, weights), request.sampling, choice, history)
        assert (output.token, output.logprob) == (expected.token, expected.logprob), "promise 4: other bits"
        if request.sampling.routed_experts:
            expected = routed_experts(history, scenario, weights, start=0 if first else len(history) - 1)
            assert output.routed_experts == expected, "promise 4: other experts"
        if first and request.scored and not choice:
            digests = [digest_after(history[:end], scenario, weights, len(history)) for end in range(1, len(history))]
            logprobs = list(map(logprob, digests, history[1:]))
            assert prompt.logprobs == logprobs, "promise 4: other prompt logprobs"
        assert request.scored or prompt.logprobs is None, "promise 5: prompt logprobs that nobody asked for"
        history.append(output.token)
        full = len(history) - len(self.prompt) == request.sampling.max_tokens
        finish = "stop" if output.token in request.sampling.stop_token_ids else "length" if full else None
        assert output.finish == finish, "promise 5: the wrong ending"
        if finish:
            self.world.seen["ended: complete"] += 1


class PipelineChecks:
    """Promises 1 and 2 for one epoch, and the bounds of its plan."""

    def __init__(self, scheduler, role):
        self.scheduler, self.role = scheduler, role
        self.computed = {}  # request: the first position that may still be run
        self.sampling = {}  # step number: its works that sample, each with its stay
        self.replies = {}  # step number: those of its ranks so far
        self.lags = {}  # request: by how much its work in flight has started earlier than planned
        self.tables = {}  # request: its tables, as the stages know them
        self.stays = {}  # request: (first attempt, [end of the committed prefix, where it must reach]), newest first
        self.referenced = {}  # step number: its pages
        self.exports = set()  # requests, each with an attempt

    def command(self, command):
        if isinstance(command, m.Read) and command.cached_only:
            self.exports.add((command.request, command.attempt))
            self.computed[command.request] = math.inf
        elif isinstance(command, m.Read):
            self.computed[command.request] = command.start - command.replay
        elif isinstance(command, m.Open):
            self.computed[command.request] = 0
            self.lags.pop(command.request, None)
            self.stays.setdefault(command.request, []).insert(0, (command.attempt, [None, len(command.tokens) - 1]))

    def reply(self, done):
        """A draft counts as computed once it is accepted. A token whose grammar mask was late must run again."""
        replies = self.replies.setdefault(done.number, [])
        replies.append(done)
        if len(replies) < self.scheduler.layout.tp:
            return
        samples = [sample for reply in replies for sample in reply.samples]
        for (work, stay), sample in zip(self.sampling.get(done.number, ()), samples, strict=False):
            if stay is not self.stays[work.request][0]:
                continue
            if self.computed[work.request] == work.known_end - self.lags.pop(work.request, 0):
                self.computed[work.request] += len(sample.tokens) - 1
            else:  # its next work was planned as if this one would draw from every row
                self.lags[work.request] = 1 + work.drafted - len(sample.tokens)
                self.computed[work.request] -= self.lags[work.request]

    def step(self, step):
        self.sampling[step.number] = [(work, self.stays[work.request][0]) for work in step.works if work.sample]
        limits = self.scheduler.limits
        for work in step.works:
            assert work.start >= self.computed[work.request], "promise 1: a token is computed twice"
            self.computed[work.request] = work.known_end
            if self.role == "decode" and not work.replays:
                committed = self.stays[work.request][0][1][0] or 0
                assert work.start >= committed, "promise 1: a committed row is written again"
        prompt_tokens = sum(len(work.tokens) - work.drafted - work.sample for work in step.works)
        assert prompt_tokens <= limits.chunk_tokens, "promise 3: a step is beyond the plan"
        rows = sum(work.sample + work.drafted for work in step.works)
        assert rows <= max(limits.sampled_rows, limits.max_running), "promise 3: a step is beyond the plan"
        assert len(step.works) <= limits.max_running, "promise 3: a step is beyond the plan"
        for request in step.ends:
            self.tables.pop(request, None)
        read, written = set(), set()
        for work in step.works:
            self.note_pages(work, read, written)
        for write in step.writes:
            written.update(*(extent.pages for extent in write.extents))
        for send in step.sends:
            read.update(*(extent.pages for extent in send.extents))
        for copy in step.copies:
            read.update(copy.sources)
            written.update(copy.targets)
        pool = self.scheduler.pool
        assert written.isdisjoint(pool.pages(list(pool._key_of))), "promise 4: a cached block is written"
        self.referenced[step.number] = read | written

    def note_pages(self, work, read, written):
        paging = self.scheduler.limits.paging
        if work.request not in self.tables:
            self.tables[work.request] = Tables(paging)
        tables = self.tables[work.request]
        tables.extend(work.new_blocks)
        for group, blocks in zip(paging.groups, tables.blocks, strict=True):
            oldest = paging.first_block(group, work.start)
            first_written = 0 if group.keeps is Keeps.SNAPSHOT else (work.start - work.slack) // paging.page_size
            only_reads = work.replays and group.keeps is Keeps.EVERY_TOKEN
            for number, pages in blocks.items():
                if number >= oldest:
                    (read if only_reads or number < first_written else written).update(pages)

    def events(self, events):
        for event in events:
            assert not isinstance(event, m.Broken), f"promise 2: {event.detail}"
            if (
                self.role == "prefill"
                or isinstance(event, m.Answered)
                or (event.request, event.attempt) in self.exports
            ):
                continue
            stay = next(stay for since, stay in self.stays[event.request] if since <= event.attempt)
            if isinstance(event, m.Granted):
                stay[0] = event.start if stay[0] is None else stay[0]
                assert event.start >= stay[0], "promise 1: a commit was undone"
            elif isinstance(event, m.Committed):
                assert stay[0] == event.start < event.end <= stay[1], "promise 1: chunks do not tile the prompt"
                stay[0] = event.end
            elif isinstance(event, m.Resumable):
                assert event.position <= stay[0], "promise 1: a resume point came before its rows"
            elif isinstance(event, m.Generated):
                assert stay[0] == stay[1], "promise 1: a token came before the whole prompt"

    def books(self):
        scheduler = self.scheduler
        scheduler.audit()
        blocks = scheduler.pool.counts()
        assert blocks.free + blocks.cached + blocks.held == blocks.total, "promise 2: the blocks do not add up"
        self.referenced = {
            number: referenced for number, referenced in self.referenced.items() if number in scheduler._inflight
        }
        held = set(scheduler.pool.pages(list(scheduler.pool._holders))) if self.referenced else None
        assert all(referenced <= held for referenced in self.referenced.values()), (
            "promise 2: a step names a page that is not held"
        )

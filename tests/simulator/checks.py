"""The five promises, checked from outside: from the messages, the steps and what clients receive."""

from baton.common import messages as m
from tests.simulator.model import VOCABULARY, digest_after, draw, logprob


class Client:
    """Promises 3, 4 and 5 for one request."""

    def __init__(self, request, world):
        self.request, self.world = request, world
        self.histories = [list(request.prompt) for _ in range(request.n)]
        self.ended = [False] * request.n

    def receive(self, output):
        request, history = self.request, self.histories[output.choice]
        assert not self.ended[output.choice], "promise 5: news after the ending"
        self.ended[output.choice] = bool(output.finish or output.error)
        if output.error:
            poisoned = max(request.prompt) >= VOCABULARY
            self.world.seen["ended: error, poisoned" if poisoned else "ended: error, failed three times"] += 1
            # One fault closes at most two attempts: a transfer's deadline, and then the loss of its pipeline.
            assert poisoned or self.world.faults + self.world.poisoned >= 2, f"promise 3: {output.error}"
            return
        first = len(history) == len(request.prompt)
        expected = draw(digest_after(history), request.sampling, output.choice, history)
        assert (output.token, output.logprob) == (expected.token, expected.logprob), "promise 4: other bits"
        if first and request.scored and not output.choice:
            scores = [logprob(digest_after(history[:end]), history[end]) for end in range(1, len(history))]
            assert output.prompt_logprobs == scores, "promise 4: other prompt logprobs"
        else:
            assert output.prompt_logprobs is None, "promise 5: prompt logprobs twice"
        history.append(output.token)
        full = len(history) - len(request.prompt) == request.sampling.max_tokens
        finish = "stop" if output.token in request.sampling.stop_token_ids else "length" if full else None
        assert output.finish == finish, "promise 5: the wrong ending"
        if finish:
            self.world.seen["ended: complete"] += 1


class PipelineChecks:
    """Promises 1 and 2 for one epoch, and the bounds of its plan."""

    def __init__(self, scheduler, role):
        self.scheduler, self.role = scheduler, role
        self.computed = {}  # request: the first position that may still be run
        self.stays = {}  # request: (first attempt, [end of the committed prefix, where it must reach]), newest first
        self.named = {}  # step number: its blocks

    def command(self, command):
        if isinstance(command, m.Read):
            self.computed[command.request] = command.start
        elif isinstance(command, m.Open):
            self.computed[command.request] = 0
            self.stays.setdefault(command.request, []).insert(0, (command.attempt, [None, len(command.tokens) - 1]))

    def step(self, step):
        limits, blocks = self.scheduler.limits, set()
        for work in step.works:
            assert work.start >= self.computed[work.request], "promise 1: a token is computed twice"
            self.computed[work.request] = work.start + len(work.tokens)
        prompt_tokens = sum(len(work.tokens) - work.sample for work in step.works)
        assert prompt_tokens <= limits.chunk_tokens, "promise 3: a step is beyond the plan"
        assert len(step.works) <= limits.max_running, "promise 3: a step is beyond the plan"
        for part in (*step.works, *step.writes, *step.sends):
            blocks.update(part.blocks)
        for copy in step.copies:
            blocks.update((copy.source, copy.target))
        self.named[step.number] = blocks

    def events(self, events):
        for event in events:
            assert not isinstance(event, m.Broken), f"promise 2: {event.detail}"
            if self.role == "prefill":
                continue
            stay = next(stay for since, stay in self.stays[event.request] if since <= event.attempt)
            if isinstance(event, m.Granted):
                stay[0] = event.start if stay[0] is None else stay[0]
                assert event.start >= stay[0], "promise 1: a commit was undone"
            elif isinstance(event, m.Committed):
                assert stay[0] == event.start < event.end <= stay[1], "promise 1: chunks do not tile the prompt"
                stay[0] = event.end
            elif isinstance(event, m.Generated):
                assert stay[0] == stay[1], "promise 1: a token came before the whole prompt"

    def books(self):
        scheduler = self.scheduler
        scheduler.audit()
        blocks = scheduler.pool.counts()
        assert blocks.free + blocks.cached + blocks.held == blocks.total, "promise 2: the blocks do not add up"
        self.named = {number: named for number, named in self.named.items() if number in scheduler._flights}
        held = scheduler.pool._holders.keys()
        assert all(named <= held for named in self.named.values()), "promise 2: a step names a block that is not held"

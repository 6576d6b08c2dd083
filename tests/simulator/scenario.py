"""Everything about a run that its seed decides beforehand: the cluster, the traffic and which faults are on."""

import random
from dataclasses import dataclass, field, replace

import msgspec

from baton.common import messages as m
from baton.common.retention import Group, Keeps, Paging, Retention
from baton.common.scheduler.limits import Limits
from baton.router.backend import Prompt
from tests.simulator.model import (
    KILLING_TOKEN,
    LAYERS,
    MOST_DRAFT_TOKENS,
    NAN_TOKEN,
    QUERY_HEADS,
    RAISING_TOKEN,
    SHORT_ROPE_OFFSET,
    VOCABULARY,
)

FAULTS_END = 60.0
TRANSFER_TIMEOUT = 200.0  # far above what a healthy transfer takes, as in production
RATES = {"step_failure": 0.02, "delayed": 0.06, "repeated": 0.08, "lost": 0.03, "corrupt": 0.03}
RARE = {"lost_step": (0.1, 0.02), "cut_link": (0.12, 0.1), "frozen": (0.12, 0.1)}  # the share of seeds, and the rate


@dataclass
class Request:
    at: float
    prompts: list[list[int]]
    sampling: m.Sampling
    n: int
    scored: bool
    abort_at: float | None = None
    priority: int = 0
    cache_salt: str = field(default="", repr=False)

    def as_prompts(self, name):
        top_logprobs = 1 if self.scored else None
        call = {"priority": self.priority, "cache_salt": self.cache_salt}
        return [
            Prompt(name, tokens, self.sampling, index, self.n, top_logprobs, **call)
            for index, tokens in enumerate(self.prompts)
        ]


def make_layout(rng, name, epoch, stages, tp):
    cuts = [0, *sorted(rng.sample(range(1, LAYERS), stages - 1)), LAYERS]
    shards = []
    for stage in range(stages):
        for rank in range(tp):
            heads = rank * QUERY_HEADS // tp, (rank + 1) * QUERY_HEADS // tp
            address = f"{name}/{len(shards)}@{epoch}"
            shards.append(m.Shard(f"{name}/{len(shards)}", address, (cuts[stage], cuts[stage + 1]), heads))
    return m.Layout(name, epoch, tp, tuple(shards))


def _retentions(rng):
    """Of each layer."""
    every_token, snapshot = Retention(), Retention(Keeps.SNAPSHOT)
    window, other_window = (Retention(Keeps.WINDOW, rng.choice((1, 2, 3, 5, 9))) for _ in range(2))
    kind = rng.random()
    if kind < 0.25:
        return (every_token,) * LAYERS
    if kind < 0.65:
        return tuple(rng.sample((every_token, window, snapshot), LAYERS))
    return tuple(rng.choices((every_token, window, other_window, snapshot), k=LAYERS))


def _paging(rng, retentions, page, chunk):
    """Each role packs its pages in its own way. A snapshot weighs more than a chunk."""
    groups = []
    for retention in sorted(set(retentions)):
        nbytes = retentions.count(retention) * (4 * chunk + 1 if retention.keeps is Keeps.SNAPSHOT else 1)
        pages = rng.choice((1, 1, 2, 3)) if len(set(retentions)) > 1 else 1
        groups.append(Group(retention, pages, nbytes))
    return Paging(page, tuple(groups), ahead_tokens=rng.choice((1, chunk, 3 * chunk)))


class Scenario:
    def __init__(self, rng, retentions=None):
        self.replicas = {"prefill": rng.choice((0, 1, 1, 1, 2, 2, 3)), "decode": rng.choice((1, 1, 2, 3))}
        self.stages = {role: rng.choice((1, 1, 2, 2, 3)) for role in self.replicas}
        self.tp = {role: rng.choice((1,) * 14 + (2, 2, 4)) for role in self.replicas}
        self.local_fallback = rng.random() < 0.5
        self.max_backlog = rng.choice((1, 5000, 1 << 30, 1 << 30))  # for one request, two, or all
        self.max_queued = rng.choice((2, 100, 100))
        self.rates = {fault: rate for fault, rate in RATES.items() if rng.random() < 0.3}
        self.rates |= {fault: rate for fault, (share, rate) in RARE.items() if rng.random() < share}
        self.restart_delay = rng.choice((0,) * 18 + (2 * TRANSFER_TIMEOUT, 25 * TRANSFER_TIMEOUT))
        self.crashes = [rng.uniform(0, FAULTS_END / 2) for _ in range(rng.choice((0, 0, 1, 1, 2, 3)))]
        self.retirements = [rng.uniform(0, FAULTS_END / 2) for _ in range(rng.random() < 0.15)]
        self.flushes = [rng.uniform(0, FAULTS_END / 2) for _ in range(rng.random() < 0.1)]
        self.routers = rng.choice((1, 1, 2, 3))
        self.router_deaths, self.stream_breaks, self.supervisor_deaths, self.rollouts = (
            [rng.uniform(0, FAULTS_END / 3) for _ in range(rng.choice((1, 1, 2)))] if rng.random() < 0.15 else []
            for _ in range(4)
        )
        # Steps above this size run out of memory for good. With TP, any failed step would cost the pipeline.
        self.largest_step = rng.randint(1, 4) if rng.random() < 0.1 and set(self.tp.values()) == {1} else None
        self.requests = self._traffic(rng)
        # This generator, and what is not drawn at all, leave the seeds that tests name as they are.
        extras = random.Random(repr(self.requests).replace(", routed_experts=False", ""))
        for each in self.requests[::2]:
            each.sampling = msgspec.structs.replace(each.sampling, routed_experts=True)
        if extras.random() < 0.06:  # one that can be a donor
            prompt = [extras.randrange(VOCABULARY) for _ in range(extras.randint(30, 48))]
            self.requests.insert(0, Request(0, [prompt], m.Sampling(max_tokens=2), extras.choice((1, 1, 2)), False))
        self.short_context = 0
        if extras.random() < 0.15:
            self.short_context = len(extras.choice(self.requests).prompts[0]) + extras.randrange(4)
        is_crowded = not retentions and extras.random() < 0.05
        if is_crowded:  # its second choice gets a place only when the first has moved on
            prompt = [extras.randrange(VOCABULARY) for _ in range(extras.randint(2, 6))]
            self.requests = [
                Request(0, [prompt[::-1]], m.Sampling(5), 1, False),
                Request(0, [prompt], m.Sampling(12), 2, False),
            ]
        page, chunk = rng.choice((1, 2, 3, 4)), rng.choice((2, 3, 4, 5, 8, 16))
        longest = max(len(prompt) + each.sampling.max_tokens - 1 for each in self.requests for prompt in each.prompts)
        self.retentions = retentions or _retentions(extras)
        pagings = {role: _paging(extras, self.retentions, page, chunk) for role in self.replicas}
        rewritten_tokens = extras.choice((0, 1, 3))
        need = {role: paging.pages_for(longest) for role, paging in pagings.items()}

        def budget(paging, chunks):
            return chunks * chunk * paging.token_bytes + 2 * paging.largest_point

        self.limits = {
            role: Limits(
                pages=need[role] + rng.choice((0, 0, 2, need[role], 4 * need[role])),
                paging=pagings[role],
                chunk_tokens=chunk,
                max_running=2 if is_crowded else rng.choice((1, 3, 8, 8)),
                sending_bytes=budget(pagings[role], rng.choice((2, 2, 4, 8))),
                staging_bytes=budget(pagings[role], rng.choice((2, 3, 8, 8))),
                transfer_timeout=TRANSFER_TIMEOUT,
                attention_knee=50.0,
                prefix_cache=rng.random() < 0.85,
                local_tokens=rng.choice((0, 0, 0, 2, 6)),
                lookahead=role == "decode" and self.stages[role] == self.tp[role] == 1 and rng.random() < 0.5,
                max_grants=rng.choice((1, 2, 32)),
                max_passes=rng.choice((1, 16)),
                headroom_tokens=rng.choice((0, 0, 2)),
                tokens_between_points=extras.choice((3, 5, 8, 100)),
                rewritten_tokens=rewritten_tokens,
                short_context=self.short_context,
                short_rope_offset=SHORT_ROPE_OFFSET,
            )
            for role in self.replicas
        }
        self.drafter = None
        if not self.limits["decode"].lookahead:
            self._speculate(rng)

    def look_ahead(self):
        """With any layout and any drafter."""
        self.limits["decode"] = replace(self.limits["decode"], lookahead=True)

    def _speculate(self, rng):
        self.drafter = rng.choice((None, "right", "wrong", "erratic", "erratic"))
        if self.drafter:
            decode = self.limits["decode"]
            rows = decode.max_running + rng.choice((1, 3, 16))
            self.limits["decode"] = replace(
                decode, draft_tokens=rng.choice((1, 3, MOST_DRAFT_TOKENS)), sampled_rows=rows
            )
            overlap = int(rng.random() < 0.3)
            self.limits = {role: replace(limits, key_overlap=overlap) for role, limits in self.limits.items()}

    def _traffic(self, rng):
        requests, spread = [], rng.choice((1, 10, FAULTS_END / 2))
        for _ in range(rng.randint(2, 4)):
            shared = rng.choice(requests).prompts[0][: rng.randint(0, 16)] if requests else []
            prompt = shared + [rng.randrange(VOCABULARY) for _ in range(rng.randint(0 if shared else 1, 11))]
            sampling = m.Sampling(
                max_tokens=rng.choice((1, 2, 3, 5, 10)),
                seed=rng.randrange(3),
                stop_token_ids=(0,) * (rng.random() < 0.2),
                presence_penalty=float(rng.random() < 0.2),
                grammar="any" if rng.random() < 0.1 else None,
            )
            at = rng.uniform(0, spread)
            abort_at = at + rng.expovariate(0.1) if rng.random() < 0.2 else None
            n, scored, priority = rng.choice((1, 1, 1, 1, 2, 3)), rng.random() < 0.2, rng.choice((0, 0, 0, 0, -1, 1))
            requests.append(Request(at, [prompt], sampling, n, scored, abort_at, priority))
        if rng.random() < 0.15:
            victim = rng.choice(requests)
            (prompt,) = victim.prompts
            prompt[rng.randrange(len(prompt))] = rng.choice((NAN_TOKEN, RAISING_TOKEN, KILLING_TOKEN))
            victim.n = 1
        if rng.random() < 0.1:
            batch = [[rng.randrange(VOCABULARY) for _ in range(rng.randint(1, 4))] for _ in range(6)]
            requests.append(Request(0, batch, m.Sampling(max_tokens=1), 1, False))
        return requests

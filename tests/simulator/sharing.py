"""Shared prefixes: traffic that has them, and checks on the waits, the salts and what routers are told."""

import random
from array import array
from dataclasses import replace

from baton.common.scheduler.followers import PATIENCE
from baton.common.scheduler.keys import is_landmark, point_name, rows_name
from baton.common.scheduler.links import HEARTBEAT
from baton.common.scheduler.sequence import Phase
from baton.router.dispatch.placement import by_prefix_and_load
from tests.simulator.model import VOCABULARY
from tests.simulator.scenario import TRANSFER_TIMEOUT

SHARE_OF_SEEDS = 0.25
OWN_SALT = "a tenant with one request"
_NEVER = 1 << 30


def share_prefixes(scenario, seed):
    """Returns whether this seed has them. It leaves the other seeds as they would be with no sharing at all."""
    rng = random.Random(f"siblings {seed}")
    shares = rng.random() < SHARE_OF_SEEDS
    least = rng.choice((1, 1, 2, 4)) if shares else _NEVER
    for role, limits in scenario.limits.items():
        scenario.limits[role] = replace(limits, least_shared_tokens=least)
    if shares:
        _add_siblings(scenario, rng)
    return shares


def choose_policy(shares_prefixes, seed):
    """No queue here is long enough to turn a request away from its prefix, so some seeds have a policy that does."""
    return _away_from_prefixes if shares_prefixes and seed % 2 else by_prefix_and_load


def _away_from_prefixes(candidates, worth):
    return min(candidates, key=lambda pipeline: (worth.get(pipeline, 0), pipeline.last_chosen))


def _add_siblings(scenario, rng):
    """Requests that part from the longest one, and come with it or later. They are no longer, so they fit the pools."""
    scenario.replicas["decode"] = max(scenario.replicas["decode"], rng.choice((1, 2, 2)))
    for role, limits in scenario.limits.items():
        if rng.random() < 0.6:
            scenario.limits[role] = replace(limits, pages=3 * limits.pages, max_running=max(limits.max_running, 3))
    if scenario.drafter:
        decode = scenario.limits["decode"]
        scenario.limits["decode"] = replace(decode, sampled_rows=max(decode.sampled_rows, decode.max_running + 1))
    eldest = max(scenario.requests, key=lambda request: len(request.prompts[0]))
    tokens = [token % VOCABULARY for token in eldest.prompts[0]]
    has_state = any(each.window != 1 for each in scenario.retentions)  # or any position is a hit, in an empty cache
    for number in range(rng.randint(1, 3)):
        shared = rng.randint(len(tokens) // 2, len(tokens))
        prompt = tokens[:shared] + [rng.randrange(VOCABULARY) for _ in tokens[shared:]]
        at = eldest.at + rng.choice((0, 0, rng.uniform(0, 3), rng.uniform(0, 30), rng.uniform(10, 40)))
        abort_at = at + rng.expovariate(0.2) if rng.random() < 0.15 else None
        salt = OWN_SALT if number == 2 and has_state else ""
        sibling = replace(eldest, at=at, prompts=[prompt], n=1, scored=False, abort_at=abort_at, cache_salt=salt)
        scenario.requests.append(sibling)


class WaitChecks:
    """For one epoch: nobody waits long for a prompt that stands still."""

    def __init__(self, node):
        self.scheduler, self.world = node.scheduler, node.world
        self.since = {}  # follower: its leader with that one's positions, and when they were first seen

    def at_rest(self):
        since = {}
        for sequence, wait in self.scheduler.followers._waits.items():
            assert sequence.phase is Phase.FOLLOWING and not any(sequence.tables.held()), "promise 2: a follower holds"
            queue_ahead = self.scheduler.counters["prompt_tokens_computed"] if wait.leader.runnable else None
            state = wait.leader, wait.leader.done, wait.leader.stored, wait.leader.waits_for, queue_ahead
            last_state, began = self.since.get(sequence, (None, None))
            since[sequence] = state, began if state == last_state else self.world.now
            longest = (PATIENCE + 2 * HEARTBEAT) * TRANSFER_TIMEOUT  # a tick starts its clock, and another ends it
            assert self.world.now - since[sequence][1] <= longest, "promise 6: it waits for a prefix without a bound"
        self.since = since


def check_origins(trace, request, seen):
    assert sum(trace.cached_from.values()) == trace.cached_tokens < trace.prompt_tokens, "the origins do not add up"
    assert request.cache_salt != OWN_SALT or not trace.cached_tokens, "a prefix crossed from one salt to another"
    seen.update(f"prefix from: {origin}" for origin in trace.cached_from)
    seen["moved to an older request's prefix"] += any(mark["event"] == "moved" for mark in trace.timeline)


def check_index(router, node, record):
    """Once all is at rest, a router knows just what the pipeline has."""
    scheduler = node.scheduler
    paging, names = scheduler.limits.paging, []
    pools = [scheduler.pool, *(tier.catalog for tier in scheduler.tiers.all if tier.catalog)]
    for group, key in [entry for pool in pools for entry in pool._block_of]:
        if paging.has_points and group == len(paging.groups) - 1:
            names.append(point_name(key))
        elif paging.keeps_every_token and group == 0 and is_landmark(key):
            names.append(rows_name(key))
    member = router.dispatcher.prefixes._members[record]
    assert member.held == set(array("Q", b"".join(names))), "a router is wrong about what a pipeline has"
    assert not member.claims, "a claim outlives its request"

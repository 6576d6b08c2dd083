import logging
import math
from collections import Counter
from dataclasses import replace
from unittest import mock

import msgspec
import pytest

from baton.common import messages as m
from baton.common.retention import Retention
from baton.common.scheduler import links
from baton.common.scheduler.ledger import Chunk
from baton.common.scheduler.sequence import Phase
from baton.common.scheduler.switchboard import Switchboard
from baton.decode.scheduler import DecodeScheduler
from baton.deploy.cluster.reconciler import Reconciler
from baton.prefill.scheduler import PrefillScheduler
from baton.router.dispatch import roll_call
from baton.router.dispatch.fleet import Fleet
from tests.simulator import world
from tests.simulator.model import LAYERS

EVERY_TOKEN = (Retention(),) * LAYERS  # as when the seeds that are named below found their bugs
SEEDS = range(2500)
PATHS = [
    *(f"fault: {name}" for name in ("abort", "step failure", "delayed", "repeated", "reordered", "lost", "corrupt")),
    *(f"fault: crash{where}, {role}" for where in ("", " inside a step") for role in ("prefill", "decode")),
    *(f"recovery: {name}" for name in ("preemptions", "transfer timeouts", "pieces dropped", "pieces corrupt")),
    *(f"recovery: {name}" for name in ("fetches committed", "prompt resumed", "stream continued", "retried alone")),
    "recovery: step retried smaller",
    "recovery: admitted on donated blocks",
    *(f"wish: {name}" for name in ("scale", "retire", "cancel", "refused")),
    *(f"fault: {name}" for name in ("lost step", "cut link", "frozen")),
    *(f"recovery: {name}" for name in ("link closed", "read by decode", "late mask")),
    "ended: error, no pipeline",
    *(f"fault: {name}" for name in ("router killed", "router lost in silence", "stream broken", "supervisor killed")),
    *("calls wait for a rollout", "another version serves", "calls cut after their time"),
    "recovery: stream opened again",
    *("fault: command swallowed", "fault: ending swallowed", "recovery: found missing"),
    "call kept on an old version",
    "ended: with its router",
    "ended: 429",
    "ended: error, poisoned",
    *("block copied", "snapshot copied with its work", "tokens replayed", "resume point fetched"),
    "recovery: resume points committed",
    *(f"prefix from: {origin}" for origin in ("pool", "pipeline", "waited")),
    *("fetch from prefill", "fetch from decode", "resume point kept for another request"),
    *("recovery: prefix waits", "recovery: prefix waits cut short"),
    "row planned ahead",
    *(f"ahead: with {name}" for name in ("a penalty", "a grammar", "a draft", "ranks", "stages")),
    "ahead: lag on the device",
    "LongRoPE outgrown",
    *(f"draft: {name}" for name in ("right", "wrong", "erratic", "accepted")),
]


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.CRITICAL, "baton")


@pytest.mark.timeout(900)
def test_every_seed_keeps_the_six_promises_and_every_path_is_taken():
    seen = Counter()
    for seed in SEEDS:
        seen.update(world.simulate(seed))
    assert [path for path in PATHS if seen[path] < 20] == []


def test_a_call_that_comes_just_as_its_version_is_cut_gets_its_ending():
    assert world.simulate(1327)["another version serves"]


def test_tokens_that_ran_before_a_late_grant_do_not_count_as_cached():
    assert world.simulate(2027)["ended: complete"]


def test_a_prompt_cut_off_from_both_its_router_and_its_receiver_ends_by_timeout():
    seen = world.simulate(0, EVERY_TOKEN)
    assert seen["fault: stream broken"] and seen["fault: crash, decode"] and seen["recovery: transfer timeouts"]


def test_half_a_chunk_from_a_failed_step_holds_up_no_link_while_its_router_is_away():
    seen = world.simulate(171237, EVERY_TOKEN)
    assert seen["fault: step failure"] and seen["fault: stream broken"]


def test_a_draft_that_returns_after_its_request_was_opened_anew_counts_for_nothing():
    seen = world.simulate(22, EVERY_TOKEN)
    assert seen["fault: step failure"] and seen["draft: accepted"]


def test_a_prompt_that_owes_only_a_resume_point_is_known_to_wait_for_its_link():
    assert world.simulate(987)["recovery: resume points committed"]


@pytest.mark.parametrize("seed", [1671, 17200])
def test_a_donor_that_waits_for_its_window_does_not_spin_its_scheduler(seed):
    assert world.simulate(seed)["recovery: admitted on donated blocks"]


@pytest.mark.parametrize("seed", [2370, 23798, 36844])
def test_the_pages_that_a_leaping_window_gives_up_admit_a_waiting_request(seed):
    assert world.simulate(seed)["recovery: resume points committed"]


def test_a_call_whose_version_has_one_decode_pipeline_behind_a_cut_link_gets_an_error():
    seen = world.simulate(4065)
    assert seen["call kept on an old version"] and seen["ended: error, failed three times"]


def test_calls_that_have_had_their_time_get_no_more_from_a_cancel_that_finds_no_room():
    assert world.simulate(8138)["calls cut after their time"] == 2


def test_a_lost_request_that_is_retried_during_a_roll_call_is_found_by_the_next():
    seen = world.simulate(207411)
    assert seen["roll called again"] == 1 and seen["recovery: found missing"] == 2


@pytest.mark.parametrize(("seed", "role"), [(497711, "prefill"), (660185, "decode")])
def test_a_peer_that_died_while_a_pipelines_stream_was_down_keeps_none_of_its_room(seed, role):
    seen = world.simulate(seed)
    assert seen[f"fault: crash, {role}"] and seen["recovery: stream opened again"]


def test_a_seed_replays_exactly():
    assert world.simulate(7) == world.simulate(7) != world.simulate(8)


class RunsAChunkTwice(PrefillScheduler):
    """Its cursor has not moved yet when the next step is planned."""

    def _on_issued(self, sequence, work, step):
        super()._on_issued(sequence, work, step)
        if work.start == 0 and sequence.unread and sequence.references == 1:
            sequence.cursor = sequence.sender.next = 0


class SkipsARelease(DecodeScheduler):
    """Goes on after a failed step, and forgets the blocks that the step had."""

    def _step_failed(self, step, error):
        super()._step_failed(step, error)
        step.referenced.clear()


class FreesEarly(PrefillScheduler):
    """Frees an aborted request's blocks while steps that reference them are in flight."""

    def _release_if_unreferenced(self, sequence):
        if sequence.closed:
            sequence.tables.release([], [])
            self._holders.pop(sequence, None)


class AcceptsAStalePiece(DecodeScheduler):
    """Writes a piece that nobody expects any more into the blocks that another request holds now."""

    def _take_piece(self, arrival):
        piece = arrival.piece
        owner = self._sequences.get(piece.request)
        is_wanted = owner and owner.receiver and owner.receiver.wants(arrival.ticket, piece)
        is_stale = arrival.state != "empty" and not is_wanted
        others = [each for each in self._sequences.values() if each is not owner]
        victim = next((each for each in others if each.done >= piece.tokens[1]), None)
        if piece.is_point or not (is_stale and victim and self.flow.lender.note_arrival(arrival.ticket, piece)):
            super()._take_piece(arrival)
            return
        chunk = Chunk(piece.attempt, *piece.tokens, piece.source, tickets=[arrival.ticket])
        write = m.Write(chunk.tickets, victim.tables.chunk(*piece.tokens))
        self._bookkeeping.writes.append((replace(victim, phase=Phase.RELEASED), chunk, write))
        self._bookkeeping.reference(victim)  # so that only the wrong KV gives it away


class CachesARejectedToken(DecodeScheduler):
    """Offers the cache every block that a work has filled, before it reads which of the draft was accepted."""

    def _on_ran(self, sequence, work, *result):
        if work.drafted:
            done, known = sequence.done, sequence.tokens
            sequence.tokens = [*known, *work.tokens[1:]]
            self._set_done(sequence, len(sequence.tokens))
            sequence.done, sequence.tokens = done, known
        super()._on_ran(sequence, work, *result)


class TrustsItsDraft(DecodeScheduler):
    """Goes on from a draft's first token, although the sampler drew another."""

    def _on_ran(self, sequence, work, spans, sample, logprobs):
        super()._on_ran(sequence, work, spans, sample, logprobs)
        if work.drafted and not sample.accepted and not sample.late:
            sequence.tokens.answer[-1] = work.tokens[1]


class SharesItsCredit(PrefillScheduler):
    """One credit serves all its links, first come first served."""

    def next_step(self, now):
        with mock.patch.object(links, "is_fair_share", lambda held, more, free: more <= free):
            return super().next_step(now)


class LeavesBytesQueued(PrefillScheduler):
    """Counts the chunks of a link that has timed out as gone, but does not have the stages close its sockets."""

    def next_step(self, now):
        step = super().next_step(now)
        return step and msgspec.structs.replace(step, closed_links=())


class BlocksAtTheHead(DecodeScheduler):
    """Tries nobody behind the first request that it refuses."""

    def _on_admission_round(self):
        super()._on_admission_round()
        self.refusal = None

    def _try_to_admit(self, sequence, overdue):
        self.refusal = self.refusal or super()._try_to_admit(sequence, overdue)
        return self.refusal


class ServesInOrderOfArrival(DecodeScheduler):
    """Queues all the requests as if they were of one call."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        queue, add = self._waiting._queue, self._waiting._queue.add
        queue.add = lambda sequence, call, priority: add(sequence, 0, priority)


@pytest.mark.parametrize(
    ("role", "scheduler", "finding"),
    [
        ("prefill", RunsAChunkTwice, "promise 1: a token is computed twice"),
        ("decode", SkipsARelease, "promise 2: .* pages are not"),
        ("prefill", FreesEarly, "promise 2: a step names a page that is not held"),
        ("decode", AcceptsAStalePiece, "promise 4: (a cached block is written|other bits)"),
        ("decode", CachesARejectedToken, "promise 4: (a cached block is written|other bits)"),
        ("decode", TrustsItsDraft, "promise 4: other bits"),
        ("prefill", SharesItsCredit, "promise 6: it waits for what it does not need"),
        ("prefill", LeavesBytesQueued, "promise 6: sockets hold bytes that nobody counts"),
        ("decode", BlocksAtTheHead, "promise 6: it waits although there is room for it"),
        ("decode", ServesInOrderOfArrival, "promise 6: calls do not take turns"),
    ],
)
def test_a_planted_bug_is_caught_with_a_seed_that_replays_it(monkeypatch, role, scheduler, finding):
    monkeypatch.setitem(world.SCHEDULERS, role, scheduler)
    assert_caught(finding, EVERY_TOKEN, first={SharesItsCredit: 463, AcceptsAStalePiece: 368}.get(scheduler, 0))


def keeps_a_dead_routers_requests(switchboard, stream):
    switchboard._lines.pop(stream, None)


def drops_every_routers_requests(switchboard, stream, disconnect=Switchboard.disconnect):
    disconnect(switchboard, stream)
    for request in switchboard._owners:
        switchboard._obey(m.Abort(request))


def takes_any_version(fleet, role, version):
    return [each for each in fleet.pipelines[role] if each.accepting]


@pytest.mark.parametrize(
    ("owner", "method", "bug", "finding"),
    [
        (Switchboard, "disconnect", keeps_a_dead_routers_requests, "promise 2: |aborts a request before it sends it"),
        (Switchboard, "disconnect", drops_every_routers_requests, "promise 5: a request never ends"),
        (Fleet, "accepting", takes_any_version, "promise 4: (a call mixes versions|it names another version)"),
    ],
)
def test_a_planted_bug_between_routers_or_versions_is_caught(monkeypatch, owner, method, bug, finding):
    monkeypatch.setattr(owner, method, bug)
    assert_caught(finding, EVERY_TOKEN, first=41 if bug is keeps_a_dead_routers_requests else 0)


def ignores_the_answer(pipeline, answer):
    return []


def takes_any_attempt_for_the_present_one(pipeline, answer):
    return [pipeline.requests[number] for number, _ in answer.missing if number in pipeline.requests]


@pytest.mark.parametrize(
    ("bug", "finding"),
    [
        (ignores_the_answer, "promise 5: a request never ends|never comes to rest"),
        (takes_any_attempt_for_the_present_one, "promise 6: a roll call retried a sound request"),
    ],
)
def test_a_roll_call_that_finds_too_little_or_too_much_is_caught(monkeypatch, bug, finding):
    monkeypatch.setattr(roll_call, "lost_requests", bug)
    assert_caught(finding, EVERY_TOKEN)


def never_cuts(reconciler, version, routers, is_over=Reconciler._is_over):
    reconciler._calls_wait_since = math.inf
    return is_over(reconciler, version, routers)


@pytest.mark.parametrize(
    ("method", "bug", "finding", "first"),
    [
        ("_is_over", lambda *_: True, "promise 3: calls lose their version before their time", 26),
        ("_has_sibling", lambda *_: True, "promise 3: calls lose their version before their time", 26),
        ("_is_over", never_cuts, "promise 6: old calls keep new ones waiting", 13171),
        ("_make_room", lambda _: None, "a change never ends", 26),
    ],
)
def test_a_planted_bug_in_the_reconciler_is_caught(monkeypatch, method, bug, finding, first):
    monkeypatch.setattr(Reconciler, method, bug)
    assert_caught(finding, first=first)


def assert_caught(finding, retentions=None, first=0):
    """`first` only saves time, for a bug that few seeds show."""
    with pytest.raises(AssertionError, match=finding) as caught:
        for seed in range(first, first + len(SEEDS)):
            world.simulate(seed, retentions)
    assert f"--first {seed} " in caught.value.__notes__[0]
    with pytest.raises(AssertionError, match=finding):
        world.simulate(seed, retentions)

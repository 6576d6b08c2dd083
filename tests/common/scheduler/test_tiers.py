"""What the simulator cannot say: when a tier is worth waiting for, and for how long."""

from itertools import pairwise

from baton.common import messages as m
from baton.common.scheduler.limits import TierLimits
from baton.decode.scheduler import DecodeScheduler
from tests.support.schedulers import finish, layout, limits

FOLDER = TierLimits("folder", read_bytes=64, write_bytes=64, timeout=2.0)


class Rig:
    """A colocated pipeline with a folder. A token is one byte, and takes 10 ms to compute."""

    def __init__(self, folder=(), **changes):
        self.scheduler = DecodeScheduler(layout("decode-0"), limits(tiers=(FOLDER,), token_seconds=0.01, **changes))
        self.folder, self.now = set(folder), 0.0
        self.read_seconds, self.find_seconds, self.is_hung, self.writes_lag = 0.0, 0.0, False, False
        self.saves, self.steps, self.events, self.requests = [], [], [], 0

    def open(self, token, length, max_tokens=1):
        self.requests += 1
        self.scheduler.command(m.Open(self.requests, 1, [token] * length, length, m.Sampling(max_tokens), local=True))

    def run(self, seconds=0.0):
        """Returns the prompt tokens that were computed."""
        self.now += seconds
        before = self.scheduler.counters["prompt_tokens_computed"]
        while step := self.scheduler.next_step(self.now):
            self.steps.append(step)
            finish(self.scheduler, step, now=self.now)
            if step.tier_work and not self.is_hung:
                self.answer(step.tier_work)
        self.scheduler.audit()
        self.events += self.scheduler.take_events()
        assert not self.heard(m.Broken)
        return self.scheduler.counters["prompt_tokens_computed"] - before

    def answer(self, work):
        for find in work.finds:
            found = [key in self.folder for _, key in find.entries]
            self.scheduler.message(m.TierDone(find.number, found, self.find_seconds), self.now)
        for load in work.loads:
            intact = [key in self.folder for key in load.batch.keys]
            self.scheduler.message(m.TierDone(load.number, intact, self.read_seconds), self.now)
        self.saves += work.saves
        if not self.writes_lag:
            self.write()

    def write(self):
        for save in self.saves:
            self.folder.update(save.batch.keys)
            self.scheduler.message(m.TierDone(save.number, [True] * len(save.batch.keys)), self.now)
        self.saves = []

    def heard(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def calls(self, kind):
        return [call for step in self.steps if step.tier_work for call in getattr(step.tier_work, kind)]


def after_a_restart(*tokens, length=321, **changes):
    first = Rig()
    for token in tokens:
        first.open(token, length)
        first.run()
    return Rig(first.folder, **changes)


def test_a_hit_is_loaded_once_for_all_who_want_it_and_is_not_written_again():
    rig = after_a_restart(1)
    for _ in range(3):
        rig.open(1, 321)
    assert rig.run() == 3
    assert [(each.origin, each.tokens) for each in rig.heard(m.Reused)] == [("folder", 320)] * 3
    assert (len(rig.calls("loads")), rig.calls("saves")) == (20, [])


def test_a_prompt_that_the_pool_has_waits_for_no_tier_but_is_written_again_if_the_folder_was_emptied():
    rig = Rig()
    rig.open(1, 321)
    rig.run()
    rig.folder.clear()
    rig.events.clear()
    rig.open(1, 321)
    assert (rig.run(), rig.heard(m.Waiting), len(rig.folder)) == (1, [], 20)


def test_a_tier_that_reads_slower_than_computing_is_left_and_later_gets_another_chance():
    rig = after_a_restart(1, 2, 3, length=801)
    rig.read_seconds = 1.0  # for a block, which takes 0.16 s to compute
    rig.open(1, 801)
    assert rig.run() == 801 - 4 * 16
    rig.read_seconds = 0.1
    rig.open(2, 801)
    assert rig.run() == 801
    rig.open(3, 801)
    assert rig.run(seconds=60) == 1


def test_a_tier_that_is_slow_to_answer_is_asked_only_about_prompts_that_take_longer():
    rig = after_a_restart(1, 2)
    rig.find_seconds = 1.0
    for token in (5, 6, 7):
        rig.open(token, 33)
        rig.run()
    rig.open(1, 33)
    assert rig.run() == 33
    rig.open(2, 321)
    assert rig.run() == 1


def test_a_hung_tier_costs_one_timeout_and_then_nothing():
    rig = after_a_restart(1, 2)
    rig.is_hung = True
    rig.open(1, 321)
    assert (rig.run(), rig.run(seconds=1.9), rig.run(seconds=0.2)) == (0, 0, 321)
    rig.open(2, 321)
    assert rig.run() == 321


def burst(rig):
    rig.writes_lag = True
    for token in range(8):
        rig.open(token, 321)
    rig.run()


def test_a_burst_waits_for_writes_that_lag_rather_than_evict_what_they_lack():
    rig = Rig()
    burst(rig)
    assert len(rig.heard(m.Generated)) < 8
    while rig.scheduler.has_unwritten:
        rig.write()
        rig.run(seconds=0.1)
    assert (len(rig.heard(m.Generated)), len(rig.folder)) == (8, 8 * 20)


def test_a_burst_stops_waiting_for_writes_that_never_end():
    rig = Rig()
    burst(rig)
    rig.run(seconds=FOLDER.timeout)
    assert len(rig.heard(m.Generated)) == 8


def test_a_burst_waits_only_so_long_for_writes_that_trickle():
    rig = Rig()
    burst(rig)
    while len(rig.heard(m.Generated)) < 8:
        rig.write()
        rig.run(seconds=1.0)
    assert rig.now <= 5 * FOLDER.timeout
    assert rig.scheduler.counters["tier_folder_dropped_blocks"] or rig.scheduler.has_unwritten


def test_saves_take_turns_with_a_stream_and_begin_after_its_first_token():
    rig = Rig()
    rig.open(1, 321, max_tokens=30)
    rig.run()
    kinds = ["save" if step.tier_work and step.tier_work.saves else "token" for step in rig.steps if is_work(step)]
    assert kinds[0] == "token" and kinds[:40].count("save") == 20
    assert ("save", "save") not in pairwise(kinds[:40])


def is_work(step):
    return any(work.sample for work in step.works) or (step.tier_work and step.tier_work.saves)


def test_a_load_gives_its_pages_to_a_stream_before_anything_is_preempted():
    rig = after_a_restart(1, pages=28)
    rig.open(2, 17, max_tokens=200)
    rig.open(1, 321)
    answer = rig.answer
    rig.answer = lambda work: answer(m.TierWork(None, work.saves, [], work.finds, []))
    rig.run()
    assert rig.calls("loads") and not rig.scheduler.counters["preemptions"]
    assert [each.finish for each in rig.heard(m.Generated) if each.request == 1][-1] == "length"

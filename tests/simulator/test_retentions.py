"""Bugs that leave a window or a snapshot stale, skipped or applied twice. The simulator must catch each."""

import logging

import pytest
from msgspec.structs import replace

from baton.common.retention import Keeps, Paging
from baton.common.scheduler.cache import PrefixCache
from baton.common.scheduler.inflight import PendingCopy
from baton.common.scheduler.links import Links
from baton.common.scheduler.sequence import Sequence
from baton.common.scheduler.tables import SnapshotTable, Source, Tables
from baton.decode.scheduler import DecodeScheduler
from tests.simulator.model import FakeModel
from tests.simulator.test_simulator import assert_caught

OTHER_BITS = "promise 4: other (bits|prompt logprobs)"


def takes_in_a_draft(model, work):
    return len(work.tokens) - (work.sample and not work.drafted)


def applies_a_late_token_twice(model, work):
    return len(work.tokens) - work.drafted


def resumes_at_any_block(table, keys, edge):
    return edge


def does_not_restore_a_snapshot(table, keys, edge):
    return Source([])


def forks_a_parent_that_has_moved_on(scheduler, sequence):
    parent = scheduler._parent(sequence)
    has_windows = any(group.keeps is Keeps.WINDOW for group in scheduler._paging.groups)
    if parent in scheduler._holders and parent.done >= sequence.prompt_end and not has_windows:
        return parent
    return None


def labels_a_snapshot_with_the_block_before(cache, sequence, pending, end_copy=PrefixCache.end_copy):
    if pending.points and pending.points[0] > cache._page:
        point = pending.points[0] - cache._page
        pending = PendingCopy(pending.copy, pending.blocks, range(point, point + 1))
    end_copy(cache, sequence, pending)


def skips_the_replay(scheduler, sequence, remote, grant=DecodeScheduler._grant):
    if not (sequence.unreturned or any(group.keeps is Keeps.WINDOW for group in scheduler._paging.groups)):
        sequence.cursor = sequence.done = sequence.rows_end
    grant(scheduler, sequence, remote)


def writes_while_it_replays(sequence, tokens, limits, next_work=Sequence.next_work):
    return replace(next_work(sequence, tokens, limits), replays=False)


def slides_as_a_work_is_issued(scheduler, sequence, work, step, issued=DecodeScheduler._on_issued):
    issued(scheduler, sequence, work, step)
    if not work.sample:
        sequence.tables.slide(sequence.cursor, [], [])


def never_slides(tables, position, keys, points):
    return False


def sends_too_little_of_a_window(paging, group, last, point, rows=Paging.point_rows):
    start, end = rows(paging, group, last, point)
    return min(max(start, point + 2 - group.retention.window), end) if group.keeps is Keeps.WINDOW else start, end


def asks_for_a_point_in_parts(links, link, ended, post=Links._post):
    least, link.least = link.least, 1
    post(links, link, ended)
    link.least = least


RARE = {forks_a_parent_that_has_moved_on: 450, skips_the_replay: 520, asks_for_a_point_in_parts: 170}


@pytest.mark.parametrize(
    ("owner", "method", "bug", "finding"),
    [
        (FakeModel, "settled_tokens", takes_in_a_draft, OTHER_BITS),
        (FakeModel, "settled_tokens", applies_a_late_token_twice, OTHER_BITS),
        (SnapshotTable, "last_resume", resumes_at_any_block, "promise [34]"),
        (SnapshotTable, "from_cache", does_not_restore_a_snapshot, "promise [34]"),
        (DecodeScheduler, "_parent_to_fork", forks_a_parent_that_has_moved_on, OTHER_BITS),
        (PrefixCache, "end_copy", labels_a_snapshot_with_the_block_before, OTHER_BITS),
        (DecodeScheduler, "_grant", skips_the_replay, "promise [34]"),
        (Sequence, "next_work", writes_while_it_replays, "promise 1: a committed row|promise 4: a cached block"),
        (DecodeScheduler, "_on_issued", slides_as_a_work_is_issued, "promise 2: a step names a page|promise 4"),
        (Tables, "slide", never_slides, "promise [56]|a step names only blocks"),
        (Paging, "point_rows", sends_too_little_of_a_window, "promise [34]"),
        (Links, "_post", asks_for_a_point_in_parts, "promise 6|never comes to rest"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_planted_bug_is_caught_with_a_seed_that_replays_it(monkeypatch, caplog, owner, method, bug, finding):
    caplog.set_level(logging.CRITICAL, "baton")
    monkeypatch.setattr(owner, method, bug)
    assert_caught(finding, first=RARE.get(bug, 0))

import pytest

from baton.common.messages import Blocks
from baton.common.scheduler.keys import extend_keys
from baton.common.scheduler.pool import AuditError, BlockPool


def keys_of(tokens):
    keys = []
    extend_keys(keys, tokens, 2, len(tokens) // 2)
    return keys


def cache(pool, tokens, group=0, size=1):
    keys = keys_of(tokens)
    blocks = pool.take(size, len(keys))
    for block, key in zip(blocks, keys, strict=True):
        pool.publish(block, group, key)
    pool.release(reversed(blocks))
    return blocks


def test_a_hold_that_leaves_too_little_holds_nothing():
    pool = BlockPool(4)
    assert not pool.hold(cache(pool, [1, 2]), leaving=4)
    assert pool.counts() == Blocks(4, 3, 1, 0)


def test_a_key_depends_on_its_group_and_on_everything_before_its_block():
    pool = BlockPool(4)
    blocks = cache(pool, [1, 2, 3, 4])
    assert pool.match(0, keys_of([1, 2, 3, 4, 5, 6])) == blocks
    assert pool.match(0, keys_of([1, 2, 3, 5])) == blocks[:1]
    assert pool.match(0, keys_of([3, 4])) == pool.match(1, keys_of([1, 2])) == []


def test_a_shared_block_is_held_until_its_last_owner_goes():
    pool = BlockPool(3)
    shared = cache(pool, [1, 2])
    assert pool.hold(shared) and pool.hold(shared)
    first, second = shared + pool.take(1, 1), shared + pool.take(1, 1)
    pool.release(first)
    assert pool.counts() == Blocks(3, 1, 0, 2)
    pool.release(second)
    assert pool.counts() == Blocks(3, 2, 1, 0)


def test_a_hit_is_not_counted_as_room_for_fresh_blocks():
    pool = BlockPool(2)
    assert not pool.hold(cache(pool, [1, 2, 3, 4]), leaving=1)


def test_eviction_takes_the_oldest_prompt_from_its_end():
    pool = BlockPool(4)
    old, new = cache(pool, [1, 2, 3, 4]), cache(pool, [5, 6, 7, 8])
    assert pool.take(1, 1) == old[1:]
    assert (pool.match(0, keys_of([1, 2, 3, 4])), pool.match(0, keys_of([5, 6, 7, 8]))) == (old[:1], new)


def test_the_pages_of_one_groups_blocks_serve_another_group():
    pool = BlockPool(6)
    cache(pool, [1, 2, 3, 4], group=1, size=3)
    small = pool.take(1, 2)
    assert pool.counts() == Blocks(6, 1, 3, 2)
    large = pool.take(4, 1)
    assert sorted(pool.pages(small + large)) == list(range(6))
    pool.audit([small, large])


@pytest.mark.parametrize(("live", "finding"), [([], "are not 4"), ([[0, 3]], "two places"), ([[0, 1], [1]], "counts")])
def test_the_audit_counts_held_blocks_from_their_owners(live, finding):
    pool = BlockPool(4)
    assert pool.take(1, 2) == [0, 1]
    with pytest.raises(AuditError, match=finding):
        pool.audit(live)


def test_a_reprieved_prefix_outlasts_newer_ones_once_and_still_goes_from_its_end():
    pool = BlockPool(4)
    old, new = keys_of([1, 2, 3, 4]), keys_of([5, 6, 7, 8])
    cache(pool, [1, 2, 3, 4])
    pool.reprieve(0, old)
    cache(pool, [5, 6, 7, 8])
    assert pool.next_evicted(4, []) == [(0, key) for key in (*new[::-1], *old[::-1])]
    cache(pool, [9, 9, 9, 9])
    assert (len(pool.match(0, old)), len(pool.match(0, new))) == (2, 0)
    pool.take(1, 1)
    assert len(pool.match(0, old)) == 1

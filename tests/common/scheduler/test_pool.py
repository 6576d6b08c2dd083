import pytest

from baton.common.messages import Blocks
from baton.common.scheduler.pool import AuditError, BlockPool, extend_keys


def keys_of(tokens):
    keys = []
    extend_keys(keys, tokens, 2, len(tokens) // 2)
    return keys


def cache(pool, tokens):
    keys = keys_of(tokens)
    blocks = pool.take("cacher", len(keys))
    for block, key in zip(blocks, keys, strict=True):
        pool.publish(block, key)
    pool.release("cacher")
    return blocks


def test_a_take_that_does_not_fit_takes_nothing():
    pool = BlockPool(4)
    assert pool.take("a", 5) is None
    assert pool.take("a", 3, spare=2) is None
    assert pool.counts() == Blocks(4, 4, 0, 0)


def test_a_second_release_changes_nothing_even_after_the_blocks_have_a_new_owner():
    pool = BlockPool(2)
    pool.take("a", 2)
    pool.release("a")
    blocks = pool.take("b", 2)
    pool.release("a")
    assert pool.counts() == Blocks(2, 0, 0, 2)
    pool.audit([blocks])


def test_a_key_depends_on_everything_before_its_block():
    pool = BlockPool(4)
    blocks = cache(pool, [1, 2, 3, 4])
    assert pool.match(keys_of([1, 2, 3, 4, 5, 6])) == blocks
    assert pool.match(keys_of([1, 2, 3, 5])) == blocks[:1]
    assert pool.match(keys_of([3, 4])) == []


def test_a_shared_block_is_held_until_its_last_owner_goes():
    pool = BlockPool(3)
    shared = cache(pool, [1, 2])
    pool.take("a", 1, shared)
    pool.take("b", 1, shared)
    pool.release("a")
    assert pool.counts() == Blocks(3, 1, 0, 2)
    pool.release("b")
    assert pool.counts() == Blocks(3, 2, 1, 0)


def test_a_hit_is_not_counted_as_room_for_fresh_blocks():
    pool = BlockPool(2)
    assert pool.take("a", 1, cache(pool, [1, 2, 3, 4])) is None


def test_eviction_takes_the_oldest_prompt_from_its_end():
    pool = BlockPool(4)
    old, new = cache(pool, [1, 2, 3, 4]), cache(pool, [5, 6, 7, 8])
    assert pool.take("a", 1) == old[1:]
    assert (pool.match(keys_of([1, 2, 3, 4])), pool.match(keys_of([5, 6, 7, 8]))) == (old[:1], new)


@pytest.mark.parametrize(
    ("live", "finding"), [([], "are not 4"), ([[0, 3]], "two places"), ([[0, 1], [1]], "holder counts")]
)
def test_the_audit_counts_held_blocks_from_their_owners(live, finding):
    pool = BlockPool(4)
    assert pool.take("a", 2) == [0, 1]
    with pytest.raises(AuditError, match=finding):
        pool.audit(live)

import time

import psutil
import pytest
import torch

from baton.common.transfer.groups import Rendezvous, join_group, wait_for_all_ranks
from tests.support.pipelines import on_ranks


def form(size, timeout=60):
    meeting = Rendezvous("127.0.0.1")
    place = {"host": "127.0.0.1", "device": "cpu", "timeout": timeout}
    return meeting, on_ranks(lambda rank: join_group(meeting.address, rank, size, **place), size)


def listeners():
    return {each.laddr for each in psutil.Process().net_connections("tcp") if each.status == psutil.CONN_LISTEN}


def test_every_rank_gets_the_sum_in_rank_order():
    _meeting, groups = form(4)
    parts = torch.randn(4, 300, 97, generator=torch.Generator().manual_seed(0))
    expected = parts[0] + parts[1] + parts[2] + parts[3]
    assert not torch.equal(expected, parts[3] + parts[2] + parts[1] + parts[0])
    for total in on_ranks(lambda rank: groups[rank].sum(parts[rank].clone()), 4):
        assert torch.equal(total, expected)


@pytest.mark.parametrize("shape", [(6, 97), (1, 97)], ids=["even-slices", "padded"])
def test_the_sum_by_slices_that_gpus_take_is_in_rank_order_too(shape):
    _meeting, groups = form(3)
    parts = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    expected = parts[0] + parts[1] + parts[2]
    assert not torch.equal(expected, parts[2] + parts[1] + parts[0])
    for total in on_ranks(lambda rank: groups[rank].sum_by_slices(parts[rank].clone()), 3):
        assert torch.equal(total, expected)


def test_only_rank_0_gathers():
    _meeting, groups = form(3)
    parts = torch.randn(3, 2, 5).bfloat16()
    first, *others = on_ranks(lambda rank: groups[rank].gather(parts[rank]), 3)
    assert torch.equal(torch.stack(first), parts)
    assert others == [[], []]


def test_a_group_listens_only_on_the_address_that_it_was_given():
    before = listeners()
    _meeting, _groups = form(2)
    assert {address.ip for address in listeners() - before} == {"127.0.0.1"}


def test_a_lost_rank_is_an_error_and_not_a_hang():
    _meeting, groups = form(2, timeout=5)
    del groups[1]
    with pytest.raises(RuntimeError):
        groups[0].sum(torch.ones(3))


def test_a_rank_waits_for_one_that_loads_for_longer_than_the_groups_timeout():
    meeting, groups = form(2, timeout=1)

    def load_and_sum(rank):
        time.sleep(1.5 * rank)
        wait_for_all_ranks(meeting.address, 2)
        return groups[rank].sum(torch.ones(1)).item()

    assert list(on_ranks(load_and_sum, 2)) == [2, 2]

import pytest

from baton.common.options import Options
from baton.common.plan.cards import Hosts

TWO_STAGES_OF_FOUR = Options(prefill_pp=1, prefill_tp=4, decode_tp=4)


@pytest.mark.parametrize(
    ("hosts", "holds", "may_wait"),
    [
        (Hosts((8,)), True, True),
        (Hosts((6, 6)), True, True),
        (Hosts((6, 2)), False, False),  # the ranks fit only if a stage is divided
        (Hosts((2, 2, 2, 2)), False, False),
        (Hosts((4,)), False, True),  # another host must join in any case
        (Hosts(()), False, False),  # nobody knows how wide they will be
        (Hosts((8, 8), {"prefill": (2, 2)}), False, False),
    ],
)
def test_a_stage_waits_for_one_host_only_if_that_can_end(hosts, holds, may_wait):
    assert (hosts.hold(TWO_STAGES_OF_FOUR), hosts.can_keep_stages_whole(TWO_STAGES_OF_FOUR)) == (holds, may_wait)


def test_the_last_host_has_the_gpus_that_are_left():
    assert Hosts.alike(20, 8).slots == (8, 8, 4)

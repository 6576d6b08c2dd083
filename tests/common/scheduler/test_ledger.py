import pytest

from baton.common import messages as m
from baton.common.scheduler.ledger import KvReceiver

TICKET = m.Ticket(0, 1)


def piece(tokens=(0, 16), layers=(0, 2), heads=(0, 2), attempt=2, is_point=False):
    return m.Piece("prefill-0", "decode-0", 1, "", 1, attempt, tokens, layers, heads, 0, is_point=is_point)


@pytest.fixture
def receiver():
    return KvReceiver(2, (0, 18), (0, 18), [m.Shard("decode-0/0", "", (0, 2), (0, 2))])


def test_a_chunk_is_taken_once_when_its_pieces_cover_every_layer_and_head(receiver):
    for layers, heads in [((0, 1), (0, 2)), ((1, 2), (1, 2)), ((1, 2), (0, 1))]:
        assert receiver.take_rows(18) is None
        receiver.accept(TICKET, piece(layers=layers, heads=heads))
    assert receiver.take_rows(18).end == 16
    assert receiver.take_rows(18) is None
    assert not receiver.wants(TICKET, piece())


def test_a_chunk_waits_for_the_one_before_it(receiver):
    receiver.accept(TICKET, piece((16, 18)))
    assert receiver.take_rows(18) is None
    receiver.accept(TICKET, piece())
    assert [chunk.start for chunk in iter(lambda: receiver.take_rows(18), None)] == [0, 16]


def test_a_resume_point_waits_for_the_rows_and_the_point_before_it(receiver):
    receiver.accept(TICKET, piece((16, 18), is_point=True))
    receiver.accept(TICKET, piece((0, 16), is_point=True))
    assert receiver.take_point() is None
    receiver.accept(TICKET, piece())
    assert receiver.take_rows(18).end == receiver.take_point().end == 16
    assert receiver.take_point() is None and not receiver.has_taken_all
    receiver.accept(TICKET, piece((16, 18)))
    assert receiver.take_rows(18).end == receiver.take_point().end == 18
    assert receiver.has_taken_all


@pytest.mark.parametrize(
    "unwanted",
    [
        piece(layers=(1, 2), attempt=1),
        piece(layers=(0, 1)),
        piece(layers=(0, 2)),
        piece(layers=(1, 3)),
        piece((0, 8), layers=(1, 2)),
        piece((16, 19)),
        piece((16, 16)),
    ],
)
def test_a_stale_repeated_or_misplaced_piece_is_not_wanted(receiver, unwanted):
    receiver.accept(TICKET, piece(layers=(0, 1)))
    assert receiver.wants(TICKET, piece(layers=(1, 2)))
    assert not receiver.wants(TICKET, unwanted)

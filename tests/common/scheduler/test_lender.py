from baton.common import messages as m
from baton.common.scheduler.lender import Lender
from tests.support.schedulers import layout, limits


class Receiver:
    """A lender of eight chunks of 16 tokens, with two shards."""

    def __init__(self):
        self.mail, self.loans = [], {}
        self.lender = Lender(layout("decode-0", 2), limits(staging_bytes=128), self.mail)

    def borrow(self, sender, wanted, returned=0, loan=None, least=1):
        borrow = m.Borrow(layout(f"prefill-{sender}"), ("decode-0", 1), 1, loan, wanted, returned, least)
        self.lender.take_borrow(borrow, 0)
        self.lend()

    def lend(self):
        self.lender.lend()
        self.loans |= {int(loan.borrower[0].removeprefix("prefill-")): loan for _, loan in self.mail}
        self.mail.clear()

    def deliver(self, sender, offset, shard):
        piece = m.Piece(
            "", "", 1, "", 1, 1, (0, 16), (shard, shard + 1), (0, 1), 0, self.loans[sender].number, offset, 16
        )
        ticket = m.Ticket(shard, offset)
        known = self.lender.note_arrival(ticket, piece)
        self.lender.note_departure(ticket)
        self.lend()
        return known


def test_each_stuck_link_holds_at_most_half_of_what_is_left():
    receiver = Receiver()
    for sender in range(3):
        receiver.borrow(sender, 1000)
    assert [receiver.loans[sender].lent for sender in range(3)] == [64, 32, 16]


def test_a_chunk_is_repaid_once_all_its_pieces_and_those_before_it_have_left_staging():
    receiver, repaid = Receiver(), []
    receiver.borrow(0, 32)
    for offset, shard in ((16, 0), (16, 1), (0, 0), (0, 0), (0, 1)):
        receiver.deliver(0, offset, shard)
        repaid.append(receiver.loans[0].repaid)
    assert repaid == [0, 0, 0, 0, 32]


def test_more_senders_than_chunks_take_turns_and_spare_loans_are_recalled():
    receiver = Receiver()
    receiver.borrow(0, 0)
    assert (receiver.loans[0].lent, receiver.loans[0].scarce) == (16, False)
    for sender in range(1, 20):
        receiver.borrow(sender, 16)
    assert receiver.loans[0].scarce
    waiting = [sender for sender in range(1, 20) if not receiver.loans[sender].lent]
    receiver.borrow(0, 0, returned=16)
    assert [sender for sender in waiting if receiver.loans[sender].lent] == waiting[:1]


def test_a_resume_point_is_lent_whole_or_not_at_all():
    receiver = Receiver()
    for sender in range(3):
        receiver.borrow(sender, 60, least=60)
    assert [receiver.loans[sender].lent for sender in range(3)] == [60, 60, 0]


def test_a_silent_sender_loses_its_loan_and_is_told_so_when_it_is_back():
    receiver = Receiver()
    receiver.borrow(0, 16)
    assert not receiver.lender.expired(59)
    (account,) = receiver.lender.expired(60)
    receiver.lender.begin_close(account)
    assert account.number not in receiver.lender.open_loans()
    assert not receiver.deliver(0, 0, 0)
    receiver.borrow(0, 32, loan=account.number)
    assert receiver.loans[0].revoked


def test_a_late_message_from_a_pipeline_that_is_gone_gets_no_loan():
    receiver = Receiver()
    receiver.lender.forget(layout("prefill-0"))
    for sender in (0, 1):
        receiver.borrow(sender, 16)
    assert list(receiver.loans) == [1]

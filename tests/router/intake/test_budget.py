import asyncio
import random

from baton.router.intake.budget import Budget, Lease


def test_a_request_gets_at_most_half_of_what_others_leave_and_a_small_one_always_fits():
    budget = Budget(1000, small=10)
    with Lease(budget) as first, Lease(budget) as second:
        assert first.fits(500) and not first.fits(501)
        first.add(500)
        assert first.fits(500) and second.fits(250) and not second.fits(251)
        first.add(500)
        assert second.fits(10) and not second.fits(11)
    assert budget.used == 0


def test_bodies_that_arrive_in_any_order_all_finish_within_the_budget():
    budget, rng = Budget(1000, small=0), random.Random(0)

    async def receive(size):
        with Lease(budget) as lease:
            while lease.size < size:
                await lease.wait_for_room(size)
                lease.add(min(rng.randint(1, 50), size - lease.size))
                assert budget.used <= budget.capacity
                for _ in range(rng.randint(0, 3)):
                    await asyncio.sleep(0)

    async def everyone():
        await asyncio.wait_for(asyncio.gather(*(receive(rng.randint(1, 500)) for _ in range(100))), 60)

    asyncio.run(everyone())
    assert budget.used == 0 and not budget.waiting


def test_large_requests_that_halve_in_size_leave_a_quarter_to_ordinary_ones():
    budget = Budget(6400, small=10)
    for size in range(3200, 100, -1):
        if (large := Lease(budget)).fits(size):
            large.add(size)
    assert budget.used == 4800
    for _ in range(15):
        ordinary = Lease(budget)
        assert ordinary.fits(100)
        ordinary.add(100)
    assert not Lease(budget).fits(100)

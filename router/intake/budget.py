"""Memory that all clients share, counted in bytes. Used only on the event loop."""

import asyncio


class Budget:
    """A request may hold at most half of what the others leave free.

    A large one must also leave the reserve free, or a few that halve in size would take everything.
    A request for no more than `small` bytes is always granted. It is still counted.
    """

    def __init__(self, capacity: int, small: int) -> None:
        self.capacity = capacity
        self.small = small
        self.used = 0
        self.waiting: set[asyncio.Future[None]] = set()

    @property
    def largest_lease(self) -> int:
        return self.capacity // 2

    @property
    def reserve(self) -> int:
        return self.capacity // 4

    @property
    def largest_lease_in_reserve(self) -> int:
        return self.capacity // 64


class Lease:
    """One request's part of a budget. Leaving `with` gives it all back."""

    __slots__ = ("budget", "size")

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.size = 0

    def __enter__(self) -> "Lease":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def fits(self, size: int) -> bool:
        """Whether it may hold `size` bytes in all."""
        budget = self.budget
        if size <= budget.small:
            return True
        left_by_others = budget.capacity - (budget.used - self.size)
        if size > budget.largest_lease_in_reserve and left_by_others - size < budget.reserve:
            return False
        return size <= left_by_others // 2

    def add(self, change: int) -> None:
        self.size += change
        self.budget.used += change

    def release(self) -> None:
        self.add(-self.size)
        for waiter in self.budget.waiting:
            if not waiter.done():
                waiter.set_result(None)

    async def wait_for_room(self, size: int) -> None:
        """Wait until `size` fits. Asking for its final size before each addition keeps a lease out of a deadlock:
        the lease that grew last can always grow again."""
        while not self.fits(size):
            waiter = asyncio.get_running_loop().create_future()
            self.budget.waiting.add(waiter)
            try:
                await waiter
            finally:
                self.budget.waiting.remove(waiter)

"""The requests that wait in the router, and the limit on how many it accepts."""

from collections import Counter

from baton.common.scheduler.fair_queue import FairQueue
from baton.router.backend import OverloadedError, Prompt
from baton.router.dispatch.records import Request


class RequestQueue:
    def __init__(self, max_queued: int) -> None:
        self.new: FairQueue[Request] = FairQueue()  # never opened; they wait for room in a decode pipeline's backlog
        self.parked: dict[int, Request] = {}  # they wait for a pipeline to come up, or for their trial as a suspect
        self._max_queued = max_queued
        self._ungranted: set[Prompt] = set()
        self._ungranted_of_call: Counter[str] = Counter()
        self._live_choices: dict[Prompt, int] = {}

    @property
    def queued(self) -> int:
        """Prompts that have had no grant. Only these count against the limit."""
        return len(self._ungranted)

    @property
    def running(self) -> int:
        return len(self._live_choices) - self.queued

    def check_room(self, prompts: int) -> None:
        """An empty queue takes a call of any size. So that it cannot shut others out, it counts as half the limit."""
        if not self.queued or self.queued + prompts <= self._max_queued:
            return
        excess = max(self._ungranted_of_call.values()) - (self._max_queued + 1) // 2
        if self.queued - max(excess, 0) + prompts > self._max_queued:
            raise OverloadedError(f"{self.queued} requests are queued, and --max-queued-requests is {self._max_queued}")

    def add(self, request: Request) -> None:
        self.new.add(request, request.call.number, request.call.priority)
        self._live_choices[request.prompt] = request.choice + 1
        if request.choice == 0:
            self._ungranted.add(request.prompt)
            self._ungranted_of_call[request.prompt.call_id] += 1

    def stop_counting(self, prompt: Prompt) -> None:
        """The prompt has had a grant, or has ended."""
        if prompt not in self._ungranted:
            return
        self._ungranted.remove(prompt)
        self._ungranted_of_call[prompt.call_id] -= 1
        if not self._ungranted_of_call[prompt.call_id]:
            del self._ungranted_of_call[prompt.call_id]

    def remove(self, request: Request) -> None:
        """The request has ended."""
        self.new.discard(request)
        self.parked.pop(request.number, None)
        self._live_choices[request.prompt] -= 1
        if not self._live_choices[request.prompt]:
            del self._live_choices[request.prompt]
            self.stop_counting(request.prompt)

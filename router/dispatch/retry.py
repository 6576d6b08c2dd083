"""When a failed request is tried again, with whom, and when it is given up.

A crash fails every request on the pipeline, and nobody knows which one caused it. After two crashes with no token in
between, a request is a suspect. Suspects run in trials, one trial at a time, and the first trial takes half of them.
A token clears a suspect. When a trial crashes, its members go to trials of half the size, so a guilty request is alone
after a logarithmic number of rounds. Only a request that crashes in a trial of its own is given up.

Routers take turns at trials. Otherwise two lone suspects could crash together every time, and both be given up.
"""

from collections.abc import Collection

from baton.router.dispatch.records import Pipeline, Request

_CRASHES_OF_A_SUSPECT = 2

# Blame, in points. A request is given up when it has _GUILTY of one kind.
_GUILTY = 48
_ONE_OF_THREE = _GUILTY // 3
_CRASH_BESIDE_OTHERS = 6  # of a lone suspect. A guilty bystander is held back after two crashes, so it takes three.
_SHORTAGE = 1  # a step that was too large is hardly the request's fault, but retries must end


def next_turn(holder: int | None, wanting: Collection[int]) -> int | None:
    """Which router may run trials. One keeps its turn until it has no suspect left."""
    return holder if holder in wanting else min(wanting, default=None)


class RetryPolicy:
    def __init__(self) -> None:
        self.has_peers = False  # other routers, whose requests may be on any pipeline
        self.has_turn = True
        self._suspects: dict[int, Request] = {}  # by number; those that wait for a trial
        self._trial: set[Request] = set()  # its members that have neither crashed nor been cleared
        self._trial_size = 0

    @property
    def has_suspects(self) -> bool:
        return bool(self._suspects or self._trial)

    def is_isolated(self, request: Request) -> bool:
        """Whether it is in a trial of its own."""
        return self._trial_size == 1 and request in self._trial

    def quarantined_pipeline(self) -> Pipeline | None:
        """No request is opened there, or a client that keeps sending a guilty one could get a suspect blamed."""
        if self._trial_size == 1:
            for request in self._trial:
                if request.failures.quarantined and request.stay:
                    return request.decode
        return None

    def may_run(self, request: Request) -> bool:
        """False for a suspect that must wait for its trial."""
        if request.number in self._suspects and not self._trial and self.has_turn:
            self._begin_trial()
        return request.number not in self._suspects

    def _begin_trial(self) -> None:
        waiting = [request for _, request in sorted(self._suspects.items())]
        for request in waiting:
            request.failures.trial_size = request.failures.trial_size or _half(len(waiting))
        size = waiting[0].failures.trial_size
        self._trial = set([request for request in waiting if request.failures.trial_size >= size][:size])
        self._trial_size = len(self._trial)
        for request in self._trial:
            del self._suspects[request.number]

    # Failures

    def note_crash(self, request: Request, *, has_run: bool, beside_others: bool) -> None:
        """Its pipeline was lost, or its step raised an error that a smaller step would not avoid."""
        failures = request.failures
        failures.count += 1
        failures.crashes += 1
        if self.is_isolated(request):
            failures.quarantined |= beside_others
            failures.crash_blame += _CRASH_BESIDE_OTHERS if beside_others else _ONE_OF_THREE
        elif has_run:
            failures.crash_blame = min(failures.crash_blame + _ONE_OF_THREE, _GUILTY - _ONE_OF_THREE)
        if request in self._trial:
            self._trial.remove(request)
            failures.trial_size = _half(self._trial_size)
        if failures.crashes >= _CRASHES_OF_A_SUSPECT:
            self._suspects[request.number] = request

    def note_shortage(self, request: Request) -> None:
        """Its step ran out of memory, and the next will be smaller."""
        request.failures.count += 1
        request.failures.other_blame += _SHORTAGE

    def note_lost_work(self, request: Request) -> None:
        """A transfer failed, or its pipeline does not know it."""
        request.failures.count += 1
        request.failures.other_blame += _ONE_OF_THREE

    def gives_up(self, request: Request) -> bool:
        return max(request.failures.crash_blame, request.failures.other_blame) >= _GUILTY

    def is_last_transfer(self, request: Request) -> bool:
        """Whether one more failed transfer would end it."""
        return request.failures.other_blame + _ONE_OF_THREE >= _GUILTY

    # Progress

    def note_commit(self, request: Request, end: int) -> None:
        """Only new ground counts, or a request that always fails at the same chunk would be retried for ever."""
        failures = request.failures
        if end > failures.furthest:
            failures.furthest = end
            failures.crash_blame = failures.other_blame = 0

    def note_token(self, request: Request) -> None:
        self.note_commit(request, len(request.tokens))
        failures = request.failures
        failures.count = failures.crashes = failures.trial_size = 0
        failures.quarantined = False

    def dismiss(self, request: Request) -> bool:
        """The request has had a token or has ended. Returns whether that ends a trial."""
        self._suspects.pop(request.number, None)
        if request not in self._trial:
            return False
        self._trial.remove(request)
        return not self._trial


def _half(count: int) -> int:
    return (count + 1) // 2

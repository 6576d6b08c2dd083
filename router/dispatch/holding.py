"""What a trainer's pauses and aborts do to a router's calls.

A held call is on no pipeline and has no version. When it goes on, it takes the version that then serves, and is opened
with the tokens that it has delivered, as after a preemption. If the weights are the same, the prefix cache has its KV.
"""

from baton.common import messages as m
from baton.router.controls import Controls
from baton.router.dispatch.lifecycle import Lifecycle
from baton.router.dispatch.records import Request

ABORTED = m.Error("aborted", "The request was aborted.")


def follow(lifecycle: Lifecycle, before: Controls, now: float) -> None:
    """After the fleet has taken new controls."""
    controls = lifecycle.fleet.versions.controls
    if not controls.holds_calls:
        return
    if controls.aborts != before.aborts:
        abort(lifecycle, None, now)
    if not before.holds_calls:
        _take_back(lifecycle, now)


def abort(lifecycle: Lifecycle, name: str | None, now: float) -> None:
    """Ends the prompts with that `rid` or reply id, or all with None. Their clients keep the tokens so far."""
    versions = lifecycle.fleet.versions
    for request in _requests(lifecycle):
        prompt = request.prompt
        if name is not None and name not in (prompt.rid, prompt.call_id):
            continue
        if prompt.weight_version is None and versions.serving is not None:  # it has never been opened
            prompt.weight_version = versions.controls.weight_version(versions.serving)
        ending = m.Failed(request.number, request.attempt.number, ABORTED)
        lifecycle.outputs.deliveries.append((prompt, request.choice, ending))
        lifecycle.end(request, "aborted", now)


def _take_back(lifecycle: Lifecycle, now: float) -> None:
    for request in _requests(lifecycle):
        request.prompt.version = None
        if request.prompt_logprobs:  # a prompt is scored by one version
            request.prompt_logprobs = []
        if request.stay:
            lifecycle.retry(request, request.decode, None, now, keep_stay=False)


def _requests(lifecycle: Lifecycle) -> list[Request]:
    return [request for requests in lifecycle.calls.values() for request in requests.values()]

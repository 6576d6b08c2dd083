"""The commands that tell a pipeline what to do with a request."""

from baton.common import messages as m
from baton.router.dispatch.records import Pipeline, Request


def open_command(
    request: Request, parent: Request | None, *, local: bool, isolated: bool, prefill_pipelines: int, claim: bytes
) -> m.Open:
    return m.Open(
        request=request.number,
        attempt=request.attempt.number,
        tokens=request.tokens.copy(),
        prompt_length=len(request.prompt.tokens),
        sampling=request.prompt.sampling,
        choice=request.choice,
        parent=parent.number if parent else None,
        top_logprobs=request.top_logprobs,
        # The cache holds no logprobs, so it may cover only the tokens whose logprobs the router has.
        max_cached=None if request.prompt_logprobs is None else len(request.prompt_logprobs),
        local=local,
        isolated=isolated,
        call=request.call,
        resumed=request.has_had_a_grant,
        prefill_pipelines=prefill_pipelines,
        version=request.decode.version,
        claim=claim,
    )


def read_command(request: Request, *, isolated: bool = False, claim: bytes = b"") -> m.Read:
    return m.Read(
        request=request.number,
        attempt=request.attempt.number,
        tokens=request.tokens.copy(),
        start=request.attempt.start,
        replay=request.attempt.start - request.attempt.resume,
        to=request.decode.layout,
        top_logprobs=request.top_logprobs,
        isolated=isolated,
        call=request.call,
        version=request.decode.version,
        cached_only=request.attempt.fetch is not None,
        expected=len(request.tokens) - request.attempt.prefill_load,
        claim=claim,
    )


def supply_command(request: Request, admitted: m.Admitted, prefill: Pipeline) -> m.Supply:
    """For a prefill pipeline that cannot resume as late as decode can."""
    end = request.attempt.resume
    start = min(admitted.cached + admitted.stored, end)
    return m.Supply(request.number, request.attempt.number, start, end, prefill.layout, replay=start - admitted.cached)


def parent_of(request: Request, candidates: list[Pipeline]) -> Request | None:
    """Choice 0 of the same prompt, if this request can go to its pipeline and share its blocks."""
    first = request.first_choice
    has_generated = len(request.tokens) > len(request.prompt.tokens)
    if first and first.stay and first.decode in candidates and not has_generated:
        return first
    return None

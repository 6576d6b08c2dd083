"""What messages of every kind are made of."""

from typing import Literal

import msgspec

PROTOCOL_VERSION = 1

FEED = -1
"""Stands in `Work.tokens` for a token that the previous forward step leaves on the device for that request.

The first token of a work is the one that it sampled, and later ones are a drafter's guesses.
"""

Range = tuple[int, int]
Role = Literal["prefill", "decode"]
Finish = Literal["stop", "length"]
TierName = Literal["host", "folder"]
Entry = tuple[int, bytes]
"""What names a block in the prefix cache and in the tiers: its group, and the digest of the prefix that it ends."""


class Record(msgspec.Struct, frozen=True, array_like=True):
    """A part of a message."""


class Message(msgspec.Struct, frozen=True, array_like=True, tag=True):
    """Something that travels on its own."""


class ThinkingBudget(Record, frozen=True):
    """After `tokens` tokens of thinking, the sampler writes `closing_tokens`."""

    tokens: int
    opener: str
    closer: str
    opened: bool  # the prompt has begun the thinking
    closing_tokens: tuple[int, ...]
    token_texts: bytes  # a msgpack map of the tokens that may be part of a marker, shared by a model's requests


class Sampling(msgspec.Struct, frozen=True, omit_defaults=True):
    """How to choose tokens. The router has validated every field."""

    max_tokens: int
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 is off
    min_p: float = 0.0
    seed: int = 0  # a signed 64-bit integer
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    min_tokens: int = 0
    stop_token_ids: tuple[int, ...] = ()  # the model's EOS ids included, unless they are ignored
    logprobs: int | None = None  # how many alternatives to report; None reports no logprob at all
    processed_logprobs: bool = False  # report them after penalties, bias, grammar and temperature
    grammar: str | None = None  # an encoded `Source`, from baton.common.grammar
    grammar_tier: int = 0  # the worker that the router's check of it needed
    thinking_budget: ThinkingBudget | None = None
    routed_experts: bool = False  # report each token's experts

    @property
    def reads_history(self) -> bool:
        """Whether the next draw needs the previous token on the host."""
        return bool(
            self.grammar is not None
            or self.thinking_budget is not None
            or self.presence_penalty
            or self.frequency_penalty
            or self.repetition_penalty != 1.0
        )


class Logprob(Record, frozen=True):
    """A token's log-probability under the model, unless its sampling asks for `processed_logprobs`."""

    value: float
    top: tuple[tuple[int, float], ...] = ()  # likeliest first


Logprobs = tuple[Logprob, ...]
Spans = tuple[tuple[float, float], ...]
"""When each stage began and ended a step, by its own wall clock."""

ErrorCode = Literal["constraint", "internal", "unavailable", "aborted"]
"""`constraint`: the request's own grammar or stop rules cannot be met. `internal`: the fault is the server's.
`unavailable`: no pipeline can serve it now, and the client may try again.
`aborted`: a trainer has ended it, and the client gets its tokens so far."""


class Error(Record, frozen=True):
    """Why a request cannot go on. Programs read the code, and the client reads the message."""

    code: ErrorCode
    message: str


NOT_FINITE = Error("internal", "The model's logits were not finite.")


class Sample(Record, frozen=True):
    token: int
    logprob: Logprob | None = None
    error: Error | None = None  # only this row failed, and `token` means nothing
    late: bool = False  # its grammar mask was not ready, so nothing was drawn; `Prepared` says when to run it again
    accepted: tuple["Sample", ...] = ()  # the draws before this one in its work, each of which equalled the draft
    draft: tuple[int, ...] = ()  # a guess at the tokens after this one, for the next work to verify
    routed_experts: bytes = b""  # as in `Generated`

    @property
    def tokens(self) -> list[int]:
        """All that its work has drawn."""
        tokens = [each.token for each in self.accepted]
        if not self.late:
            tokens.append(self.token)
        return tokens


class Shard(Record, frozen=True):
    """One rank of one stage: where it listens and which part of the model's state it holds."""

    name: str  # the same in every epoch
    address: str
    layers: Range
    heads: Range  # of the queries. Each layer's state is divided in the same proportion.


class Layout(Record, frozen=True):
    """One epoch of a pipeline. `shards` is ordered by stage, then by rank."""

    pipeline: str
    epoch: int
    tp: int
    shards: tuple[Shard, ...]

    @property
    def stages(self) -> int:
        return len(self.shards) // self.tp

    @property
    def identity(self) -> tuple[str, int]:
        return self.pipeline, self.epoch


class Call(Record, frozen=True):
    """What the requests of one API call have in common."""

    number: int  # that of its first request
    priority: int = 0  # lower goes first
    cache_salt: bytes = b""  # requests share cached prefixes only if this is equal

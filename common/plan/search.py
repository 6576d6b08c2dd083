"""Finds TP and PP for a model that needs several GPUs.

Both roles get one TP width, which fits a host. At each width, stages are added until the pools are ample or the GPUs
run out. Of all the layouts met on the way, the best is the one that, in this order:

1. holds a whole context,
2. holds a modest batch,
3. has a prefill pipeline of its own,
4. decodes the most tokens for the bytes that a token waits for.

TP's copies count in all of these. Every rank keeps a latent row whole, and a KV head is repeated where there are
more ranks than heads. So a wider stage reads its weights sooner, but not its KV, and its pool holds fewer requests.
PP copies nothing.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from baton.common.errors import UserError
from baton.common.messages import Role
from baton.common.models.config import ModelConfig
from baton.common.models.shard import kv_states, model_shard, tp_obstacle
from baton.common.options import Options, ResolvedOptions
from baton.common.plan.cards import Cards
from baton.common.plan.costs import shard_of
from baton.common.plan.layout import count, roles, shard_count
from baton.common.plan.memory import (
    TYPICAL_TOKENS,
    PipelinePlan,
    format_bytes,
    is_ample,
    plan_pipeline,
    share_bytes,
)
from baton.common.plan.resolve import resolve

SHAPE_FLAGS = frozenset({"prefill_tp", "decode_tp", "prefill_pp", "decode_pp"})
MODEST_BATCH = 16  # requests of TYPICAL_TOKENS
_MOST_GPUS_PER_COPY = 3  # times those that the weights alone would fill, beyond which more GPUs are not the cure


def with_flags(given: Options, **flags: Any) -> Options:
    """The same settings, but for these. None leaves one open."""
    settings = given.model_dump(exclude_unset=True) | flags
    return Options(**{name: value for name, value in settings.items() if value is not None})


def plan_on_cards(config: ModelConfig, options: ResolvedOptions, cards: Cards) -> list[PipelinePlan]:
    """Of each role. Ranks share the cards evenly if there are too few."""
    share = share_bytes(cards.nbytes, options, math.ceil(shard_count(options) / cards.count))
    return [plan_pipeline(config, options, role, share) for role in roles(options)]


def holds_a_request(plan: PipelinePlan, options: ResolvedOptions) -> bool:
    """A smaller pool starts, but is of little use unless it was asked for."""
    return options.max_total_tokens is not None or plan.tokens >= min(options.context_length, TYPICAL_TOKENS)


@dataclass(frozen=True)
class Candidate:
    flags: Options  # those that were given, with the layout
    options: ResolvedOptions
    plans: dict[Role, PipelinePlan]  # of the roles that fit

    @property
    def fits(self) -> bool:
        return len(self.plans) == len(roles(self.options))

    def pool_tokens(self, role: Role) -> int:
        return self.plans[role].tokens if role in self.plans else 0

    @property
    def holds_context(self) -> bool:
        return all(plan.tokens >= self.options.context_length for plan in self.plans.values())

    @property
    def batch(self) -> int:
        """The typical requests that decode runs at a time."""
        return min(self.plans["decode"].typical_requests, self.options.max_running_requests)

    @property
    def short_roles(self) -> list[Role]:
        """Those that another stage would help."""
        ample = {role for role, plan in self.plans.items() if is_ample(plan, self.options)}
        return [role for role in roles(self.options) if role not in ample]


class Search:
    """`given` leaves TP and PP open. Its replicas are kept."""

    def __init__(self, given: Options, config: ModelConfig, card_bytes: int) -> None:
        self._given = given
        self._config = config
        self._options = resolve(given, config, gpus=shard_count(given))
        self._share = share_bytes(card_bytes, given, 1)
        self._card_bytes = card_bytes
        self._plans: dict[tuple[Role, ResolvedOptions], PipelinePlan | None] = {}
        whole = model_shard(config, (0, config.layers), self._options.context_length)
        self.weight_bytes = sum(parameter.nbytes(self._options.dtype) for parameter in whole.parameters.values())

    @property
    def fewest_gpus(self) -> int:
        """That the weights of one pipeline would fill."""
        return math.ceil(self.weight_bytes / self._share)

    @property
    def fewest_pipelines(self) -> int:
        return self._given.decode_replicas + min(self._prefill_counts())

    def best(self, cards: Cards) -> Candidate | None:
        found: list[Candidate] = []
        for prefill_replicas in self._prefill_counts():
            for tp in reversed(range(1, cards.hosts.widest + 1)):
                if tp_obstacle(self._config, tp):
                    continue
                at_this_width = list(self._deepen(prefill_replicas, tp, cards))
                found += at_this_width
                if any(not each.short_roles for each in at_this_width):
                    break  # a narrower one could only be slower
            if any(each.holds_context and each.batch >= MODEST_BATCH for each in found):
                break  # so the roles need not be colocated
        best = max(found, key=self._merit, default=None)
        return best and self._with_second_prefill_stage(best, cards)

    def on_fewest_gpus(self, per_host: int) -> Candidate | None:
        least = self.fewest_pipelines * self.fewest_gpus
        for gpus in range(least, _MOST_GPUS_PER_COPY * least + per_host):
            if best := self.best(Cards.alike(gpus, self._card_bytes, per_host)):
                return best
        return None

    def _prefill_counts(self) -> list[int]:
        if "prefill_replicas" in self._given.model_fields_set:
            return [self._given.prefill_replicas]
        return [1, 0]

    def _deepen(self, prefill_replicas: int, tp: int, cards: Cards) -> Iterator[Candidate]:
        """Gives one stage after another to the role that has the smaller pool, and yields each layout that plans."""
        depths: dict[Role, int] = {"decode": math.ceil(self.fewest_gpus / tp)}
        if prefill_replicas:
            depths["prefill"] = depths["decode"]

        def layout(depths: dict[Role, int]) -> Options:
            stages = {f"{role}_pp": depth for role, depth in depths.items()}
            return with_flags(self._given, prefill_replicas=prefill_replicas, prefill_tp=tp, decode_tp=tp, **stages)

        def has_room(depths: dict[Role, int]) -> bool:
            return max(depths.values()) <= self._config.layers and cards.hosts.hold(layout(depths))

        while has_room(depths):
            candidate = self._try(layout(depths), cards)
            if candidate.fits:
                yield candidate
            short = sorted(candidate.short_roles, key=candidate.pool_tokens)
            deeper = [depths | {role: depths[role] + 1} for role in short]
            if not any(map(has_room, deeper)):
                return
            depths = next(filter(has_room, deeper))

    def _with_second_prefill_stage(self, best: Candidate, cards: Cards) -> Candidate:
        """As a small model has, where there are GPUs for it: two chunks of a prompt then run at once."""
        flags = with_flags(best.flags, prefill_pp=2)
        if best.flags.prefill_pp != 1 or self._config.layers < 2 or not cards.hosts.hold(flags):
            return best
        deeper = self._try(flags, cards)
        return deeper if deeper.fits and deeper.holds_context >= best.holds_context else best

    def _try(self, flags: Options, cards: Cards) -> Candidate:
        options = resolve(flags, self._config, gpus=cards.count)
        return Candidate(flags, options, {role: plan for role in roles(options) if (plan := self._plan(role, options))})

    def _plan(self, role: Role, options: ResolvedOptions) -> PipelinePlan | None:
        if role == "prefill":  # whose plan does not depend on decode's depth
            options = options.model_copy(update={"decode_pp": 1})
        if (role, options) not in self._plans:
            try:
                plan = plan_pipeline(self._config, options, role, self._share)
                self._plans[role, options] = plan if holds_a_request(plan, options) else None
            except UserError:
                self._plans[role, options] = None
        return self._plans[role, options]

    def _merit(self, candidate: Candidate) -> tuple[bool, int, bool, float]:
        modest = min(candidate.batch, MODEST_BATCH)
        return candidate.holds_context, modest, "prefill" in candidate.plans, self._decode_rate(candidate)

    def _decode_rate(self, candidate: Candidate) -> float:
        """Tokens for each byte that one rank of every stage reads in turn. The stages divide the batch among them."""
        options, plan = candidate.options, candidate.plans["decode"]
        rows = math.ceil(candidate.batch / options.decode_pp)
        rank = shard_of(self._config, options, "decode", (0, self._config.layers), rank=0)
        weights = sum(layer.cost(options.dtype, rows=rows) for layer in rank.layers)
        pools = sum(shard.pool_bytes for shard in plan.shards if shard.rank == 0)
        return candidate.batch / (weights + rows * pools / max(plan.typical_requests, 1))

    def explain(self, chosen: Candidate, cards: Cards) -> list[str]:
        """Why it was chosen, for the user."""
        tp = chosen.options.decode_tp
        width = f"TP {tp} is the best of the widths that fit a host of {count(cards.hosts.widest, 'GPU')}"
        state = min(kv_states(self._config), key=lambda state: state.heads, default=None)
        if state and state.heads < cards.hosts.widest:
            what = "latent row" if state.is_plain else "KV head"
            if tp > state.heads:
                width += f", counting its {tp // state.heads} copies of each {what}"
            else:
                width += f", and a wider one would copy each {what}"
        holds = count(chosen.plans["decode"].typical_requests, "typical request")
        if chosen.holds_context:
            holds = f"the whole context, or {holds}"
        need = "the model needs several GPUs"
        if tp * chosen.options.decode_pp == 1:
            need = "the usual layout does not fit"
        sentences = [
            f"With {format_bytes(self.weight_bytes)} of weights, {need}.",
            f"{width}; at PP {chosen.options.decode_pp}, decode holds {holds}.",
        ]
        if "prefill" not in chosen.plans and len(self._prefill_counts()) > 1:
            sentences.append("A second copy, for prefill, would leave too little room for KV.")
        return sentences

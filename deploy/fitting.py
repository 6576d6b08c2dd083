"""Settles the layout on GPUs, for `baton plan` and `baton serve` alike, or says which launch line would fit."""

import json
import shlex
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from baton.common.checkpoints.config import read_config
from baton.common.checkpoints.draft import read_draft_config
from baton.common.checkpoints.formats.rounded import rounded_like, with_quantization
from baton.common.checkpoints.source import locate
from baton.common.errors import UserError
from baton.common.models.config import ModelConfig
from baton.common.options import Options, ResolvedOptions
from baton.common.plan.cards import Cards
from baton.common.plan.layout import count, explain_layout, roles, shard_count
from baton.common.plan.memory import format_bytes
from baton.common.plan.resolve import resolve, wants_gpu
from baton.common.plan.search import SHAPE_FLAGS, Search, holds_a_request, plan_on_cards, with_flags
from baton.deploy.config import Config
from baton.deploy.merging import ENVIRONMENT

_REPLICA_FLAGS = frozenset({"prefill_replicas", "decode_replicas"})
_LENGTH_TO_KEEP = 0.8  # of the longest request, when staging moves onto a shared GPU


class Fitted(NamedTuple):
    options: ResolvedOptions
    reasons: list[str]  # sentences for the user
    chosen: dict[str, int | str]  # the flags that were picked to make the model fit


def read_configs(config: Config) -> ModelConfig:
    """Of the model and its drafter. It downloads no weights."""
    folder = locate(config.model, config.revision, weights=False)
    model = with_quantization(read_config(folder), config.quantization)
    name, revision = config.draft
    if name is not None:
        folder = locate(name, revision, weights=False)
    elif not config.drafts_with_mtp:
        return model
    draft = read_draft_config(model, folder, mtp=config.drafts_with_mtp)
    return replace(model, draft=rounded_like(model, draft))


def fit(config: Config, model: ModelConfig, cards: Cards) -> Fitted:
    """A TP or PP that was given is taken at its word. Without one, a model that needs several GPUs gets them."""
    given = config.options()
    if not wants_gpu(given, cards.count):
        return Fitted(resolve(given, model, gpus=cards.count), [], {})
    try:
        fitted = _fit(given, model, cards)
    except UserError as error:
        raise UserError(f"{error}{_cure(config, model, cards)}") from None
    kept_its_layout = SHAPE_FLAGS.isdisjoint(fitted.chosen)
    if kept_its_layout and (line := _line_for_whole_context(config, model, fitted.options, cards)):
        fitted.reasons.append(f"The pool is smaller than the context. This holds all of it: {line}")
    return fitted


def _fit(given: Options, model: ModelConfig, cards: Cards) -> Fitted:
    as_given = _as_given(given, model, cards)
    options = as_given.options
    shortage = None
    try:
        if all(holds_a_request(plan, options) for plan in plan_on_cards(model, options, cards)):
            return as_given
    except UserError as error:
        if cards.are_alike:  # or else its ranks may all land on the larger ones
            shortage = error
    if cards.were_counted and not _sets_any(given, SHAPE_FLAGS):
        search = Search(given, model, cards.nbytes)
        if best := search.best(cards):
            layout, *rest = _describe(best.flags, best.options, model, cards)
            chosen = best.flags.model_dump(include={*SHAPE_FLAGS, "prefill_replicas"}, exclude_unset=True)
            return Fitted(best.options, [layout, *search.explain(best, cards), *rest], chosen)
        if shortage and search.fewest_gpus > 1:
            gpus = f"{count(cards.count, 'GPU')} of {format_bytes(cards.nbytes)}"
            layout = "layout"
            if _sets_any(given, _REPLICA_FLAGS):
                layout = f"layout of {count(search.fewest_pipelines, 'pipeline')}"
            raise UserError(f"With {format_bytes(search.weight_bytes)} of weights, no {layout} fits {gpus}.")
    if shortage:
        raise shortage
    return as_given


def _as_given(given: Options, model: ModelConfig, cards: Cards) -> Fitted:
    """On shared GPUs that are short of room, ZeroMQ leaves more to the pools: its staging is in host memory."""
    options = resolve(given, model, gpus=cards.count)
    reasons = _describe(given, options, model, cards)
    if options.kv_transport != "ipc" or not options.links_fall_back:
        return Fitted(options, reasons, {})
    through_host = resolve(with_flags(given, kv_transport="zmq"), model, gpus=cards.count)
    if _longest_request(model, options, cards) > _LENGTH_TO_KEEP * _longest_request(model, through_host, cards):
        return Fitted(options, reasons, {})
    reasons.append("The GPUs have little room for KV in transit, so it passes through host memory, which is slow.")
    return Fitted(through_host, reasons, {"kv_transport": "zmq"})


def _longest_request(model: ModelConfig, options: ResolvedOptions, cards: Cards) -> int:
    try:
        return min(options.context_length, *(plan.tokens for plan in plan_on_cards(model, options, cards)))
    except UserError:
        return 0


def _line_for_whole_context(config: Config, model: ModelConfig, options: ResolvedOptions, cards: Cards) -> str:
    """It is only offered: a layout that works must not grow onto cards that its user may keep for `baton scale`."""
    if not cards.were_counted or options.max_total_tokens is not None:
        return ""
    with suppress(UserError):
        if any(plan.tokens < options.context_length for plan in plan_on_cards(model, options, cards)):
            given = with_flags(config.options(), **dict.fromkeys(SHAPE_FLAGS))
            best = Search(given, model, cards.nbytes).best(cards)
            if best and best.holds_context:
                return launch_line(config, best.options)
    return ""


def _sets_any(given: Options, flags: frozenset[str]) -> bool:
    return not flags.isdisjoint(given.model_dump(exclude_unset=True, exclude_none=True))


def _describe(given: Options, options: ResolvedOptions, model: ModelConfig, cards: Cards) -> list[str]:
    sentences = explain_layout(given, options, model.layers, cards.count)
    tp = max(map(options.tp, roles(options)))
    if cards.splits_a_stage(options):
        sentences.append(f"TP {tp} spans hosts of {count(cards.per_host, 'GPU')}, which is slow; use PP between hosts.")
    return sentences


def _cure(config: Config, model: ModelConfig, cards: Cards) -> str:
    """What follows an error: a line that gives up TP and PP, then the replicas, and last of all takes more GPUs.

    It is empty if the layout is not at fault.
    """
    given = config.options()
    if not cards.were_counted:  # so there are GPUs for both roles
        given = with_flags(given, prefill_replicas=given.prefill_replicas, **dict.fromkeys(SHAPE_FLAGS))
    for flags in (SHAPE_FLAGS, _REPLICA_FLAGS):
        if cards.were_counted and _sets_any(given, flags):
            given = with_flags(given, **dict.fromkeys(flags))
            with suppress(UserError):
                return f" This fits: {launch_line(config, _fit(given, model, cards).options)}"
    with suppress(UserError):
        if best := Search(given, model, cards.nbytes).on_fewest_gpus(cards.per_host):
            return f" This fits {count(shard_count(best.options), 'GPU')}: {launch_line(config, best.options)}"
    return ""


def launch_line(config: Config, layout: Options) -> str:
    """All that `config` was given, with another layout. A secret is named by its variable, and never shown."""
    settings = config.model_dump(mode="json", exclude_unset=True, exclude_none=True, round_trip=True)
    settings = {name: value for name, value in settings.items() if name not in {"model", *SHAPE_FLAGS, *_REPLICA_FLAGS}}
    if layout.prefill_replicas and layout.prefill_tp != layout.decode_tp:
        settings |= {"prefill_tp": layout.prefill_tp, "decode_tp": layout.decode_tp}
    else:
        settings["tp_size"] = layout.decode_tp
    for role in ("prefill", "decode"):
        if layout.replicas(role):
            settings[f"{role}_pp"] = layout.pp(role)
        if layout.replicas(role) != 1:
            settings[f"{role}_replicas"] = layout.replicas(role)
    words = ["baton serve", shlex.quote(config.model)]
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if name in ENVIRONMENT:
            words.append(f'--{flag} "${ENVIRONMENT[name]}"')
        elif isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            words.append(f"--{flag} {shlex.quote(value if isinstance(value, str) else json.dumps(value))}")
    return " ".join(words)

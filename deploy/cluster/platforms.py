"""Keeps a cluster of mixed hardware from filing its KV under the cache key of a cluster of one kind."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress

from baton.common.errors import UserError
from baton.common.runtime.actor import Loaded, StageActor
from baton.deploy.cluster.actor_group import ActorGroup
from baton.deploy.cluster.state import State


async def announce_platforms(state: State, loaded: Iterable[Loaded]) -> None:
    """Before a pipeline serves. Those of lost pipelines still count, since their KV lives on in other pools."""
    state.platforms.update(each.platform for each in loaded)
    if state.options.kv_cache_dir and len(state.platforms) > 1:
        groups = [group for group in state.groups.values() if group.role == "decode" and group.layout]
        platforms = frozenset(state.platforms)
        await asyncio.gather(*(_tell(group, index, platforms) for group in groups for index in range(len(group.hosts))))


async def _tell(group: ActorGroup, index: int, platforms: frozenset[str]) -> None:
    with suppress(UserError):  # it is lost, and its replacement will be told
        await group.call(index, _add_platforms, platforms)


def _add_platforms(actor: StageActor, platforms: frozenset[str]) -> None:
    actor.cache_key.add_platforms(platforms)

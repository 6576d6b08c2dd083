"""Refuses a --kv-cache-dir that can never work, before any weights are loaded."""

from baton.common.errors import UserError
from baton.common.runtime.actor import StageActor
from baton.common.tiers.folder.probe import lasting_fault
from baton.deploy.cluster.actor_group import ActorGroup
from baton.deploy.cluster.state import State


async def check_cache_folder(state: State, group: ActorGroup) -> None:
    """Only at the first start. Later a bad folder costs only time, so it must not keep a replacement from serving."""
    path = state.options.kv_cache_dir
    if path is None or state.started or group.role != "decode":
        return
    a_shard_on = {host.address: index for index, host in enumerate(group.hosts)}
    for address, index in a_shard_on.items():
        if cause := await group.call(index, _find_fault, str(path)):
            raise UserError(f"--kv-cache-dir {path} cannot be used on {address}: {cause}.")


def _find_fault(actor: StageActor, path: str) -> str | None:
    return lasting_fault(path)

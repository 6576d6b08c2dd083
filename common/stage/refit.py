"""Changes the weights of a shard whose pipeline is closed, or lends its memory to a trainer."""

from collections.abc import Collection

from baton.common.stage.load import ShardSource
from baton.common.stage.runner import Runner, gpu_shortage_explained, release_garbage


def refit(runner: Runner, source: ShardSource, released: Collection[str]) -> None:
    """All ranks of a stage call it together. After an error, the shard is of no more use.

    The old weights go before the new ones come, since a GPU has no room for both. Its graphs are then captured anew.
    """
    fingerprint = source.checkpoint.fingerprint(source.options)
    staying = None  # a trainer takes memory and gives it back in several calls, and a load may take a minute
    if runner.has_weights:
        if runner.fingerprint == fingerprint and "weights" not in released:
            staying = runner.weights, runner.draft_model.weights if runner.draft_model else None
        runner.drop_weights()
    with gpu_shortage_explained(source.plan):
        runner.set_pool(present="kv_cache" not in released)
        if runner.device.type == "cuda":
            release_garbage(runner.device)
        if "weights" not in released:
            weights, draft_weights = staying or source.load(runner.kernels)
            runner.take_weights(weights, draft_weights, fingerprint)
        if not released:
            runner.capture_graphs()

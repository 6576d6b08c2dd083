"""Holds a checkpoint's headers against its config."""

from collections.abc import Mapping
from pathlib import Path

from baton.common.checkpoints.config import tensor_name, text_tensors_among
from baton.common.checkpoints.files import EMBEDDING, HEAD, INDEX, WEIGHTS, indexed_files, read_json, read_tensors
from baton.common.checkpoints.stored import Stored
from baton.common.errors import UserError
from baton.common.models.config import ModelConfig
from baton.common.models.dense import Dense
from baton.common.models.format import Expected
from baton.common.models.shard import model_shard
from baton.common.models.stacks import names_in_stack, of_first_expert

ROPE_BUFFERS = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")
"""Llama 2 checkpoints and their fine-tunes may carry these, which follow from the config."""


def check_index(folder: Path, config: ModelConfig) -> None:
    """Needs no weights. A config does not tell all that was quantized, such as routers, but the tensors' names do."""
    if config.format == Dense() or (folder / WEIGHTS).exists() or not indexed_files(folder):
        return
    weight_map = read_json(folder / INDEX)["weight_map"]
    names = (tensor_name(stored, config.family) for stored in weight_map)
    listed = {config.format.tensor_name(name) for name in names if name}
    stacked = {first for name in listed for first in names_in_stack(name, config.family.stacks)}
    for layer in model_shard(config, (0, config.layers)).layers:
        tensors = (each for parameter in layer.parameters.values() for each in parameter.tensors())
        expected = {each.name for each in tensors if not each.optional}
        if missing := [name for name in expected - listed if of_first_expert(name) not in stacked]:
            raise UserError(f"{folder / INDEX} lacks the tensor {min(missing)}, which the model's config calls for.")


def checked_tensors(folder: Path, config: ModelConfig) -> dict[str, Stored]:
    """Exactly the tensors that the config calls for. A tied matrix appears under the embedding's name.

    Refuses, from the headers alone, whatever would fail to load or would load as a different model.
    """
    return matched_tensors(read_tensors(folder), config, folder)


def matched_tensors(as_stored: Mapping[str, Stored], config: ModelConfig, folder: Path) -> dict[str, Stored]:
    found = text_tensors_among(as_stored, config.family)
    found = {config.format.tensor_name(name): each for name, each in found.items() if not name.endswith(ROPE_BUFFERS)}
    if config.tied and HEAD in found:
        found.setdefault(EMBEDDING, found.pop(HEAD))
    tensors = {}
    for name, expected in expected_tensors(config).items():
        if name in found:
            tensors[name] = found.pop(name)
            check_tensor(expected, tensors[name])
        elif not expected.optional:
            raise UserError(f"The checkpoint in {folder} lacks the tensor {name}, which its config calls for.")
    found = {name: stored for name, stored in found.items() if not config.format.can_skip(name, stored)}
    if found:
        more = f" and {len(found) - 1} more" if len(found) > 1 else ""
        raise UserError(f"The checkpoint in {folder} holds {min(found)!r}{more}, for which its config has no place.")
    return tensors


def expected_tensors(config: ModelConfig) -> dict[str, Expected]:
    parameters = model_shard(config, (0, config.layers)).parameters.values()
    return {each.name: each for parameter in parameters for each in parameter.tensors()}


def check_tensor(expected: Expected, stored: Stored) -> None:
    name, shape, dtypes, other_shapes, _ = expected
    if stored.shape != shape and stored.shape not in other_shapes:
        raise UserError(
            f"The tensor {name} in {stored.path} has the shape {list(stored.shape)}, "
            f"but the config calls for {list(shape)}."
        )
    if stored.dtype not in dtypes:
        raise UserError(f"The tensor {name} in {stored.path} is {stored.dtype!r}, not {' or '.join(dtypes)}.")

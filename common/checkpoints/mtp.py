"""Finds the multi-token-prediction layers of a checkpoint, as a drafter for the model."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from baton.common.checkpoints.config import read_config, text_tensors
from baton.common.checkpoints.stored import Stored
from baton.common.errors import UserError
from baton.common.models.config import ModelConfig
from baton.common.models.dense import Dense
from baton.common.models.dtypes import FLOATS
from baton.common.models.families.mtp import Mtp

_INSTEAD = "use --speculative-algorithm ngram, or give an EAGLE-3 head as --speculative-draft-model-path"


def read_mtp_config(model: ModelConfig, folder: Path) -> ModelConfig:
    """`folder` is the model's, or holds another copy of it. Weights that are present settle what is quantized."""
    source = read_config(folder)
    module = source.family.mtp()
    if module is None:
        raise UserError(f"{folder} has no multi-token-prediction layers; {_INSTEAD}.")
    if (source.hidden_size, source.vocab_size) != (model.hidden_size, model.vocab_size):
        raise UserError(f"The multi-token-prediction layers in {folder} are for a model of another size.")
    family = Mtp(taps=(model.layers,), borrows_embedding=True, borrows_head=True, module=module)
    stored_format = source.format
    stored = _stored(folder, family)
    if stored is not None:
        if not stored:
            raise UserError(
                f"The checkpoint in {folder} was saved without its multi-token-prediction layers; {_INSTEAD}."
            )
        stored_format = stored_format.as_stored(stored)
        if all(each.dtype in FLOATS for each in stored.values() if len(each.shape) > 1):
            stored_format = Dense()  # quantizers copy what transformers does not load, and leave it out of their lists
    layers = len(module.prefixes)
    return replace(
        source,
        model_type="mtp",
        family=family,
        layers=layers,
        ropes=source.ropes[-1:] * layers,
        windows=(0,) * layers,
        format=stored_format,
        tied=False,
    )


def _stored(folder: Path, family: Mtp) -> dict[str, Stored] | None:
    with suppress(UserError):  # absent or damaged weights are for checked_tensors to report
        return text_tensors(folder, family)
    return None

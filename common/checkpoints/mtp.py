"""Finds the multi-token-prediction layers of a checkpoint, as a drafter for the model."""

from dataclasses import replace
from pathlib import Path

from baton.common.checkpoints.config import listed_tensors, read_config
from baton.common.errors import UserError
from baton.common.models.config import ModelConfig
from baton.common.models.dense import Dense
from baton.common.models.families.mtp import Mtp
from baton.common.models.format import Formats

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
    names = listed_tensors(folder, family)
    if not names and listed_tensors(folder, source.family):
        raise UserError(f"The checkpoint in {folder} was saved without its multi-token-prediction layers; {_INSTEAD}.")
    layers = len(module.prefixes)
    return replace(
        source,
        model_type="mtp",
        family=family,
        layers=layers,
        ropes=source.ropes[-1:] * layers,
        windows=(0,) * layers,
        format=_formats(source.format, names),
        tied=False,
    )


def _formats(of_model: Formats, names: list[str]) -> Formats:
    """Quantizers copy the layers that transformers does not load, and may leave them out of their config's lists."""
    as_stored = of_model.as_stored(names)
    none_is_quantized = as_stored == of_model.as_stored(None)
    return Dense() if names and none_is_quantized else as_stored

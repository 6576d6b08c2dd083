"""Drafts with an EAGLE-3 head. Its row at position i reads the model's hidden states at i, and the token at i + 1.

So the last entry of a block depends on the first token of the next. `Limits.key_overlap` puts that token into the
block's key in the prefix cache, and no hidden state has to outlive its step.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from baton.common.batching.upload import upload
from baton.common.checkpoints.weights import Weights
from baton.common.models.families.eagle3 import EMBEDDED, FUSION, FUSION_NORM, TAP_NORMS, TOKEN_OFFSETS, Eagle3
from baton.common.speculation.draft_model import DraftModel
from baton.common.speculation.drafter import Progress
from baton.kernels.interface import Batch, Place
from baton.kernels.operands import Operands
from baton.kernels.operations import RESIDUAL
from baton.kernels.program import KernelSet, Program


class Eagle3Head(DraftModel):
    def _compile(self) -> Program:
        return _HeadProgram(self._kernels, self.weights, self._places)

    def _settled_tokens(self, progress: Progress) -> list[int]:
        return [*progress.tokens[1:], progress.following]

    def _settled_states(self, progress: Sequence[Progress], taps: Tensor | None) -> Tensor:
        assert taps is not None
        rows = [each.first_row + offset for each in progress for offset in range(len(each.tokens))]
        tapped, weights, family = taps[upload(rows, taps.device)], self.weights.by_name, self._family
        if family.norm_before_fc:
            tapped = self._normalised(tapped, weights[FUSION_NORM])
        if family.fc_norm:
            for number, tap in enumerate(tapped.chunk(len(family.taps), dim=1)):
                tap.copy_(self._normalised(tap.contiguous(), weights[f"{TAP_NORMS}.{number}"]))
        return self._kernels.linear(tapped, weights[FUSION])

    def _guessed_states(self, results: Tensor) -> Tensor:
        if self._family.norm_output:
            assert self.weights.norm is not None
            return self._normalised(results, self.weights.norm)
        return results

    def _inputs(self, embedded: Tensor, states: Tensor | None) -> Tensor:
        assert states is not None
        return torch.cat([embedded, states], dim=1)

    def _model_tokens(self, choices: Tensor) -> Tensor:
        offsets: Tensor | None = self.weights.by_name.get(TOKEN_OFFSETS)
        return choices if offsets is None else choices + offsets[choices]

    @property
    def _family(self) -> Eagle3:
        assert isinstance(self._config.family, Eagle3)
        return self._config.family

    def _normalised(self, rows: Tensor, weight: Tensor) -> Tensor:
        return self._kernels.rms_norm(rows, weight, self._config.eps)


class _HeadProgram(Program):
    """The layer has two inputs, side by side in each row. It is only one layer, so it runs call by call."""

    def __init__(self, kernels: KernelSet, weights: Weights, places: Mapping[str, Place]) -> None:
        self._kernels, self._weights, self._places = kernels, weights, places

    def run(self, hidden: Tensor, batches: Sequence[Batch], keep: Tensor | None = None) -> Tensor:
        operands = Operands(self._kernels, self._weights.by_name, self._places, batches, reduce=None)
        embedded, states = hidden.chunk(2, dim=1)
        values = {EMBEDDED: embedded.contiguous(), RESIDUAL: states.contiguous()}
        (layer,) = self._weights.shard.layers
        for operation in layer.operations:
            inputs = [values[value.number] for value in operation.inputs]
            result = values[operation.output.number] = operation.run(operands, *inputs)
        return result if keep is None else result[keep]

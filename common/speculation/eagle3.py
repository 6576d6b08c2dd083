"""Drafts with an EAGLE-3 head."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from baton.common.checkpoints.weights import Weights
from baton.common.models.families.eagle3 import EMBEDDED, FUSION, FUSION_NORM, TAP_NORMS, TOKEN_OFFSETS, Eagle3
from baton.common.speculation.head import HeadDrafter
from baton.kernels.interface import Batch, Place
from baton.kernels.operands import Operands
from baton.kernels.operations import RESIDUAL
from baton.kernels.program import KernelSet, Program


class Eagle3Drafter(HeadDrafter):
    def _compile(self) -> Program:
        return _HeadProgram(self._kernels, self.weights, self._places)

    def _states_from(self, tapped: Tensor) -> Tensor:
        weights, family = self.weights.by_name, self._family
        if family.norm_before_fc:
            tapped = self._normalised(tapped, weights[FUSION_NORM])
        if family.fc_norm:
            for number, tap in enumerate(tapped.chunk(len(family.taps), dim=1)):
                tap.copy_(self._normalised(tap.contiguous(), weights[f"{TAP_NORMS}.{number}"]))
        return self._kernels.linear(tapped, weights[FUSION])

    def _guessed_states(self, results: Tensor) -> Tensor:
        return self._final_norm(results) if self._family.norm_output else results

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


class _HeadProgram(Program):
    """The first layer has two inputs, side by side in each row. Most heads have no other, so it runs call by call."""

    def __init__(self, kernels: KernelSet, weights: Weights, places: Mapping[str, Place]) -> None:
        self._kernels, self._weights, self._places = kernels, weights, places

    def run(self, hidden: Tensor, batches: Sequence[Batch], keep: Tensor | None = None) -> Tensor:
        operands = Operands(self._kernels, self._weights.by_name, self._places, batches, reduce=None)
        embedded, states = hidden.chunk(2, dim=1)
        result = states.contiguous()
        for layer in self._weights.shard.layers:
            values = {EMBEDDED: embedded.contiguous(), RESIDUAL: result}
            for operation in layer.operations:
                inputs = [values[value.number] for value in operation.inputs]
                result = values[operation.output.number] = operation.run(operands, *inputs)
        return result if keep is None else result[keep]

"""Drafts with a checkpoint's multi-token-prediction layers, which run again on their own result for each guess.

Both the model's hidden states and the layers' own results are read after their final norm, as they were trained.
"""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from baton.common.batching.choice import ChoosingProgram
from baton.common.messages import Work
from baton.common.models.families.mtp import Mtp
from baton.common.speculation.head import HeadDrafter
from baton.kernels.operations import ChooseTokens, WriteRows
from baton.kernels.program import Program


class MtpDrafter(HeadDrafter):
    def _states_from(self, tapped: Tensor) -> Tensor:
        assert self._of_model.norm is not None
        return self._kernels.rms_norm(tapped, self._of_model.norm, self._model.eps)

    def _guessed_states(self, results: Tensor) -> Tensor:
        return self._final_norm(results)

    def _inputs(self, embedded: Tensor, states: Tensor | None) -> Tensor:
        assert states is not None and isinstance(self._config.family, Mtp)
        module, weights = self._config.family.module, self.weights.by_name
        embedded = self._normalised(embedded, weights[module.embedding_norm])
        states = self._normalised(states, weights[module.hidden_norm])
        return self._kernels.linear(torch.cat([embedded, states], dim=1), weights[module.fusion])


class OneChoiceMtpDrafter(MtpDrafter):
    """As GLM-5.2 was trained: all of a draft attends to the rows that the indexer chose for its first guess.

    That choice rides behind each result. Later guesses store no rows, and on a GPU they run outside graphs.
    """

    def _compile(self) -> Program:
        return ChoosingProgram(self._compile_layers(), self._top_k, takes=False, gives=True)

    def _result_width(self) -> int:
        return self._config.hidden_size + 2 * self._top_k

    def _final_norm(self, results: Tensor) -> Tensor:
        return super()._final_norm(results[:, : self._config.hidden_size].contiguous())

    def _run_guesses(self, requests: Sequence[int], results: Tensor) -> None:
        works = []
        for request in requests:
            settled, position = self._settled_ends[request] - 1, self._next_positions[request]
            guess = self._last_guesses[request]
            # It sees what the first guess saw, and only its RoPE moves on.
            works.append(Work(request, settled, [guess], rope_offset=position - settled))
            self._next_positions[request] += 1
        inputs = self._inputs(self._embedded(works), self._guessed_states(results))
        with_choice = torch.cat([inputs, results[:, self._config.hidden_size :]], dim=1)
        self._results = self._later_program.run(with_choice, self._guess_batches(works))
        self._rows = {request: row for row, request in enumerate(requests)}

    @cached_property
    def _later_program(self) -> Program:
        layers = [
            [operation for operation in layer.operations if not isinstance(operation, WriteRows | ChooseTokens)]
            for layer in self.weights.shard.layers
        ]
        program = self._kernels.compile(layers, self.weights.by_name, self._places)
        return ChoosingProgram(program, self._top_k, takes=True, gives=True)

    @property
    def _top_k(self) -> int:
        return self._config.family.chosen_tokens()

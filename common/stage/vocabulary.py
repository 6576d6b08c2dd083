"""A model's two ends, the embedding and the LM head, whose rows the TP ranks of a stage divide among them."""

import torch
from torch import Tensor
from torch.nn import functional

from baton.common.checkpoints.weights import Weights
from baton.common.models.blocks import longest
from baton.common.models.config import ModelConfig
from baton.common.models.logits import adjust_logits
from baton.common.models.shard import vocabulary_shares
from baton.common.transfer.groups import TensorGroup
from baton.kernels.interface import Kernels


class Vocabulary:
    """With a `group`, all its ranks must make each call together, on the same rows."""

    def __init__(self, config: ModelConfig, weights: Weights, kernels: Kernels, group: TensorGroup | None) -> None:
        self._config = config
        self._weights = weights
        self._kernels = kernels
        self._group = group
        self._shares = vocabulary_shares(config.vocab_size, group.size if group else 1)
        self._widest = longest(self._shares)

    def embed(self, tokens: Tensor) -> Tensor:
        """It never waits for the device, so a graph can hold it."""
        table = self._weights.embedding
        assert table is not None
        if self._group is None:
            hidden = self._kernels.embed(table, tokens)
        else:
            # One rank has a token's row and the others add zeros, so the sum is exact.
            start, end = self._shares[self._group.rank]
            nearest = tokens.clamp(start, end - 1)
            hidden = self._kernels.embed(table, nearest - start)
            hidden = self._group.sum(hidden.masked_fill_((nearest != tokens)[:, None], 0))
        scale = self._config.embedding_scale
        return hidden if scale == 1 else hidden.mul_(scale)

    def logits(self, hidden: Tensor) -> Tensor:
        """Of the whole vocabulary, in float32. On rank 0, while each other rank calls `send_logits`."""
        if self._group is None:
            logits = self._own_logits(hidden).float()
        else:
            logits = hidden.new_empty((len(hidden), self._config.vocab_size), dtype=torch.float32)
            for (start, end), part in zip(self._shares, self.send_logits(hidden), strict=True):
                logits[:, start:end].copy_(part[:, : end - start])
        return adjust_logits(logits, self._config.family)

    def send_logits(self, hidden: Tensor) -> list[Tensor]:
        """Rank 0 gets every rank's, padded to one width."""
        assert self._group is not None
        own = self._own_logits(hidden)
        if padding := self._widest - own.shape[1]:
            own = functional.pad(own, (0, padding))
        return self._group.gather(own)

    def _own_logits(self, hidden: Tensor) -> Tensor:
        norm, head = self._weights.norm, self._weights.head
        assert norm is not None and head is not None
        return self._kernels.linear(self._kernels.rms_norm(hidden, norm, self._config.eps), head)

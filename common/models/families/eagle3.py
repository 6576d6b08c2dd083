"""An EAGLE-3 head: a Llama or Qwen3 layer, seldom more, that drafts from a few of another model's hidden states."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from baton.common.errors import UserError
from baton.common.models.blocks import gated_mlp, self_attention
from baton.common.models.families.head import Head
from baton.common.models.fields import Count
from baton.common.models.format import Expected, Reader
from baton.common.models.layer import Layer
from baton.common.models.parameters import Norm, Parameter
from baton.kernels.operations import Value

if TYPE_CHECKING:
    from torch import Tensor

    from baton.kernels.interface import Kernels

EMBEDDED = -1
"""The number of the first layer's second input: the embedding of the token after each hidden state."""

_LAYER = "model.layers.0."
FUSION = f"{_LAYER}fc"
FUSION_NORM = f"{_LAYER}input_norm"
TAP_NORMS = f"{_LAYER}fc_norm"  # then a dot and the tap's number
TOKEN_OFFSETS = f"{_LAYER}d2t"

_OLDER_NAMES = {
    "midlayer.": "layers.0.",
    "aux_norm_low.": "fc_norm.0.",
    "aux_norm_mid.": "fc_norm.1.",
    "aux_norm_high.": "fc_norm.2.",
}


@dataclass(frozen=True)
class TokenOffsets(Parameter):
    """The head's logit i is that of the model's token i + offsets[i]."""

    count: int
    vocab_size: int

    def tensors(self) -> Iterator[Expected]:
        yield Expected(self.name, (self.count,), {"I64": "int64"})

    def nbytes(self, dtype: str) -> int:
        return 8 * self.count

    def load(self, reader: Reader, kernels: Kernels) -> Tensor:
        import torch

        offsets = torch.frombuffer(bytearray(reader.content(self.name)), dtype=torch.int64)
        tokens = offsets + torch.arange(self.count)
        if tokens.min() < 0 or tokens.max() >= self.vocab_size:
            raise UserError(f"The EAGLE-3 head's d2t names tokens outside the model's {self.vocab_size}.")
        return offsets.to(kernels.device)


class Eagle3(Head, frozen=True, kw_only=True):
    architecture = "an EAGLE-3 head"
    algorithm = "eagle3"
    defaults = {"max_position_embeddings": 2048}
    partial_rotation = True

    target_hidden_size: Count
    draft_vocab_size: Count
    has_token_offsets: bool
    qk_norm: bool  # as in Qwen3
    norm_before_residual: bool = False
    norm_before_fc: bool = False  # one norm over all the taps
    fc_norm: bool = False  # a norm for each tap
    norm_output: bool = False  # its next guess reads its result after the final norm
    attention_bias: bool = False
    mlp_bias: bool = False

    def forward(self, layer: Layer, hidden: Value) -> None:
        """At first `hidden` is the fused taps, or the head's own last result. The last operation gives the result."""
        if layer.index == 0:
            self._declare_fusion(layer, hidden.width)
            if self.has_token_offsets:
                layer.declare(TokenOffsets(TOKEN_OFFSETS, self.draft_vocab_size, layer.config.vocab_size))
            embedded = layer.rms_norm(Value(EMBEDDED, hidden.width), "input_layernorm")
            normed = layer.rms_norm(hidden, "hidden_norm")
            stream = normed if self.norm_before_residual else hidden
            x = layer.join(embedded, normed)
        else:
            stream, x = hidden, layer.rms_norm(hidden, "input_layernorm")
        bias = self.attention_bias
        layer.add(stream, self_attention(layer, x, qkv_bias=bias, out_bias=bias, qk_norm=self.qk_norm))
        x = layer.rms_norm(stream, "post_attention_layernorm")
        layer.add(stream, gated_mlp(layer, x, bias=self.mlp_bias))

    def _declare_fusion(self, layer: Layer, width: int) -> None:
        """The drafter fuses the taps itself, since only a round's first guess reads them."""
        tapped = len(self.taps) * self.target_hidden_size
        layer.declare(layer.matrix([layer.part("fc", (width, tapped))]))
        if self.norm_before_fc:
            layer.declare(Norm(FUSION_NORM, tapped, self.norm_offset))
        if self.fc_norm:
            for number in range(len(self.taps)):
                layer.declare(Norm(f"{TAP_NORMS}.{number}", self.target_hidden_size, self.norm_offset))
        if self.norm_before_fc or self.fc_norm:
            layer.row_floats += 3 * tapped

    def logit_count(self, vocab_size: int) -> int:
        return self.draft_vocab_size

    def tensor_name(self, stored: str) -> str | None:
        """The original format calls the layer `midlayer`, and that of `speculators` calls it `layers.0`."""
        name = stored.removeprefix("model.")
        for older, newer in _OLDER_NAMES.items():
            name = name.replace(older, newer)
        if name == "t2d" or name.startswith("verifier"):
            return None  # for training
        if name.startswith(("fc.", "fc_norm.", "input_norm.", "d2t")):
            return _LAYER + name
        return name if name == "lm_head.weight" else f"model.{name}"

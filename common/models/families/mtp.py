"""Multi-token prediction (MTP): layers of a model's own kind, which its checkpoint holds besides the model.

They read the embedding of the next token and the model's last hidden state, each through a norm, joined in that order
and projected back to one stream. Their result passes through a norm of its own into the model's LM head.
"""

from baton.common.models.families.base import MtpModule
from baton.common.models.families.head import Head
from baton.common.models.format import Part
from baton.common.models.layer import Layer
from baton.common.models.parameters import Matrix, Norm
from baton.common.models.stacks import Stacks
from baton.kernels.operations import Value

_COPIES = ("embed_tokens.", "shared_head.head.")  # of the model's tables, in DeepSeek's and GLM's checkpoints
_ANY_LAYER = "model.layers.0."


class Mtp(Head, frozen=True, kw_only=True):
    """Its weights keep the checkpoint's names, since a quantization config lists them by those."""

    architecture = "an MTP module"
    algorithm = "mtp"

    module: MtpModule

    @property
    def norm_offset(self) -> float:  # type: ignore[override]
        return self.module.family.norm_offset

    @property
    def stacks(self) -> Stacks:  # type: ignore[override]
        return self.module.family.stacks

    def forward(self, layer: Layer, hidden: Value) -> None:
        """The first layer's `hidden` is the fusion's result."""
        layer.prefix = f"{self.module.prefixes[layer.index]}."
        if layer.index == 0:
            self._declare_fusion(layer, hidden.width)
        self.module.family.forward(layer, hidden)

    def _declare_fusion(self, layer: Layer, width: int) -> None:
        """The drafter runs it itself, so that the layers have one input, like the model's."""
        for name in (self.module.embedding_norm, self.module.hidden_norm):
            layer.declare(Norm(name, width, self.norm_offset))
        part = Part(self.module.fusion, (width, 2 * width), (0, width), (0, 2 * width))
        layer.declare(Matrix(part.module, (part,), layer.config.format.of_module(part.module, usually=False)))
        layer.row_activations += 7 * width

    def chosen_tokens(self) -> int:
        return self.module.family.chosen_tokens()

    def tensor_name(self, stored: str) -> str | None:
        module = self.module
        name = stored.replace("model.mtp.", "mtp.")
        if name == f"{module.final_norm}.weight":
            return "model.norm.weight"
        if name.rpartition(".")[0] in (module.embedding_norm, module.hidden_norm, module.fusion):
            return name
        for prefix in module.prefixes:
            rest = name.removeprefix(f"{prefix}.")
            if rest != name and not rest.startswith(_COPIES):
                standard = module.family.tensor_name(_ANY_LAYER + rest)
                return standard and f"{prefix}.{standard.removeprefix(_ANY_LAYER)}"
        return None

"""Multi-token prediction in plain torch, as DeepSeek-V3's report describes it (section 2.2), and checkpoints with it.

The module joins the normalised embedding of the next token with the normalised hidden state, projects them, runs one
block of the model's own kind, and shares the model's embedding and head. The block is transformers' own, so nothing
here comes from Baton. The report leaves open what the publishers' weights settle: the embedding comes first, and every
hidden state is taken after its final norm.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from benchmarks.harness.checkpoints import Oracle, edit_config
from benchmarks.harness.families import WRITERS

_NEXT_LAYER = "model.layers.next"  # stands for the number after the model's last


@dataclass(frozen=True)
class Names:
    """As the publisher's checkpoints have them."""

    layers: tuple[str, ...]
    embedding_norm: str
    hidden_norm: str
    fusion: str
    final_norm: str
    copies: tuple[str, ...] = ()  # of the model's embedding and head
    norm_offset: float = 0.0


DEEPSEEK = Names(
    (_NEXT_LAYER,),
    *(f"{_NEXT_LAYER}.{name}" for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm")),
    copies=(f"{_NEXT_LAYER}.embed_tokens", f"{_NEXT_LAYER}.shared_head.head"),
)
QWEN = Names(
    ("mtp.layers.0",), "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm", norm_offset=1.0
)
NEMOTRON = Names(
    ("mtp.layers.0", "mtp.layers.1"),
    *(f"mtp.layers.{name}" for name in ("0.enorm", "0.hnorm", "0.eh_proj", "1.final_layernorm")),
)


@dataclass(frozen=True)
class Kind:
    writer: str  # of the model
    names: Names
    block: dict  # what makes the writer's model into just the module's block
    config: dict = field(default_factory=dict)  # keys that the published config has for the module


_SPARSE = {"num_hidden_layers": 1, "first_k_dense_replace": 0}
_ONE_INDEXER = _SPARSE | {"index_topk_pattern": "F"}
_ATTENTION = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
KINDS = {
    "deepseek-v3": Kind("deepseek-v3", DEEPSEEK, _SPARSE),
    "deepseek-v32": Kind("deepseek-v32", DEEPSEEK, _SPARSE),
    "glm-4.5": Kind("glm4-moe", DEEPSEEK, _SPARSE),
    "glm-4.7-flash": Kind("glm4-moe-lite", DEEPSEEK, _SPARSE | {"mlp_layer_types": ["sparse"]}),
    "glm-5": Kind("glm-moe-dsa", DEEPSEEK, _ONE_INDEXER),
    "glm-5.2": Kind("glm-moe-dsa", DEEPSEEK, _ONE_INDEXER, {"index_share_for_mtp_iteration": True}),
    "qwen3-next": Kind("qwen3-next", QWEN, _ATTENTION),
    "qwen3.5": Kind("qwen3.5", QWEN, _ATTENTION, {"mtp_num_hidden_layers": 1}),
    "qwen3.5-moe": Kind("qwen3.5-moe-multimodal", QWEN, _ATTENTION),
    "nemotron-3": Kind(
        "nemotron-h-moe",
        NEMOTRON,
        {"hybrid_override_pattern": "*E"},
        {"num_nextn_predict_layers": 1, "mtp_hybrid_override_pattern": "*E"},
    ),
}


class Mtp:
    """Writes a model that has the module into `folder / "model"`, and computes the module's logits."""

    def __init__(self, folder, kind, **sizes):
        self.kind = KINDS[kind]
        write, names = WRITERS[self.kind.writer], self.kind.names
        self.folder = write(Path(folder) / "model", **sizes)
        self.block_folder = write(Path(folder) / "block", seed=1, **sizes | self.kind.block)
        self.model, self.block = Oracle(self.folder).model, Oracle(self.block_folder).model.base_model

        generator, width = torch.Generator().manual_seed(2), self.model.config.hidden_size
        self.weights = {
            names.embedding_norm: 1 + 0.2 * torch.randn(width, generator=generator),
            names.hidden_norm: 1 + 0.2 * torch.randn(width, generator=generator),
            names.fusion: torch.randn(width, 2 * width, generator=generator) / (2 * width) ** 0.5,
        }
        self.weights = {name: weight.bfloat16() for name, weight in self.weights.items()}
        path = self.folder / "model.safetensors"
        save_file(load_file(path) | self._tensors(), path, {"format": "pt"})
        edit_config(self.folder, **self.kind.config)

    def _tensors(self):
        names = self.kind.names
        tensors = {f"{name}.weight": weight for name, weight in self.weights.items()}
        for copy, table in zip(names.copies, (self.model.get_input_embeddings(), self.model.lm_head), strict=False):
            tensors[f"{copy}.weight"] = table.weight.detach().bfloat16()
        for name, tensor in load_file(self.block_folder / "model.safetensors").items():
            if found := re.search(r"\.layers\.(\d+)\.(.+)", name):
                tensors[f"{names.layers[int(found[1])]}.{found[2]}"] = tensor
            elif re.search(r"(model|backbone)\.norm(_f)?\.weight", name):
                tensors[f"{names.final_norm}.weight"] = tensor
        return {self._stored_name(name): tensor for name, tensor in tensors.items()}

    def limit_to_two_tokens(self):
        """Rewrites the final norm to pass one feature, so that it is sure of one of two tokens. Returns those."""
        names, path = self.kind.names, self.folder / "model.safetensors"
        tensors = load_file(path)
        weight = tensors[self._stored_name(f"{names.final_norm}.weight")].fill_(-names.norm_offset)
        weight[0] = 1e4
        save_file(tensors, path, {"format": "pt"})
        feature = self.model.lm_head.weight[:, 0]
        return int(feature.argmin()), int(feature.argmax())

    def _stored_name(self, name):
        return name.replace(_NEXT_LAYER, f"model.layers.{self.model.config.num_hidden_layers}")

    @torch.inference_mode()
    def states(self, tokens):
        """What the module reads of the model, for each token."""
        return self.model.base_model(torch.tensor([tokens]), use_cache=False).last_hidden_state[0]

    @torch.inference_mode()
    def draft_logits(self, states, next_tokens, guesses):
        """For the first guess, and for the one after each of `guesses`. Each state goes with one of `next_tokens`."""
        settled, logits = len(states), []
        for count in range(len(guesses) + 1):
            result = self._last_result(states, [*next_tokens, *guesses[:count]], settled)
            states = torch.cat([states, result])
            logits.append(self.model.lm_head(result))
        return torch.cat(logits)

    def _last_result(self, states, next_tokens, settled):
        names = self.kind.names
        embedded = self.model.get_input_embeddings()(torch.tensor(next_tokens))
        joined = torch.cat([self._norm(embedded, names.embedding_norm), self._norm(states, names.hidden_norm)], dim=1)
        fused = functional.linear(joined, self.weights[names.fusion].float())

        def keep_first_choice(indexer, inputs, chosen):
            chosen[:, settled:] = chosen[:, settled - 1 : settled]

        hooks = []
        if self.kind.config.get("index_share_for_mtp_iteration"):
            hooks.append(self.block.layers[0].self_attn.indexer.register_forward_hook(keep_first_choice))
        result = self.block(inputs_embeds=fused[None], use_cache=False).last_hidden_state[0, -1:]
        for hook in hooks:
            hook.remove()
        return result

    def _norm(self, x, name):
        config = self.model.config
        eps = getattr(config, "rms_norm_eps", None) or config.layer_norm_epsilon
        return functional.rms_norm(x, x.shape[-1:], self.kind.names.norm_offset + self.weights[name].float(), eps)

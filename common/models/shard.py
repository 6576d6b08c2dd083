"""The part of a model that one rank of one stage holds, and which TP widths a model allows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from baton.common.messages import Range, Role
from baton.common.models.blocks import divide
from baton.common.models.config import ModelConfig
from baton.common.models.dense import Dense
from baton.common.models.format import Format, Part
from baton.common.models.layer import Layer
from baton.common.models.parameters import Matrix, Norm, Parameter
from baton.common.models.state import State
from baton.common.retention import Retention
from baton.kernels.operations import RESIDUAL, Value

OF_DRAFT = "draft."
"""Begins the name of a drafter's state."""
VOCABULARY_GRAIN = 16
"""Ranks cut the head at multiples of this, which keeps rows of logits aligned and packed outputs together."""


@dataclass(frozen=True)
class ModelShard:
    layers: tuple[Layer, ...]
    embedding: Matrix | None  # on the first stage: this rank's share of the vocabulary
    norm: Norm | None  # on the last stage
    head: Matrix | None  # on the last stage: the same share
    gathers_logits: bool  # whether it is rank 0 of the last stage, which scores, samples and holds the drafter
    lent_embedding: Matrix | None  # this and the next: whole, for that drafter
    lent_head: Matrix | None

    @property
    def ends(self) -> list[Parameter]:
        """What it has beside its layers."""
        return [end for end in (self.lent_embedding, self.lent_head, self.embedding, self.head, self.norm) if end]

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        """The largest come first, so that their temporaries fit in the room that the layers will take."""
        parameters = {end.name: end for end in self.ends}
        for layer in self.layers:
            parameters |= layer.parameters
        return parameters

    def nbytes(self, dtype: str) -> int:
        sizes = {end.name: end.nbytes(dtype) for end in self.ends}
        for layer in self.layers:
            sizes |= layer.weight_bytes(dtype)
        return sum(sizes.values())

    @cached_property
    def mixtures(self) -> int:
        """How many mixtures of experts its layers have."""
        return sum(len(layer.own_experts) for layer in self.layers)

    @property
    def experts(self) -> Range:
        """Those of a layer that it has, whole or in slices."""
        return next((own for layer in self.layers for own in layer.own_experts), (0, 0))

    def matrices(self) -> Iterator[Matrix]:
        """Those of the layers. One expert stands for all of its layer's."""
        return (matrix for layer in self.layers for matrix, _ in layer.matrices())


def model_shard(
    config: ModelConfig,
    layers: Range,
    context: int | None = None,
    tp: int = 1,
    rank: int = 0,
    *,
    whole_experts: bool = False,
) -> ModelShard:
    """`context` sizes the RoPE tables. A tied head is the embedding, so a shard that needs both holds one."""
    first, last = layers[0] == 0, layers[1] == config.layers
    gathers_logits = last and rank == 0
    draft = config.draft if gathers_logits else None
    recorded = record_layers(config, context or config.context_length, tp, rank, whole_experts=whole_experts)
    return ModelShard(
        layers=recorded[slice(*layers)],
        embedding=_embedding(config, tp, rank) if first and not config.borrows_embedding else None,
        norm=Norm("model.norm", config.hidden_size, config.family.norm_offset) if last else None,
        head=_head(config, tp, rank) if last and not config.borrows_head else None,
        gathers_logits=gathers_logits,
        lent_embedding=_embedding(config, 1, 0) if draft and draft.borrows_embedding else None,
        lent_head=_head(config, 1, 0) if draft and draft.borrows_head else None,
    )


def draft_shard(draft: ModelConfig, context: int, role: Role) -> ModelShard:
    """Rank 0 of a pipeline's last stage holds a drafter whole. On prefill, only what it needs to store KV."""
    whole = model_shard(draft, (0, draft.layers), context)
    if role == "decode":
        return whole
    last = max(layer.index for layer in whole.layers if layer.states)
    return replace(whole, layers=(*whole.layers[:last], whole.layers[last].up_to_its_rows()), norm=None, head=None)


def record_layers(
    config: ModelConfig, context: int, tp: int, rank: int, *, whole_experts: bool = False
) -> tuple[Layer, ...]:
    """All the model's layers, as one rank runs them on sequences of up to `context` tokens."""
    return _recorded(config, context, tp, rank, whole_experts and tp > 1)


@lru_cache(maxsize=256)  # choosing a layout visits every rank of several widths
def _recorded(config: ModelConfig, context: int, tp: int, rank: int, whole_experts: bool) -> tuple[Layer, ...]:
    norm_offset = config.family.norm_offset
    layers = tuple(
        Layer(config, index, context, tp, rank, norm_offset, whole_experts) for index in range(config.layers)
    )
    for layer in layers:
        config.family.forward(layer, Value(RESIDUAL, config.hidden_size))
    return layers


def model_states(config: ModelConfig, context: int) -> list[State]:
    """All that the model and its drafter keep of a request. Each kind is in the order of its layers."""
    states = _layer_states(config, context)
    for state in _layer_states(config.draft, context) if config.draft else ():
        # It keeps every token, so it never has to replay, and no resume point depends on it.
        name, last = OF_DRAFT + state.name, config.layers - 1
        states.append(replace(state, name=name, layer=last, retention=Retention(), on_first_rank=True))
    return states + routed_expert_states(config)


def _layer_states(config: ModelConfig, context: int) -> list[State]:
    return [state for layer in record_layers(config, context, 1, 0) for state in layer.states]


def routed_expert_states(config: ModelConfig) -> list[State]:
    layers = record_layers(config, config.context_length, 1, 0)
    return [layer.routed_experts for layer in layers if layer.routed_experts]


def experts_of_a_token(config: ModelConfig) -> int:
    """In each mixture; 0 if the model has none."""
    return max((state.head_size for state in routed_expert_states(config)), default=0)


def kv_states(config: ModelConfig) -> list[State]:
    """What the model's own layers keep for each token."""
    return [state for state in _layer_states(config, config.context_length) if not state.is_snapshot]


def head_sizes(config: ModelConfig) -> set[int]:
    """Those of the model's `Attention` operations."""
    layers = record_layers(config, config.context_length, 1, 0)
    return {heads.size for layer in layers for heads in layer.attention_heads}


def vocabulary_shares(vocab_size: int, tp: int) -> tuple[Range, ...]:
    """Each rank's rows of the embedding and of the head."""
    return divide(vocab_size, tp, grain=VOCABULARY_GRAIN if vocab_size >= VOCABULARY_GRAIN * tp else 1)


def _embedding(config: ModelConfig, tp: int, rank: int) -> Matrix:
    return _table(config, "model.embed_tokens", Dense(), config.vocab_size, tp, rank)


def _head(config: ModelConfig, tp: int, rank: int) -> Matrix:
    if config.tied:
        return _embedding(config, tp, rank)
    stored = config.format.of_module("lm_head", usually=False)
    return _table(config, "lm_head", stored, config.family.logit_count(config.vocab_size), tp, rank)


def _table(config: ModelConfig, module: str, stored: Format, rows: int, tp: int, rank: int) -> Matrix:
    part = Part(module, (rows, config.hidden_size), vocabulary_shares(rows, tp)[rank], (0, config.hidden_size))
    name = module if tp == 1 else f"{module} (share)"  # a shard may also lend the whole
    return Matrix(name, (part,), config.format.in_memory(stored, [part], is_table=True))


@lru_cache(maxsize=256)
def tp_obstacle(config: ModelConfig, tp: int) -> str | None:
    """Why `tp` ranks cannot share the model's layers, as the rest of a sentence that starts with the flag."""
    if config.heads % tp:
        return f"does not divide the model's {config.heads} attention heads"
    if config.vocab_size < tp:
        return "leaves a rank with no part of the vocabulary"
    for state in kv_states(config):
        if state.heads % tp and tp % state.heads:
            return f"neither divides nor is a multiple of the model's {state.heads} KV heads"
    for rank in range(tp):
        head = _head(config, tp, rank)
        if unit := head.format.cut_through(head.parts[0]):
            return f"would cut through the head's {unit}"
        for layer in record_layers(config, config.context_length, tp, rank):
            if uneven := [state.heads for state in layer.states if state.is_snapshot and state.heads % tp]:
                return f"does not divide the {uneven[0]} channels or groups of heads of the model's recurrent layers"
            for matrix, _ in layer.matrices():
                if not all(matrix.shape):
                    return "leaves a rank with no part of the MLP"
                for part in matrix.parts:
                    if unit := matrix.format.cut_through(part):
                        return f"would cut through the model's {unit}"
    return None

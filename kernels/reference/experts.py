"""What routing and the gates mean, in plain torch."""

import torch
from torch import Tensor
from torch.nn import functional

from baton.kernels.gate import ALPHA, LIMIT, Gate
from baton.kernels.interface import Mixture
from baton.kernels.routing import Routing, Scores


def apply_gate(y: Tensor, kind: Gate) -> Tensor:
    if kind == Gate.NONE:
        return y
    if kind == Gate.RELU_SQUARED:
        return y.relu_().square_()
    gate, up = y.chunk(2, -1)
    if kind == Gate.SILU:
        return functional.silu(gate).mul_(up)
    if kind == Gate.GELU_TANH:
        return functional.gelu(gate, approximate="tanh").mul_(up)
    gate = gate.clamp_(max=LIMIT)
    return (ALPHA * gate).sigmoid_().mul_(gate).mul_(up.clamp_(-LIMIT, LIMIT).add_(1))


def route(logits: Tensor, mixture: Mixture, routing: Routing) -> tuple[Tensor, Tensor]:
    """Each row's experts and their weights, both [rows, top_k], from float32 logits."""
    softmax = routing.scores == Scores.SOFTMAX
    ranks = logits if softmax else logits.sigmoid()
    if mixture.correction is not None:
        ranks = ranks + mixture.correction
    if routing.grouped:
        groups = torch.unflatten(ranks, 1, (routing.groups, -1))
        losers = _best_first(groups.topk(2).values.sum(-1))[:, routing.top_groups :]
        ranks = groups.scatter(1, losers[..., None].expand(-1, -1, groups.shape[2]), -torch.inf).flatten(1)
    ranked = _best_first(ranks)
    chosen = ranked[:, : routing.top_k]

    if softmax:
        weights = logits.gather(1, chosen if routing.normalize else ranked).softmax(-1)[:, : routing.top_k]
    else:
        weights = logits.gather(1, chosen).sigmoid_()
        if routing.normalize:
            weights /= weights.sum(-1, keepdim=True) + 1e-20
    if mixture.scales is not None:
        weights = weights * mixture.scales[chosen]
    return chosen, weights * routing.scale


def _best_first(ranks: Tensor) -> Tensor:
    return ranks.argsort(dim=-1, descending=True, stable=True)

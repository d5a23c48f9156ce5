import torch
from torch import Tensor

from ..rule import Rule
from .scores import scores_of, weights_of
from .select import select
from .sort_slots import count_slots


def route(
    logits: Tensor, bias: Tensor, padding: Tensor | None, forced: Tensor | None, rule: Rule
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Score `logits [T,N]`, and select with `bias [N]` unless the experts `[T,K]` are `forced`.

    Rows at which `padding [T]` is True may hold anything, and count for nothing. Returns:
        experts: [T,K] int64, best first; -1 at padding.
        weights: [T,K] in the dtype of the logits; 0 at padding.
        counts: [N+1] int64: each expert's routes, then the tokens with a logit that is not finite.
        sums: [N+2] fp64: each expert's scores, the squared log-sum-exps, and the tokens. Zero unless the rule asks.
    """
    tokens, size = logits.shape
    if padding is not None:
        logits = logits.masked_fill(padding[:, None], 0)
    experts = select(logits, bias, rule) if forced is None else forced.clamp(min=0)
    weights = weights_of(logits, experts, rule.score, rule.normalize).mul_(rule.scale)

    valid = logits.new_ones(tokens, 1) if padding is None else (~padding[:, None]).to(logits.dtype)
    sums = logits.new_zeros(size + 2, dtype=torch.float64)
    if rule.mass:
        sums[:size] = scores_of(logits, rule.score).mul_(valid).sum(0)
    if rule.z:
        sums[size] = logits.logsumexp(1, keepdim=True).square_().mul_(valid).sum()
    sums[size + 1] = valid.sum(dtype=torch.float64)
    if padding is not None:
        experts.masked_fill_(padding[:, None], -1)
        weights.masked_fill_(padding[:, None], 0)
    non_finite = (logits * 0).sum(1).isnan().sum(0, keepdim=True)
    return experts, weights, torch.cat([count_slots(experts, size), non_finite]), sums

"""The built-in score functions, on `logits [T,N]`. Autograd can differentiate all of these."""

import torch.nn.functional as F
from torch import Tensor

ELEMENTWISE = ("sigmoid", "sqrtsoftplus")  # The others are softmaxes.
# Below this logit, ln(1 + eᶻ) is eᶻ even in fp64. Much further down it underflows.
_TAIL = -40


def log_affinities(logits: Tensor, score: str) -> Tensor:
    """Under softmax, they are right up to a constant for each token."""
    if score == "sqrtsoftplus":
        return logits.where(logits < _TAIL, _softplus(logits).log()) / 2
    return F.logsigmoid(logits) if score == "sigmoid" else logits


def log_slopes(logits: Tensor, score: str) -> Tensor:
    """The derivative of `log_affinities`, for an elementwise score."""
    if score == "sigmoid":
        return (-logits).sigmoid()
    logits = logits.clamp(min=_TAIL)
    return logits.sigmoid() / _softplus(logits) / 2


def selection_scores(logits: Tensor, score: str) -> Tensor:
    """The values that the bias is added to."""
    if score == "sqrtsoftplus":
        return (logits.clamp(max=0) / 2).exp().where(logits < _TAIL, _softplus(logits).sqrt())
    return logits if score == "topk_softmax" else logits.sigmoid() if score == "sigmoid" else logits.softmax(1)


def scores_of(logits: Tensor, score: str) -> Tensor:
    """Each token's affinities, normalised to sum to one over all experts."""
    return log_affinities(logits, score).softmax(1)


def weights_of(logits: Tensor, experts: Tensor, score: str, normalize: bool) -> Tensor:
    """`[T,K]`: the affinities of the selected `experts`, made to sum to one if `normalize`."""
    if not normalize and score not in ELEMENTWISE:
        return logits.softmax(1).gather(1, experts)
    # Normalising in log space stays right even where every selected affinity underflows.
    selected = log_affinities(logits.gather(1, experts), score)
    return selected.softmax(1) if normalize else selected.exp()


def _softplus(logits: Tensor) -> Tensor:
    """Exact from `_TAIL` up, unlike `F.softplus` above 20. It stays positive below, so no gradient becomes NaN."""
    return -F.logsigmoid(-logits.clamp(min=_TAIL - 1))

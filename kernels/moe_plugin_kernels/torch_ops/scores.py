"""The built-in score functions, on `logits [T,N]`. Autograd can differentiate all of these."""

import torch.nn.functional as F
from torch import Tensor


def log_affinities(logits: Tensor, score: str) -> Tensor:
    """Under softmax, they are right up to a constant for each token."""
    return F.logsigmoid(logits) if score == "sigmoid" else logits


def selection_scores(logits: Tensor, score: str) -> Tensor:
    """The values that the bias is added to."""
    return logits if score == "topk_softmax" else logits.sigmoid() if score == "sigmoid" else logits.softmax(1)


def scores_of(logits: Tensor, score: str) -> Tensor:
    """Each token's affinities, normalised to sum to one over all experts."""
    return log_affinities(logits, score).softmax(1)


def weights_of(logits: Tensor, experts: Tensor, score: str, normalize: bool) -> Tensor:
    """`[T,K]`: the affinities of the selected `experts`, made to sum to one if `normalize`."""
    if not normalize and score != "sigmoid":
        return logits.softmax(1).gather(1, experts)
    # Normalising in log space stays right even where every selected affinity underflows.
    selected = log_affinities(logits.gather(1, experts), score)
    return selected.softmax(1) if normalize else selected.exp()

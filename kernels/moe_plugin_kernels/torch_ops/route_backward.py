from torch import Tensor

from ..rule import Rule
from .scores import ELEMENTWISE, log_affinities, log_slopes


def route_backward(
    logits: Tensor, experts: Tensor, by_weights: Tensor, by_scores: Tensor | None, by_z: Tensor | None, rule: Rule
) -> Tensor:
    """The gradient by `logits [T,N]`, zero at padding, from those by what `route` computes for each token.

    They are by its weights `[T,K]`, its scores (`[T,N]`, or `[N]` for all tokens) and its squared log-sum-exp `[]`.
    """
    padding, experts, elementwise = experts[:, :1] < 0, experts.clamp(min=0), rule.score in ELEMENTWISE
    logs = log_affinities(logits, rule.score)
    selected, by_weights = logs.gather(1, experts), by_weights * rule.scale
    gradient = logits.new_zeros(logits.shape) if by_scores is None else _softmax_backward(logs.softmax(1), by_scores)
    if rule.normalize:
        gradient.scatter_add_(1, experts, _softmax_backward(selected.softmax(1), by_weights))
    elif elementwise:
        gradient.scatter_add_(1, experts, by_weights * selected.exp())
    else:
        gradient += _softmax_backward(logs.softmax(1), logits.new_zeros(logits.shape).scatter_(1, experts, by_weights))
    if elementwise:
        gradient *= log_slopes(logits, rule.score)
    if by_z is not None:
        gradient.addcmul_(logits.softmax(1), 2 * by_z * logits.logsumexp(1, keepdim=True))
    return gradient.masked_fill_(padding, 0)


def _softmax_backward(probabilities: Tensor, upstream: Tensor) -> Tensor:
    return (upstream - (probabilities * upstream).sum(1, keepdim=True)).mul_(probabilities)

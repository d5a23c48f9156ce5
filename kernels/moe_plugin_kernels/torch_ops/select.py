"""Each token's best experts. Ties go to the higher logit where scores have rounded, and then to the lower index."""

import torch
from torch import Tensor

from ..rule import Rule
from .scores import selection_scores


def select(logits: Tensor, bias: Tensor | None, rule: Rule) -> Tensor:
    """`[T,N]` → `[T,K]` int64, best first. NaN ranks above everything, so the experts are distinct at any input."""
    limited = rule.group_top_k < rule.num_groups
    if bias is None and not limited:
        return _best(logits, None, rule.top_k)
    rounds = rule.score != "topk_softmax"
    values = selection_scores(logits, rule.score)
    if bias is not None:
        values = values + bias
    if not limited:
        return _best(values, logits if rounds else None, rule.top_k)
    size = logits.shape[1] // rule.num_groups
    merit = values.unflatten(1, (-1, size)).topk(rule.group_score_k).values.sum(2)
    groups = _best(merit, None, rule.group_top_k).sort(1).values
    allowed = (groups[:, :, None] * size + torch.arange(size, device=logits.device)).flatten(1)
    return allowed.gather(
        1, _best(values.gather(1, allowed), logits.gather(1, allowed) if rounds else None, rule.top_k)
    )


def _best(values: Tensor, second: Tensor | None, count: int) -> Tensor:
    if not values.is_cpu or torch.compiler.is_compiling():
        return _by_sorting(values, second, count)
    # topk is several times faster, but orders ties at will. Finding the rows that have one would wait for a device.
    top, places = values.topk(min(count + 1, values.shape[1]))
    best = places[:, :count].contiguous()
    (tied,) = (~(top[:, :-1] > top[:, 1:]).all(1)).nonzero(as_tuple=True)
    if len(tied):
        best[tied] = _by_sorting(values[tied], None if second is None else second[tied], count)
    return best


def _by_sorting(values: Tensor, second: Tensor | None, count: int) -> Tensor:
    if second is None:
        return values.argsort(dim=1, descending=True, stable=True)[:, :count].contiguous()
    order = second.argsort(dim=1, descending=True, stable=True)
    return order.gather(1, _by_sorting(values.gather(1, order), None, count))

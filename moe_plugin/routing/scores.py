"""Logits → requested routes (Eq. 35)."""

from dataclasses import dataclass
from typing import get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_plugin.config import Score
from moe_plugin.errors import ConfigError, nearest
from moe_plugin_kernels import count_slots
from moe_plugin_kernels.rule import Rule
from moe_plugin_kernels.torch_ops.select import select


@dataclass(frozen=True)
class Routes:
    """What the router asks for. Floats are fp32, or fp64 if the logits are; none of them holds the bias."""

    experts: Tensor  # [T,K] int64, best first
    probs: Tensor  # [T,K] the selected affinities, summing to one
    affinities: Tensor  # [T,K] the same before normalising: softmax probabilities over all experts, or sigmoids
    scores: Tensor  # [T,N] summing to one over experts


def route(
    logits: Tensor,
    top_k: int,
    score: Score = "softmax",
    bias: Tensor | None = None,
    *,
    num_groups: int = 1,
    group_top_k: int = 1,
    group_score_k: int | None = None,
) -> Routes:
    """Select `top_k` experts for each row of `logits [T,N]`. Ties go to the lower expert index.

    `bias [N]` is added for selection only: to the probabilities (`softmax`), the logits (`topk_softmax`) or the
    sigmoids (`sigmoid`). With `num_groups`, a token chooses among its best `group_top_k` groups of adjacent experts,
    ranked by the sum of their best `group_score_k` values: by default `top_k // group_top_k`, as in Megatron.
    """
    _check(logits, top_k, score, bias, num_groups, group_top_k)
    size = logits.shape[1] // num_groups
    if group_score_k is not None and not 1 <= group_score_k <= size:
        raise ConfigError(f"group_score_k={group_score_k} must be between 1 and the {size} experts of a group.")
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    summed = group_score_k or top_k // group_top_k
    rule = Rule(top_k, score, num_groups=num_groups, group_top_k=group_top_k, group_score_k=summed)
    return weigh(logits, select(logits.detach(), bias, rule), score)


def weigh(logits: Tensor, experts: Tensor, score: Score) -> Routes:
    """The routes that `logits [T,N]` give to a selection `experts [T,K]` which is already made."""
    # Normalising in log space stays right where every selected affinity underflows.
    log_affinities = F.logsigmoid(logits) if score == "sigmoid" else logits
    selected = log_affinities.gather(1, experts)
    scores = log_affinities.softmax(1)
    affinities = selected.exp() if score == "sigmoid" else scores.gather(1, experts)
    return Routes(experts, selected.softmax(1), affinities, scores)


def scores_of(logits: Tensor, score: str) -> Tensor:
    """`Routes.scores` alone."""
    return (F.logsigmoid(logits) if score == "sigmoid" else logits).softmax(1)


def count_routes(experts: Tensor, bins: int) -> Tensor:
    """The int64 histogram `[bins]` of `experts`, less those that are -1. Unlike `bincount`, it needs no host wait."""
    return count_slots(experts, bins)


def _check(logits: Tensor, top_k: int, score: str, bias: Tensor | None, num_groups: int, group_top_k: int) -> None:
    if logits.dim() != 2:
        raise ConfigError(f"logits have shape {tuple(logits.shape)}; flatten them to [tokens, experts].")
    experts = logits.shape[1]
    if score not in get_args(Score):
        raise ConfigError(f"score={score!r} is unknown. {nearest(str(score), get_args(Score))}")
    if not 1 <= top_k <= experts:
        raise ConfigError(f"top_k={top_k} must be between 1 and the {experts} experts.")
    if bias is not None and bias.shape != (experts,):
        raise ConfigError(f"bias has shape {tuple(bias.shape)}; give one value for each of the {experts} experts.")
    if num_groups < 1 or experts % num_groups:
        raise ConfigError(f"num_groups={num_groups} must divide the {experts} experts.")
    if not 1 <= group_top_k <= min(num_groups, top_k) or group_top_k * experts // num_groups < top_k:
        raise ConfigError(
            f"group_top_k={group_top_k} must be at most num_groups and top_k, and its groups must hold {top_k} experts."
        )

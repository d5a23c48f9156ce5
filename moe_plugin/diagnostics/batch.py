"""The metrics of one balance batch. Nothing here waits for the device."""

import math

import torch
from torch import Tensor

from moe_plugin.diagnostics.names import BATCH
from moe_plugin.errors import ConfigError
from moe_plugin_kernels import count_slots


@torch.no_grad()
def batch_metrics(scores: Tensor, experts: Tensor) -> dict[str, Tensor]:
    """`names.BATCH`, `margin` and `sum_p2`, as fp64 scalars.

    Args:
        scores: `[T,N]`, normalised over experts.
        experts: `[T,K]` requested; -1 at padding.
    """
    if scores.dim() != 2 or experts.dim() != 2 or len(scores) != len(experts):
        shapes = f"{tuple(scores.shape)} and {tuple(experts.shape)}"
        raise ConfigError(f"scores and experts have shapes {shapes}; give [T,N] and [T,K].")
    valid = experts[:, :1] >= 0
    scores = scores.double().where(valid, 0)
    values = alignment(count_slots(experts, scores.shape[1]), scores.sum(0))
    margin, sum_p2 = torch.stack(decisiveness(scores, experts), 1).where(valid, 0).sum(0) / valid.sum()
    return dict(zip(BATCH, values, strict=True)) | {"margin": margin, "sum_p2": sum_p2}


def alignment(counts: Tensor, mass: Tensor) -> Tensor:
    """`names.BATCH` along the last axis, from each batch's requested `counts` and summed scores, both `[...,N]`."""
    size = counts.shape[-1]
    hard, soft = fractions(counts), fractions(mass)
    hard_gap, soft_gap, never = hard - 1 / size, soft - 1 / size, counts == 0
    imbalance, cv, entropy_deficit = concentration(counts).unbind(-1)
    centred, norms = size * (hard_gap * soft_gap).sum(-1), (hard_gap.norm(dim=-1), soft_gap.norm(dim=-1))
    return torch.stack([imbalance, centred, *norms, cv, entropy_deficit, never.sum(-1), (soft * never).sum(-1)], -1)


def concentration(counts: Tensor) -> Tensor:
    """`counts [...,n]` → `[...,3]`: max/mean, coefficient of variation and entropy deficit."""
    size, share = counts.shape[-1], fractions(counts)
    cv = math.sqrt(size) * (share - 1 / size).norm(dim=-1)
    deficit = torch.xlogy(share, size * share).sum(-1) / math.log(max(size, 2))
    return torch.stack([size * share.amax(-1), cv, deficit], -1)


def fractions(amounts: Tensor) -> Tensor:
    return amounts.double() / amounts.sum(-1, keepdim=True)


def decisiveness(scores: Tensor, experts: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's top-K margin and Σp², undefined at padding. This overwrites `scores [...,T,N]`."""
    experts = experts.clamp(min=0)
    selected = scores.gather(-1, experts)
    margin = selected.amin(-1) - scores.scatter_(-1, experts, 0).amax(-1)
    # A bias can select experts whose scores have all underflowed.
    selected = selected.clamp_(min=torch.finfo(scores.dtype).tiny)
    return margin, selected.div_(selected.sum(-1, keepdim=True)).square_().sum(-1)

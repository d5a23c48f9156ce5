import torch
from torch import Tensor


def add_loss(
    total: Tensor,
    sums: Tensor,
    tokens: Tensor,
    requested: Tensor,
    earlier: Tensor | None,
    factor: Tensor,
    routes_each: float | None,
    dtype: torch.dtype,
) -> Tensor:
    """One of a router's losses that is linear in `sums`. Returns its gradient in `dtype`, times `factor []`.

    Args:
        total: [2] fp64. The weighted loss and the weighted `tokens []` are added to it.
        sums: fp64. Each expert's scores [N] for the Switch loss, or the z-loss's sum [].
        requested: [N] int64, the batch's routes. The Switch loss's load also counts the `earlier` ones.
        routes_each: a token weighs this much over the batch's routes, or 1 if it is None.
    """
    weight = 1.0 if routes_each is None else routes_each / requested.sum().clamp(min=1).to(dtype)
    if sums.dim() == 0:
        total.add_(torch.stack([sums, tokens]) * weight)
        return (weight * factor).to(dtype)
    load = relative_load(requested if earlier is None else requested + earlier, dtype)
    total.add_(torch.stack([(load * sums).sum(), tokens]) * weight)
    return load * (weight * factor)


def relative_load(counts: Tensor, dtype: torch.dtype) -> Tensor:
    """N·f: each count of `[..., N]` over their mean, or zeros where there are no routes."""
    return counts.to(dtype) * counts.shape[-1] / counts.sum(-1, keepdim=True).clamp(min=1).to(dtype)

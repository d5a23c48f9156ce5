"""Quantile balancing: each step solves for the bias at which every expert would have got the mean load."""

import torch
from torch import Tensor

from moe_plugin.balancing.bias import BiasController
from moe_plugin.notices import warn_once
from moe_plugin_kernels import count_slots

BINS = 1000


class Quantile(BiasController):
    """For each token and expert there is a bias at which the token would just select that expert.

    The statistic is each expert's histogram of these. Histograms add up exactly, so the result is the same however
    the step's tokens are spread over ranks and microbatches.
    """

    def __init__(self, num_experts: int, top_k: int) -> None:
        super().__init__(num_experts, top_k)
        self.statistic_shape = num_experts, BINS

    def statistic(self, scores: Tensor, bias: Tensor, experts: Tensor) -> Tensor:
        values, selected = scores + bias, experts.clamp(min=0)
        is_selected = torch.zeros_like(values, dtype=torch.bool).scatter_(1, selected, True)
        last_in = values.gather(1, selected).amin(1, keepdim=True)
        # The value to beat is the (K+1)-th. A group limit also passes over better experts, which set no threshold.
        first_out = values.masked_fill(is_selected | (values > last_in), -torch.inf).amax(1, keepdim=True)
        distance = (values - first_out.where(first_out.isfinite(), last_in)).abs()
        # Taking the side from the real selection makes an even load the fixed point under a group limit too.
        needed = bias + distance.where(~is_selected, -distance)
        low, span = _range(bias)
        bins = ((needed - low) / span * BINS).nan_to_num().clamp(0, BINS - 1).long()
        bins += torch.arange(self.num_experts, device=bins.device) * BINS
        return count_slots(bins.where(experts[:, :1] >= 0, -1), self.num_experts * BINS).view(-1, BINS)

    def forward(self, bias: Tensor, requested: Tensor, rate: float, statistic: Tensor) -> Tensor:
        if rate:
            warn_once("bias.rate has no effect under bias.controller=quantile; set it to 0.")
        running = statistic.cumsum(1)
        target = running[:, -1:] * self.top_k / self.num_experts  # each expert's share of the tokens
        reached = (running < target.ceil()).sum(1, keepdim=True).clamp(max=BINS - 1)
        inside = statistic.gather(1, reached)
        fraction = (target - (running.gather(1, reached) - inside)) / inside.clamp(min=1)
        low, span = _range(bias)
        solved = low + span * (reached + fraction)[:, 0] / BINS
        return (solved - solved.mean()).to(bias.dtype)


def note_coarse_bins(score: str, num_experts: int) -> None:
    """Softmax scores are about 1/N, so with many experts their differences can be smaller than one bin."""
    if score == "softmax" and num_experts > 64:
        warn_once(
            f"bias.controller=quantile has bins of at least {2 / BINS}, which is coarse for softmax scores over "
            f"{num_experts} experts, so the load may stay uneven or oscillate. Prefer score=sigmoid, or the sign rule."
        )


def _range(bias: Tensor) -> tuple[Tensor, Tensor]:
    """The lower edge and the span of the histogram, which reaches 1 beyond the bias on each side."""
    low, high = bias.aminmax()
    return low - 1, high - low + 2

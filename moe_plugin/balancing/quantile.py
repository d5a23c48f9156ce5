"""Quantile balancing: each step solves for the bias at which every expert would have got the mean load."""

from torch import Tensor

from moe_plugin.backend import histogram_backend
from moe_plugin.balancing.bias import BiasController
from moe_plugin.balancing.scopes import Microbatch
from moe_plugin.config import MoEConfig
from moe_plugin.notices import warn_once
from moe_plugin_kernels import library
from moe_plugin_kernels.torch_ops.count_needed_biases import bias_range, count_needed_biases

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
        return count_needed_biases(scores, bias, experts, "topk_softmax", BINS)

    def count_by_kernel(self, microbatch: Microbatch, bias: Tensor, options: MoEConfig) -> Tensor:
        """One kernel goes from the logits to the histogram, so the scores are never stored."""
        logits, score = microbatch.selected_on
        backend = histogram_backend(options, logits, bias, score, BINS)
        return library.count_needed_biases(logits, bias, microbatch.experts, score, BINS, backend)

    def forward(self, bias: Tensor, requested: Tensor, rate: float, statistic: Tensor) -> Tensor:
        if rate:
            warn_once("bias.rate has no effect under bias.controller=quantile; set it to 0.")
        running = statistic.cumsum(1)
        target = running[:, -1:] * self.top_k / self.num_experts  # each expert's share of the tokens
        reached = (running < target.ceil()).sum(1, keepdim=True).clamp(max=BINS - 1)
        inside = statistic.gather(1, reached)
        fraction = (target - (running.gather(1, reached) - inside)) / inside.clamp(min=1)
        low, span = bias_range(bias)
        solved = low + span * (reached + fraction)[:, 0] / BINS
        return (solved - solved.mean()).to(bias.dtype)


def note_coarse_bins(score: str, num_experts: int) -> None:
    """Softmax scores are about 1/N, so with many experts their differences can be smaller than one bin."""
    if score == "softmax" and num_experts > 64:
        warn_once(
            f"bias.controller=quantile has bins of at least {2 / BINS}, which is coarse for softmax scores over "
            f"{num_experts} experts, so the load may stay uneven or oscillate. Prefer score=sigmoid, or the sign rule."
        )

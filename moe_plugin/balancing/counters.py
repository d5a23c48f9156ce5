"""One layer's tensors for one optimizer step. They only ever change in place, as a CUDA graph holds their addresses.

They are not buffers, since DDP would overwrite those with rank 0's, and casting the model would round them.
"""

import math
from typing import get_args

import torch
from torch import Tensor

from moe_plugin.config import Scope

# The terms that a layer can add to the objective: a load-balancing loss for each scope, and the router's z-loss.
TERMS: tuple[str, ...] = (*get_args(Scope), "z")


class Counters:
    """What this rank has counted, as named views of two tensors, which the end of a step sums over ranks."""

    def __init__(self, integers: Tensor, floats: Tensor, num_experts: int, statistic_shape: tuple[int, ...]) -> None:
        self.integers, self.floats = integers, floats
        self._sizes = num_experts, statistic_shape
        self.requested, self.dropped, scalars = integers.split([num_experts, num_experts, 4])
        # Tokens with an infinite or NaN logit. All calls, those that added no loss, and those with a frozen bias.
        self.non_finite, self.calls, self.calls_without_loss, self.frozen_calls = scalars.unbind()
        losses, self.score_sums, statistic = floats.split([2 * len(TERMS), num_experts, math.prod(statistic_shape)])
        self.losses = dict(zip(TERMS, losses.view(-1, 2), strict=True))  # [2]: the weighted sum, and the weights' sum
        self.statistic = statistic.view(statistic_shape)  # what the bias controller asked for

    @classmethod
    def zeros(cls, num_experts: int, statistic_shape: tuple[int, ...], device: torch.device) -> "Counters":
        integers = torch.zeros(2 * num_experts + 4, dtype=torch.int64, device=device)
        size = 2 * len(TERMS) + num_experts + math.prod(statistic_shape)
        return cls(integers, torch.zeros(size, dtype=torch.float64, device=device), num_experts, statistic_shape)

    def with_values(self, integers: Tensor, floats: Tensor) -> "Counters":
        return Counters(integers, floats, *self._sizes)

    def clear(self) -> None:
        self.integers.zero_()
        self.floats.zero_()


class StepInputs:
    """What a backward reads of the step that it belongs to. It is the same on all ranks."""

    def __init__(self, num_experts: int, device: torch.device) -> None:
        floats = torch.zeros(1 + len(TERMS) + 2 * num_experts + 1, dtype=torch.float64, device=device)
        scale, self.coefficients, self.prepass = floats.split([1, len(TERMS), 2 * num_experts + 1])
        self.loss_scale = scale[0]  # the factor on each microbatch's loss; `coefficients` has one for each of `TERMS`
        # The whole step as its prepass saw it, over all ranks. Without a prepass there are no forwards.
        self.prepass_requested, self.prepass_score_sums, forwards = self.prepass.split([num_experts, num_experts, 1])
        self.prepass_forwards = forwards[0]
        # All ranks' requested routes in the step's earlier microbatches, for the online_global scope.
        self.requested_so_far = torch.zeros(num_experts, dtype=torch.int64, device=device)

"""What balancing needs to know of the training loop and the parallel layout that a layer runs in."""

from typing import Any

from torch import Tensor, nn

from moe_plugin.groups import TokenGroups


class Host:
    """Plain data parallelism, in a loop that calls `Step.begin` and `Step.end`. Megatron has a subclass."""

    has_own_loop = False  # The host scales the losses and ends the step, unless the user's `Step` does.
    per_token_loss = False  # The loop sums the loss over tokens, and divides by their number at the end of the step.
    calls_per_microbatch = 1  # Above 1 for a layer that several prediction depths share.

    @property
    def groups(self) -> TokenGroups:
        return TokenGroups.data_parallel()

    def loss_scale(self, step_scale: Tensor | None) -> Tensor | float | None:
        """The factor on this call's losses. `step_scale` is the one that `Step.begin` was given, if it was called."""
        return step_scale

    def before_training_forward(self, balancer: Any) -> None:
        """Runs before each forward that may be trained on, but not before its recompute."""

    def holds_bias(self, router: nn.Module) -> bool:
        """Whether the host's own switch freezes this router's bias."""
        return False

    def is_building_graphs(self) -> bool:
        """Whether the host is warming up or capturing CUDA graphs. It then runs microbatches that are not training."""
        return False

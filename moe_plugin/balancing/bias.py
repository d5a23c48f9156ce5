"""Bias controllers, which move the selection bias once a step.

A controller is a function `(bias [N], requested [N], rate)` → the next bias, or a subclass of `BiasController`.
"""

from torch import Tensor, nn


class BiasController(nn.Module):
    """Base of controllers that keep state, or that need more than the counts. Checkpoints save its buffers.

    To ask for a statistic of the scores, set `statistic_shape` and write `statistic`.
    """

    statistic_shape: tuple[int, ...] = (0,)

    def __init__(self, num_experts: int, top_k: int) -> None:
        super().__init__()
        self.num_experts, self.top_k = num_experts, top_k

    def statistic(self, scores: Tensor, bias: Tensor, experts: Tensor) -> Tensor:
        """One microbatch's statistic, which is then summed over the step's microbatches and ranks.

        Args:
            scores: `[T,N]`, the values that the bias is added to. Rows of padding may hold anything.
            bias: `[N]`.
            experts: `[T,K]`, the requested experts; -1 at padding.
        """
        raise NotImplementedError(f"{type(self).__name__} sets statistic_shape, so it must define statistic.")

    def forward(self, bias: Tensor, requested: Tensor, rate: float, statistic: Tensor) -> Tensor:
        """The next bias. Change buffers in place; they are put back if the step turns out not to count."""
        raise NotImplementedError


def sign(bias: Tensor, requested: Tensor, rate: float) -> Tensor:
    """Raise the bias of each expert below the mean load by `rate`, and lower the others'.

    Comparing N·count with the total keeps the test in integers, so it is exact at any count.
    """
    return bias.add((requested.sum() - len(requested) * requested).sign(), alpha=rate)

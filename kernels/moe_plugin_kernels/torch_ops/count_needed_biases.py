import torch
from torch import Tensor

from .scores import selection_scores
from .sort_slots import count_slots


def count_needed_biases(logits: Tensor, bias: Tensor, experts: Tensor, score: str, bins: int) -> Tensor:
    """`[N,bins]` int64: for each expert, the histogram of the bias at which each token would just select it.

    `experts [T,K]` are what was selected on `logits [T,N]` and `bias [N]`; -1 at padding, which counts for nothing.
    The bins divide `bias_range` evenly. What lies beyond it counts in the end bins, and NaN in the first.
    """
    size, values, selected = len(bias), selection_scores(logits, score) + bias, experts.clamp(min=0)
    is_selected = torch.zeros_like(values, dtype=torch.bool).scatter_(1, selected, True)
    last_in = values.gather(1, selected).amin(1, keepdim=True)
    # The value to beat is the (K+1)-th. A group limit also passes over better experts, which set no threshold.
    first_out = values.masked_fill(is_selected | (values > last_in), -torch.inf).amax(1, keepdim=True)
    distance = (values - first_out.where(first_out.isfinite(), last_in)).abs()
    # Taking the side from the real selection makes an even load the fixed point under a group limit too.
    needed = bias + distance.where(~is_selected, -distance)
    low, span = bias_range(bias)
    places = ((needed - low) / span * bins).nan_to_num().clamp(0, bins - 1).long()
    places += torch.arange(size, device=places.device) * bins
    return count_slots(places.where(experts[:, :1] >= 0, -1), size * bins).view(size, bins)


def bias_range(bias: Tensor) -> tuple[Tensor, Tensor]:
    """The lower edge and the span of the histogram, which reaches 1 beyond the bias on each side."""
    low, high = bias.aminmax()
    return low - 1, high - low + 2

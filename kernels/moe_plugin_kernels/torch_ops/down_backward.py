import torch
import torch.nn.functional as F
from torch import Tensor

from ..slots import SlotOrder
from .grouped import bands, grouped_matmul


def down_backward(
    grad_rows: Tensor, pre: Tensor, weights: Tensor, w2: Tensor, slots: SlotOrder
) -> tuple[Tensor, Tensor, Tensor]:
    """Carry the sorted upstream gradient [R,H] back through the down projection, the weights and SwiGLU.

    Returns the gradient of `pre` [R,2I], the weighted activations [R,I] rebuilt from it, and the gradient of
    `weights` [S,J]. Spare rows are undefined.
    """
    offsets = slots.offsets.tolist()
    order = slots.order[: offsets[-1]].long()
    grad_pre, hidden = torch.empty_like(pre), pre.new_empty(pre.shape[0], w2.shape[2])
    row_weights, by_row = weights.flatten().index_select(0, order)[:, None], weights.new_empty(len(order))
    grouped_matmul(grad_rows, w2, offsets, hidden)  # The gradient lies there until the activations replace it.

    for band in bands(len(order)):
        grad, weight = hidden[band].to(weights.dtype), row_weights[band]
        (gate, up), (grad_gate, grad_up) = pre[band].to(weights.dtype).chunk(2, dim=1), grad_pre[band].chunk(2, dim=1)
        silu, weighted = F.silu(gate), grad * weight
        activation = silu * up
        # <grad_out, activation @ w2.T> = <grad_out @ w2, activation>, so the experts' outputs are not needed.
        torch.sum(grad.mul_(activation), dim=1, out=by_row[band])
        torch.mul(activation, weight, out=hidden[band])
        torch.mul(weighted, silu, out=grad_up)
        grad_gate.copy_(torch.ops.aten.silu_backward(weighted.mul_(up), gate))
    return grad_pre, hidden, weights.new_zeros(weights.numel()).index_copy_(0, order, by_row).view(weights.shape)

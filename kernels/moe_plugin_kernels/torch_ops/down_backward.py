import torch
import torch.nn.functional as F
from torch import Tensor

from ..slots import SlotOrder
from .grouped import grouped_matmul


def down_backward(
    grad_rows: Tensor, pre: Tensor, weights: Tensor, w2: Tensor, slots: SlotOrder
) -> tuple[Tensor, Tensor, Tensor]:
    """Carry the sorted upstream gradient [R,H] back through the down projection, the weights and SwiGLU.

    Returns the gradient of `pre` [R,2I], the weighted activations [R,I] rebuilt from it, and the gradient of
    `weights` [S,J]. Spare rows are undefined.
    """
    offsets = slots.offsets.tolist()
    used = offsets[-1]
    order = slots.order[:used].long()
    grad_pre, hidden = torch.empty_like(pre), pre.new_empty(pre.shape[0], w2.shape[2])
    grad_gate, grad_up = grad_pre[:used].chunk(2, dim=1)

    grad = grouped_matmul(grad_rows, w2, offsets, pre.new_empty(used, w2.shape[2])).to(weights.dtype)
    gate, up = pre[:used].to(weights.dtype).chunk(2, dim=1)
    weight = weights.flatten().index_select(0, order)[:, None]
    silu = F.silu(gate)
    activation = silu * up
    torch.mul(activation, weight, out=hidden[:used])

    # <grad_out, activation @ w2.T> = <grad_out @ w2, activation>, so the experts' outputs are not needed.
    grad_weights = weights.new_zeros(weights.numel()).index_copy_(0, order, activation.mul_(grad).sum(dim=1))
    grad *= weight
    torch.mul(grad, silu, out=grad_up)
    grad_gate.copy_(torch.ops.aten.silu_backward(grad.mul_(up), gate))
    return grad_pre, hidden, grad_weights.view(weights.shape)

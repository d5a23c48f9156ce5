import torch
import torch.nn.functional as F
from torch import Tensor


def activate(pre: Tensor) -> Tensor:
    """[T,2I] gates, then ups → silu(gate) · up [T,I]."""
    gate, up = pre.to(torch.promote_types(pre.dtype, torch.float32)).chunk(2, dim=1)
    return F.silu(gate).mul_(up).to(pre.dtype)


def activate_backward(grad: Tensor, pre: Tensor) -> tuple[Tensor, Tensor]:
    """From the gradient of the activations [T,I]: that of `pre`, and the activations rebuilt."""
    gate, up = pre.to(torch.promote_types(pre.dtype, torch.float32)).chunk(2, dim=1)
    silu = F.silu(gate)
    grad_pre = torch.cat([torch.ops.aten.silu_backward(grad * up, gate), grad * silu], dim=1)
    return grad_pre.to(pre.dtype), silu.mul_(up).to(pre.dtype)

"""SwiGLU between two library products, for the shared expert."""

import triton
import triton.language as tl
from torch import Tensor

from .launch import on_device_of, row_blocks


def activate(pre: Tensor) -> Tensor:
    """[T,2I] gates, then ups → silu(gate) · up [T,I]."""
    return _launch(None, pre, None)


def activate_backward(grad: Tensor, pre: Tensor) -> tuple[Tensor, Tensor]:
    """From the gradient of the activations [T,I]: that of `pre`, and the activations rebuilt."""
    grad_pre = pre.new_empty(pre.shape)
    return grad_pre, _launch(grad, pre, grad_pre)


def _launch(grad: Tensor | None, pre: Tensor, grad_pre: Tensor | None) -> Tensor:
    hidden = pre.new_empty(len(pre), pre.shape[1] // 2)
    if hidden.numel():
        grid, block = row_blocks(*hidden.shape)
        with on_device_of(pre):
            _activate[grid](grad, pre, grad_pre, hidden, len(pre), W=hidden.shape[1], **block)
    return hidden


@triton.jit(do_not_specialize=["count"])
def _activate(
    grad: tl.tensor,  # [T,I], or None in forward
    pre: tl.tensor,
    grad_pre: tl.tensor,
    hidden: tl.tensor,
    count: tl.tensor,
    W: tl.constexpr,
    BR: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    i = tl.program_id(0).to(tl.int64) * BR + tl.arange(0, BR)[:, None]
    j = tl.program_id(1) * BC + tl.arange(0, BC)[None, :]
    inside, gates = (i < count) & (j < W), i * (2 * W) + j
    dtype: tl.constexpr = hidden.dtype.element_ty
    gate, up = tl.load(pre + gates, inside, 0.0).to(tl.float32), tl.load(pre + gates + W, inside, 0.0).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    silu = gate * sigmoid
    tl.store(hidden + i * W + j, (silu * up).to(dtype), inside)
    if grad is not None:
        upstream = tl.load(grad + i * W + j, inside, 0.0).to(tl.float32)
        tl.store(grad_pre + gates, (upstream * up * (sigmoid + silu * (1.0 - sigmoid))).to(dtype), inside)
        tl.store(grad_pre + gates + W, (upstream * silu).to(dtype), inside)

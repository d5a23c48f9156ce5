"""The activation between two library products. With `weights` [S,J] and `slots`, the rows are sorted and weighted."""

import torch
from torch import Tensor

from ..activation import Activation, backward
from ..slots import SlotOrder


def activate(pre: Tensor, kind: Activation, weights: Tensor | None = None, slots: SlotOrder | None = None) -> Tensor:
    """[R,2I] gates and ups, or [R,I] → the activations [R,I]. Spare rows are undefined."""
    wide = torch.promote_types(pre.dtype, torch.float32)
    if weights is None or slots is None:
        return kind(pre.to(wide)).to(pre.dtype)
    hidden, scale = pre.new_empty(len(pre), pre.shape[1] // kind.halves), _row_weights(weights, slots)
    torch.mul(kind(pre[: len(scale)].to(wide)), scale, out=hidden[: len(scale)])
    return hidden


def activate_backward(
    grad: Tensor,
    pre: Tensor,
    kind: Activation,
    hidden: Tensor,
    weights: Tensor | None = None,
    slots: SlotOrder | None = None,
) -> tuple[Tensor, Tensor | None]:
    """From the gradient [R,I] of `activate`'s result, those of `pre` and of `weights`.

    That result is rebuilt in `hidden`, which may be `grad` itself.
    """
    wide, grad_pre = torch.promote_types(pre.dtype, torch.float32), torch.empty_like(pre)
    scale = None if weights is None or slots is None else _row_weights(weights, slots)
    used = len(pre if scale is None else scale)
    by_row = pre.new_zeros(used + 1, dtype=wide)  # The last stays zero, for the unused slots.
    # At most eight bands, so that the temporaries stay a fraction of the operands.
    height = max(-(-used // 8), 128)
    for start in range(0, used, height):
        band = slice(start, min(start + height, used))
        upstream = grad[band].to(wide)
        value, *grads = backward(
            upstream if scale is None else upstream * scale[band], *kind.split(pre[band].to(wide)), kind
        )
        for target, source in zip(kind.split(grad_pre[band])[: kind.halves], grads, strict=False):
            target.copy_(source)
        if scale is None:
            hidden[band] = value
        else:
            # <grad_out, value @ w2.T> = <grad_out @ w2, value>, so the experts' outputs are not needed.
            torch.sum(upstream * value, dim=1, out=by_row[band])
            torch.mul(value, scale[band], out=hidden[band])
    return grad_pre, None if slots is None else by_row[slots.position]


def _row_weights(weights: Tensor, slots: SlotOrder) -> Tensor:
    """[rows,1]. A CPU leaves the spare rows out. A device would have to be waited for, so they get any weight."""
    used = int(slots.offsets[-1]) if weights.is_cpu else len(slots.order) * bool(weights.numel())
    return weights.flatten().index_select(0, slots.order[:used].clamp(0, weights.numel() - 1))[:, None]

"""The library's products over each expert's rows: a loop of plain ones, or one `grouped_mm`.

`offsets` [E+1] are those of a `SlotOrder`. The loop reads them on the host.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from ..matrices import Matrices


def multiply(rows: Tensor, w: Matrices, offsets: Tensor, *, transpose: bool, grouped: bool) -> Tensor:
    """[R,K] → [R,N]: each row times its expert's matrix [K,N], or [N,K] with `transpose`. Spare rows are undefined."""
    if grouped and len(rows):
        stack = _aligned(w.stack())
        return F.grouped_mm(_aligned(rows), stack.mT if transpose else stack, offs=offsets[1:]).contiguous()
    out = rows.new_empty(len(rows), w.height if transpose else w.width)
    for matrix, (start, end) in zip(w.unbind(), pairwise(offsets.tolist()), strict=True):
        if start < end:
            torch.mm(rows[start:end], matrix.T if transpose else matrix, out=out[start:end])
    return out


def grouped_weight_grad(grad: Tensor, rows: Tensor, offsets: Tensor, first: int, count: int) -> Tensor:
    """[R,M] and [R,N] → grad[rows of e].T @ rows[rows of e] for `count` experts from `first` on, by `grouped_mm`."""
    if len(rows) == 0:
        return grad.new_zeros(count, grad.shape[1], rows.shape[1])
    # The first group always starts at row 0, so one more group takes the rows of the experts before `first`.
    ends = offsets[max(first, 1) : first + count + 1]
    return F.grouped_mm(_aligned(grad).T, _aligned(rows), offs=ends)[-count:].contiguous()


def looped_weight_grad(grad: Tensor, rows: Tensor, offsets: Tensor, first: int, out: Matrices, add: bool) -> None:
    """The same, written or added to `out`. That may have another dtype, to which each element is rounded once."""
    wide = torch.promote_types(grad.dtype, out.dtype)
    spans = pairwise(offsets.tolist()[first : first + out.count + 1])
    for matrix, (start, end) in zip(out.unbind(), spans, strict=True):
        if start == end:
            if not add:
                matrix.zero_()
            continue
        left, right = grad[start:end].to(wide).T, rows[start:end].to(wide)
        # With beta=0, whatever the matrix held is ignored, NaN included.
        if wide == out.dtype:
            matrix.addmm_(left, right, beta=int(add))
        else:
            matrix.copy_(matrix.to(wide).addmm_(left, right, beta=int(add)))


def _aligned(operand: Tensor) -> Tensor:
    """`grouped_mm` needs addresses and strides that are multiples of 16 bytes. Other operands get padded rows."""
    step, width = 16 // operand.itemsize, operand.shape[-1]
    if operand.data_ptr() % 16 == 0 and all(stride % step == 0 for stride in operand.stride()[:-1]):
        return operand
    return operand.new_zeros(*operand.shape[:-1], width + -width % step)[..., :width].copy_(operand)

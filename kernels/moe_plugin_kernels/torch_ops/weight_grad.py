from itertools import pairwise

import torch
from torch import Tensor

from ..slots import SlotOrder


def weight_grad(grad: Tensor, rows: Tensor, slots: SlotOrder, out: Tensor, *, accumulate: bool) -> None:
    """Write grad[rows of e].T @ rows[rows of e] to out[e], or add it: [R,M] and [R,N] → [E,M,N].

    `out` may have another dtype than the operands; each element is rounded to it once.
    """
    wide = torch.promote_types(grad.dtype, out.dtype)
    for matrix, (start, end) in zip(out.unbind(), pairwise(slots.offsets.tolist()), strict=True):
        if start == end:
            if not accumulate:
                matrix.zero_()
            continue
        left, right = grad[start:end].to(wide).T, rows[start:end].to(wide)
        # With beta=0, whatever the matrix held is ignored, NaN included.
        if wide == out.dtype:
            matrix.addmm_(left, right, beta=int(accumulate))
        else:
            matrix.copy_(matrix.to(wide).addmm_(left, right, beta=int(accumulate)))

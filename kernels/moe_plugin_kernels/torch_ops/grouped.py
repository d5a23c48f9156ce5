"""What `gate_up`, `project` and `down_backward` share."""

from itertools import pairwise

import torch
from torch import Tensor


def grouped_matmul(rows: Tensor, w: Tensor, offsets: list[int], out: Tensor) -> Tensor:
    """out[rows of e] = rows[rows of e] @ w[e]. Returns the used rows of `out`, and leaves the others alone."""
    for expert, (start, end) in enumerate(pairwise(offsets)):
        if start < end:
            torch.mm(rows[start:end], w[expert], out=out[start:end])
    return out[: offsets[-1]]


def bands(rows: int) -> list[slice]:
    """At most eight stretches of `rows`, so that an epilogue's temporaries stay a fraction of its operands."""
    height = max(-(-rows // 8), 128)
    return [slice(start, min(start + height, rows)) for start in range(0, rows, height)]

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Launcher, row_block
from .sum_rows import sum_type


def pull_rows(
    buffers: tuple[Tensor, ...],
    addresses: Tensor,
    rank: Tensor,
    row: Tensor,
    *,
    start: int,
    width: int,
    dtype: torch.dtype,
    addend: Tensor | None = None,
) -> Tensor:
    """[S,width]: out[s] = Σ_j peer[rank[s,j]][row[s,j]] over the j with row[s,j] ≥ 0, in order, and then addend[s]."""
    count, per_row = row.shape
    out = torch.empty(count, width, dtype=dtype, device=row.device)
    if count:
        launcher = _launcher(width, per_row, dtype)
        launcher(launcher.row_grid(count, width), addresses, rank, row, addend, out, start, count)
    return out


@functools.cache
def _launcher(width: int, per_row: int, dtype: torch.dtype) -> Launcher:
    return Launcher(_pull_rows, W=width, J=per_row, SUM=sum_type(dtype), **row_block(width))


@triton.jit(do_not_specialize=["start", "count"], do_not_specialize_on_alignment=["addresses", "rank", "row"])
def _pull_rows(
    addresses: tl.tensor,
    rank: tl.tensor,
    row: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    start: tl.int64,
    count: tl.tensor,
    W: tl.constexpr,
    J: tl.constexpr,
    SUM: tl.constexpr,
    BR: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    i = tl.program_id(0).to(tl.int64) * BR + tl.arange(0, BR)[:, None]
    j = tl.program_id(1) * BC + tl.arange(0, BC)[None, :]
    total = tl.zeros((BR, BC), SUM)
    for slot in tl.static_range(J):
        source = tl.load(row + i * J + slot, i < count, -1).to(tl.int64)
        peer = tl.load(rank + i * J + slot, source >= 0, 0)
        table = (tl.load(addresses + peer) + start).to(out.dtype)
        # The compiler knows nothing of an address read from memory, and would load one element at a time.
        table = tl.multiple_of(table, (16, 16))
        total += tl.load(table + source * W + j, (source >= 0) & (j < W), 0.0).to(SUM)
    if addend is not None:
        total += tl.load(addend + i * W + j, (i < count) & (j < W), 0.0).to(SUM)
    tl.store(out + i * W + j, total.to(out.dtype.element_ty), (i < count) & (j < W))

import torch
from torch import Tensor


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
    row_bytes = width * dtype.itemsize
    end = start + (buffers[0].numel() - start) // row_bytes * row_bytes
    tables = [buffer[start:end].view(dtype).unflatten(0, (-1, width)) for buffer in buffers]
    widen = dtype.is_floating_point and (row.shape[1] > 1 or addend is not None)
    wide = torch.promote_types(dtype, torch.float32) if widen else dtype

    total = torch.zeros(row.shape[0], width, dtype=wide, device=row.device)
    for owners, sources in zip(rank.masked_fill(row < 0, -1).unbind(1), row.unbind(1), strict=True):
        for peer, table in enumerate(tables):
            # No target repeats within a call, so the sum has a fixed order on a GPU too.
            targets = (owners == peer).nonzero()[:, 0]
            pulled = table.index_select(0, sources[targets].to(table.device))
            total.index_add_(0, targets, pulled.to(total))
    return (total if addend is None else total.add_(addend)).to(dtype)

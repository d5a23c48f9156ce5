import torch
import torch.nn.functional as F
from torch import Tensor

from ..slots import SlotOrder


def sum_rows(rows: Tensor, slots: SlotOrder, addend: Tensor | None = None) -> Tensor:
    """[R,W] → [S,W]: each row sums its used slots in order, and then its row of `addend`, in at least fp32."""
    if rows.shape[0] == 0 or slots.position.numel() == 0:
        return rows.new_zeros(slots.position.shape[0], rows.shape[1]) if addend is None else addend.clone()
    if rows.is_cpu and rows.dtype == torch.float32 and slots.position.shape[1] > 1:
        # One pass, which skips the unused slots. A token that was sent to several ranks has many of those on each.
        used = slots.position >= 0
        starts = F.pad(used.sum(1).cumsum(0, dtype=torch.int32)[:-1], (1, 0))
        total = F.embedding_bag(slots.position[used], rows.detach(), starts, mode="sum")
        return total if addend is None else total.add_(addend)
    first, *others = slots.position.unbind(1)
    total = _pick(rows, first)
    if (others or addend is not None) and rows.is_floating_point():
        total = total.to(torch.promote_types(rows.dtype, torch.float32))
    for position in others:
        total += _pick(rows, position)
    if addend is not None:
        total += addend
    return total.to(rows.dtype)


def _pick(rows: Tensor, position: Tensor) -> Tensor:
    picked, unused = rows.index_select(0, position.clamp(min=0)), position < 0
    if rows.is_cpu:
        # Far cheaper than a masked pass over every element, but a device would have to be waited for.
        return picked.index_fill_(0, unused.nonzero()[:, 0], 0)
    return picked.masked_fill_(unused[:, None], 0)

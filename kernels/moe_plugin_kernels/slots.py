"""Which sorted row serves which slot."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class SlotOrder:
    """Slots sorted by expert. Experts [[1, -1], [0, 1]] give order [2, 0, 3, spare] and offsets [0, 1, 3]."""

    order: Tensor  # [R] int32 slot of each sorted row; entries at and past offsets[-1] are spare and may hold anything
    position: Tensor  # [S,J] int32 inverse of order; -1 where the slot is unused
    offsets: Tensor  # [E+1] int32, on the device; expert e owns the sorted rows offsets[e]:offsets[e+1]

    def __post_init__(self) -> None:
        # Kernels read these through bare pointers.
        for name, dims in (("order", 1), ("position", 2), ("offsets", 1)):
            value = getattr(self, name)
            if value.dtype != torch.int32 or value.dim() != dims or not value.is_contiguous():
                raise ValueError(
                    f"SlotOrder.{name} must be a contiguous {dims}-D int32 tensor, "
                    f"not {value.dtype} of shape {tuple(value.shape)} and strides {value.stride()}"
                )


def sort_slots(experts: Tensor, num_experts: int, rows: int | None = None) -> SlotOrder:
    """Sort the slots of `experts` [S,J] (-1 where unused) by expert, stably and without waiting for the device.

    `rows` is R, by default S·J. The caller guarantees that no more than R slots are used.
    """
    count = experts.numel()
    rows = count if rows is None else rows
    if experts.dim() != 2 or experts.is_floating_point():
        raise ValueError(f"experts must be [S,J] integers, not {experts.dtype} of shape {tuple(experts.shape)}")
    if not 0 <= rows < 2**31 or count >= 2**31:
        raise ValueError(f"{count} slots and {rows} rows must both lie in [0, 2^31)")

    # A radix sort takes one pass for each byte of the key.
    keys = experts.to(torch.int16 if num_experts < 2**15 - 1 else torch.int32).flatten()
    unused = keys < 0
    keys, order = keys.masked_fill(unused, num_experts).sort(stable=True)
    ids = torch.arange(num_experts + 1, dtype=keys.dtype, device=keys.device)
    offsets = torch.searchsorted(keys, ids, out_int32=True)
    if rows < count:
        # Kernels would write out of bounds. A device reports this at its next synchronisation.
        torch._assert_async(offsets[-1] <= rows, "sort_slots: more slots are used than `rows` reserves")

    ranks = torch.arange(count, dtype=torch.int32, device=keys.device)
    position = torch.empty_like(ranks).scatter_(0, order, ranks).masked_fill_(unused, -1)
    order = order[:rows].int()
    if rows > count:
        order = F.pad(order, (0, rows - count))
    return SlotOrder(order, position.view(experts.shape), offsets)

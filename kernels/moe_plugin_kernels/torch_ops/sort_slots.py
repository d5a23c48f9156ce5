import torch
import torch.nn.functional as F
from torch import Tensor

from ..slots import SlotOrder


def count_slots(experts: Tensor, num_experts: int) -> Tensor:
    """The int64 histogram `[E]` of `experts`, less those that are -1."""
    index = experts.flatten().long() + 1
    return index.new_zeros(num_experts + 1).scatter_add_(0, index, torch.ones_like(index))[1:].clone()


def sort_slots(experts: Tensor, num_experts: int, rows: int) -> SlotOrder:
    """Sort the slots of `experts` [S,J] stably. Slots that sort past `rows` are missing from the order."""
    count = experts.numel()
    # A radix sort takes one pass for each byte of the key.
    keys = experts.to(torch.int16 if num_experts < 2**15 - 1 else torch.int32).flatten()
    unused = keys < 0
    keys, order = keys.masked_fill(unused, num_experts).sort(stable=True)
    ids = torch.arange(num_experts + 1, dtype=keys.dtype, device=keys.device)
    offsets = torch.searchsorted(keys, ids, out_int32=True)
    ranks = torch.arange(count, dtype=torch.int32, device=keys.device)
    position = torch.empty_like(ranks).scatter_(0, order, ranks).masked_fill_(unused, -1)
    order = order[:rows].int()
    if rows > count:
        order = F.pad(order, (0, rows - count))
    return SlotOrder(order, position.view(experts.shape), offsets)

"""Which sorted row serves which slot."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class SlotOrder:
    """Routes sorted by expert. A slot is one route's place in `[S,J]`.

    Experts `[[1, -1], [0, 1]]` give the order `[2, 0, 3, spare]` and the offsets `[0, 1, 3]`.

    Attributes:
        order: `[R]` int32, the slot of each sorted row. Entries from `offsets[-1]` on are spare, and may hold anything.
        position: `[S,J]` int32, the inverse of `order`; -1 where the slot is unused.
        offsets: `[E+1]` int32, on the device. Expert e owns the sorted rows `offsets[e]:offsets[e+1]`.
    """

    order: Tensor
    position: Tensor
    offsets: Tensor

    def __post_init__(self) -> None:
        # Kernels read these through bare pointers.
        for name, dims in (("order", 1), ("position", 2), ("offsets", 1)):
            value = getattr(self, name)
            if value.dtype != torch.int32 or value.dim() != dims or not value.is_contiguous():
                raise ValueError(
                    f"SlotOrder.{name} must be a contiguous {dims}-D int32 tensor, "
                    f"not {value.dtype} of shape {tuple(value.shape)} and strides {value.stride()}"
                )

    @classmethod
    def unchecked(cls, order: Tensor, position: Tensor, offsets: Tensor) -> "SlotOrder":
        """For tensors that come out of a checked order. Each operation of a layer rebuilds one."""
        slots = object.__new__(cls)
        vars(slots).update(order=order, position=position, offsets=offsets)
        return slots

    @property
    def experts(self) -> int:
        return self.offsets.shape[0] - 1

    def reversed(self) -> "SlotOrder":
        """The same slots, for experts that are numbered from the last to the first."""
        used = self.offsets[-1]
        sources = used - torch.arange(1, len(self.order) + 1, dtype=torch.int32, device=used.device)
        position = torch.where(self.position < 0, -1, used - 1 - self.position)
        return SlotOrder(self.order.index_select(0, sources.clamp_(min=0)), position, used - self.offsets.flip(0))

    def experts_of(self, rows: Tensor) -> Tensor:
        """The int64 expert of each of these int32 sorted rows. A spare row, or -1, gets some valid expert."""
        return torch.searchsorted(self.offsets[1:-1], rows, right=True)

    @property
    def tensors(self) -> list[Tensor]:
        return [self.order, self.position, self.offsets]


def most_tiles(rows: int, experts: int, height: int) -> int:
    """A bound, for any routing, on the tiles of `height` rows that cover each expert's rows."""
    busy = min(experts, rows) if type(rows) is type(experts) is int else torch.sym_min(experts, rows)
    return (rows + busy * (height - 1)) // height


def schedule_shape(rows: int, experts: int) -> tuple[int, int]:
    """Room for the Triton products' schedule, which `triton_ops/schedule.py` describes."""
    return 1 + 3 * most_tiles(rows, experts, 64) + experts, 3

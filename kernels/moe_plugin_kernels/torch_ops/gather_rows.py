from torch import Tensor

from ..slots import SlotOrder


def gather_rows(x: Tensor, slots: SlotOrder) -> Tensor:
    """[S,W] → [R,W]: sorted row r is row order[r] // J of x. Spare rows are undefined."""
    count, per_row = slots.position.shape
    if count * per_row == 0:
        return x.new_empty(slots.order.shape[0], x.shape[1])
    # Clamping makes spare entries harmless without asking the device how many there are.
    return x.index_select(0, (slots.order // per_row).clamp_(0, count - 1))

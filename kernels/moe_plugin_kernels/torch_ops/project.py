from torch import Tensor

from ..slots import SlotOrder
from .grouped import grouped_matmul
from .sum_rows import sum_rows


def project(rows: Tensor, w: Tensor, slots: SlotOrder, *, transpose: bool) -> Tensor:
    """[R,K] → [S,N]: multiply each sorted row by its expert's matrix, and sum the slots of each row.

    `w` is [E,K,N], or [E,N,K] with `transpose`.
    """
    w = w.mT if transpose else w
    products = rows.new_empty(rows.shape[0], w.shape[2])
    return sum_rows(grouped_matmul(rows, w, slots.offsets.tolist(), products), slots)

"""The router, the expert computation and the row movements around it, in Triton and in plain torch.

Shapes: S rows of x, J slots a row (slot = row·J + j), R sorted rows reserved, E local experts, H model width,
I expert width. Importing this package does not import Triton.
"""

from .activated import activated_experts
from .backend import Backend
from .peers import Peers, pull_rows
from .rows import gather_rows, sum_rows
from .shared import swiglu_down
from .slots import SlotOrder
from .sorting import count_slots, sort_slots
from .swiglu import swiglu_experts

__all__ = [
    "Backend",
    "Peers",
    "SlotOrder",
    "activated_experts",
    "count_slots",
    "gather_rows",
    "pull_rows",
    "sort_slots",
    "sum_rows",
    "swiglu_down",
    "swiglu_experts",
]

"""The expert computation and the row movements around it, in Triton and in plain torch.

Shapes: S rows of x, J slots a row (slot = row·J + j), R sorted rows reserved, E local experts, H model width,
I expert width. Importing this package does not import Triton.
"""

from .activated import activated_experts
from .backend import Backend
from .peers import Peers, pull_rows
from .rows import gather_rows, sum_rows
from .slots import SlotOrder, sort_slots
from .swiglu import swiglu_experts

__all__ = [
    "Backend",
    "Peers",
    "SlotOrder",
    "activated_experts",
    "gather_rows",
    "pull_rows",
    "sort_slots",
    "sum_rows",
    "swiglu_experts",
]

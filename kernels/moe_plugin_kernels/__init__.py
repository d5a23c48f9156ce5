"""The router, the expert computation and the row movements around it, in Triton and in plain torch.

Shapes: S rows of x, J slots a row (slot = row·J + j), R sorted rows reserved, E local experts, H model width,
I expert width. Importing this package does not import Triton.
"""

from .activated import activated_experts
from .activation import Activation
from .backend import Backend
from .candidates import Kernels
from .experts import routed_experts, swiglu_experts
from .peers import Peers, pull_rows
from .rows import gather_rows, sum_rows
from .shared import shared_expert
from .slots import SlotOrder
from .sorting import count_slots, sort_slots

__all__ = [
    "Activation",
    "Backend",
    "Kernels",
    "Peers",
    "SlotOrder",
    "activated_experts",
    "count_slots",
    "gather_rows",
    "pull_rows",
    "routed_experts",
    "shared_expert",
    "sort_slots",
    "sum_rows",
    "swiglu_experts",
]

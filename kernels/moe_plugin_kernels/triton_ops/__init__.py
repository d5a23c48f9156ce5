"""The Triton operations. Each but the products has the signature and the contract of its twin in `torch_ops`.

Widths, J and E are compile-time constants. S, R and the routing never are, so they cause no recompiling, and
nothing here waits for the device. Kernel arguments annotated `tl.tensor` are pointers, or TMA descriptors under `TMA`.
"""

from .activate import activate, activate_backward
from .add_loss import add_loss
from .count_needed_biases import count_needed_biases
from .down_backward import down_backward
from .gate_up import gate_up
from .gather_rows import gather_rows
from .move_matrices import add_peer_matrices, clear_matrices, push_matrices
from .plan_loans import plan_loans
from .project import project
from .pull_rows import pull_rows
from .route import route
from .route_backward import route_backward
from .schedule import schedule_tiles
from .sort_slots import count_slots, sort_slots
from .sum_rows import sum_rows
from .weight_grad import weight_grad

__all__ = [
    "activate",
    "activate_backward",
    "add_loss",
    "add_peer_matrices",
    "clear_matrices",
    "count_needed_biases",
    "count_slots",
    "down_backward",
    "gate_up",
    "gather_rows",
    "plan_loans",
    "project",
    "pull_rows",
    "push_matrices",
    "route",
    "route_backward",
    "schedule_tiles",
    "sort_slots",
    "sum_rows",
    "weight_grad",
]

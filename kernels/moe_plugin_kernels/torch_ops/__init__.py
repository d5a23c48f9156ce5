"""The torch twin of each Triton operation, and the CPU training path.

Operands are contiguous, and nothing here is differentiable. The products' twins are in `moe_plugin_kernels.products`.
"""

from .activate import activate, activate_backward
from .add_loss import add_loss
from .count_needed_biases import count_needed_biases
from .gather_rows import gather_rows
from .move_matrices import add_peer_matrices, clear_matrices, push_matrices
from .plan_loans import plan_loans
from .pull_rows import pull_rows
from .route import route
from .route_backward import route_backward
from .sort_slots import count_slots, sort_slots
from .sum_rows import sum_rows

__all__ = [
    "activate",
    "activate_backward",
    "add_loss",
    "add_peer_matrices",
    "clear_matrices",
    "count_needed_biases",
    "count_slots",
    "gather_rows",
    "plan_loans",
    "pull_rows",
    "push_matrices",
    "route",
    "route_backward",
    "sort_slots",
    "sum_rows",
]

"""The torch twin of each Triton operation, and the CPU training path.

Operands are contiguous, and nothing here is differentiable. The products' twins are in `moe_plugin_kernels.products`.
"""

from .activate import activate, activate_backward
from .gather_rows import gather_rows
from .pull_rows import pull_rows
from .route import route
from .route_backward import route_backward
from .sort_slots import count_slots, sort_slots
from .sum_rows import sum_rows

__all__ = [
    "activate",
    "activate_backward",
    "count_slots",
    "gather_rows",
    "pull_rows",
    "route",
    "route_backward",
    "sort_slots",
    "sum_rows",
]

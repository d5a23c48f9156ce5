"""The torch twin of each Triton operation, and the CPU training path.

Operands are contiguous, and nothing here is differentiable. The products read the group sizes on the host.
"""

from .down_backward import down_backward
from .gate_up import gate_up
from .gather_rows import gather_rows
from .project import project
from .pull_rows import pull_rows
from .sum_rows import sum_rows
from .weight_grad import weight_grad

__all__ = ["down_backward", "gate_up", "gather_rows", "project", "pull_rows", "sum_rows", "weight_grad"]

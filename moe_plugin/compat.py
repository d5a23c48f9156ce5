"""Every use of PyTorch's private names, each with its reason."""

import contextlib

import torch.distributed as dist
from torch.utils import _python_dispatch


def without_dispatch_modes() -> contextlib.AbstractContextManager[object]:
    """Hides one-off work from PyTorch's own dispatch modes (2.11 to 2.13 have no public way).

    Selective checkpointing records a forward's operators to replay them, and would replay those of a first-use check.
    """
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    watched = any(type(mode).__module__.startswith("torch.") for mode in modes)
    return _python_dispatch._disable_current_modes() if watched else contextlib.nullcontext()


def group_named(name: str) -> dist.ProcessGroup:
    """Operators and constant functions take a group's name, and 2.11 to 2.13 have no public way back to the group."""
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]

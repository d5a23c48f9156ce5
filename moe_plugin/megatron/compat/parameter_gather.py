"""Reading a module's parameters without calling it, when a data-parallel wrapper gathers them on demand."""

from collections.abc import Iterable

from torch import nn


def finish_parameter_gather(modules: Iterable[nn.Module]) -> None:
    """Wait until the parameters of `modules` hold the last optimizer step's values.

    Megatron's DDP under `overlap_param_gather`, and its FSDP, wait in a forward pre-hook of the module that owns a
    parameter, and offer no other way (0.16 to 0.21). Running such a hook twice is harmless.
    """
    for part in modules:
        for hook in part._forward_pre_hooks.values():
            if (getattr(hook, "__module__", None) or "").startswith("megatron.core.distributed."):
                hook(part)

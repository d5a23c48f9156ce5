"""Reading a module's parameters before its forward, under `overlap_param_gather`."""

from torch import nn


def finish_parameter_gather(module: nn.Module) -> None:
    """Wait until the parameters of `module` and its children hold the last optimizer step's values.

    Megatron's DDP (0.16 to 0.21) waits in a forward pre-hook, and offers no other way. Running it twice is harmless.
    """
    for part in module.modules():
        for hook in part._forward_pre_hooks.values():
            if getattr(hook, "__module__", None) == "megatron.core.distributed.distributed_data_parallel":
                hook(part)

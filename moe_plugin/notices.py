"""Log lines about choices and settings, which every layer and rank would otherwise repeat."""

import functools
import logging

import torch.distributed as dist

logger = logging.getLogger("moe_plugin")


@functools.cache
def log_once(message: str, level: int = logging.INFO) -> None:
    # The last rank, as Megatron's own log: the first pipeline stage often has no MoE layer.
    if not dist.is_initialized() or dist.get_rank() == dist.get_world_size() - 1:
        logger.log(level, message)


def warn_once(message: str) -> None:
    log_once(message, logging.WARNING)

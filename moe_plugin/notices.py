"""Log lines about choices and settings, which every layer and rank would otherwise repeat."""

import functools
import logging

import torch.distributed as dist

from moe_plugin_kernels.tracing import constant

logger = logging.getLogger("moe_plugin")


@constant
def log_once(message: str, level: int = logging.INFO) -> None:
    _log_once(message, level)


@functools.cache
def _log_once(message: str, level: int) -> None:
    # The last rank, as Megatron's own log: the first pipeline stage often has no MoE layer.
    if not dist.is_initialized() or dist.get_rank() == dist.get_world_size() - 1:
        logger.log(level, message)


vars(log_once)["cache_clear"] = _log_once.cache_clear


def warn_once(message: str) -> None:
    log_once(message, logging.WARNING)

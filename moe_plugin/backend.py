"""Whether a layer runs the Triton kernels or their torch twins."""

import torch
from torch import Tensor

from moe_plugin.config import MoEConfig
from moe_plugin.errors import ConfigError
from moe_plugin.notices import log_once
from moe_plugin_kernels import Backend
from moe_plugin_kernels.tracing import constant


def expert_backend(config: MoEConfig, x: Tensor) -> Backend:
    if config.experts == "torch":
        return "torch"
    if config.experts == "triton":
        if (obstacle := _obstacle(x.device, x.dtype)) and not _interpreting():
            raise ConfigError(f"experts=triton cannot run, since {obstacle}; set experts=auto.")
        return "triton"
    backend, reason = choose_experts(config, x)
    log_once(f"experts=auto takes {backend}: {reason}.")
    return backend


def choose_experts(config: MoEConfig, x: Tensor) -> tuple[Backend, str]:
    """What `auto` takes, and why."""
    if config.activation != "swiglu":
        return "torch", f"the Triton kernels compute swiglu, not {config.activation}"
    obstacle = _obstacle(x.device, x.dtype)
    return ("torch", obstacle) if obstacle else ("triton", "the GPU is Ampere or newer")


def row_backend(config: MoEConfig, x: Tensor) -> Backend:
    """For the kernels that route and that move rows, whoever computes the experts."""
    if config.experts == "triton":
        return expert_backend(config, x)
    return "torch" if _obstacle(x.device, x.dtype) else "triton"


@constant
def _obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cuda":
        return "the model is not on a GPU"
    if dtype == torch.float64:
        return "the model is in float64"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "the GPU is older than Ampere"
    return None


@constant
def _interpreting() -> bool:
    import triton

    return triton.knobs.runtime.interpret

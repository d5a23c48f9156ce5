"""Megatron-Core without Transformer Engine: where that is not installed, and where it is but cannot run."""

import importlib
import sys

import torch
from megatron.core import utils
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.models.backends import WrappedTorchNorm  # Its own module moved in 0.21.

# Megatron's modules bind these names on import, to Transformer Engine's or Apex's CUDA code if either is installed.
# The values are those that 0.16 to 0.21 take when neither is.
_FALLBACKS = {
    "HAVE_TE": False,
    "HAVE_APEX": False,
    "HAVE_FUSED_LAYER_NORM": False,
    "HAVE_APEX_OR_TE": False,
    "USING_TE_OPTIMIZER": False,
    "USING_APEX_OPTIMIZER": False,
    "USING_PYTORCH_OPTIMIZER": True,
    "SGD": torch.optim.SGD,
    "multi_tensor_applier": utils.local_multi_tensor_applier,
    "multi_tensor_l2norm": utils.local_multi_tensor_l2_norm,
    "l2_norm_impl": utils.local_multi_tensor_l2_norm,
    "multi_tensor_scale_impl": utils.local_multi_tensor_scale,
    "multi_tensor_scale_tensor_impl": None,
    "te_general_gemm": None,
    "get_cpu_offload_context": None,
    "LNImpl": WrappedTorchNorm,
    "LayerNormImpl": WrappedTorchNorm,
}


def repair_missing_engine() -> None:
    """Mends two places where Megatron raises, on any device, if Transformer Engine is not installed."""
    if HAVE_TE:
        return
    # 0.16's router reads this name but never defines it.
    vars(importlib.import_module("megatron.core.transformer.moe.moe_utils")).setdefault("te_general_gemm", None)
    # 0.21's multi-token prediction asks `isinstance` about classes that are then only placeholders.
    mtp = importlib.import_module("megatron.core.transformer.multi_token_prediction")
    vars(mtp)["is_inference_column_parallel_linear"] = lambda _: False


def ignore_engine() -> None:
    """Makes the Megatron modules imported so far take PyTorch's optimizers and norms, which also run on a CPU."""
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron."):
            vars(module).update({key: value for key, value in _FALLBACKS.items() if key in vars(module)})
    vars(sys.modules["megatron.core.optimizer"])["Adam"] = torch.optim.AdamW
    vars(sys.modules["megatron.core.optimizer.distrib_optimizer"])["Adam"] = torch.optim.Adam

"""Lets Megatron's MoE layer build its latent projections without Transformer Engine, and their norm before 0.21."""

import contextlib
from collections.abc import Iterator
from typing import Any

from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_layer
from torch import Tensor, nn

from moe_plugin.megatron.compat.devices import parameter_device


@contextlib.contextmanager
def latent_projections(config: TransformerConfig) -> Iterator[None]:
    """Around an MoE layer's constructor. 0.16 to 0.21 name Transformer Engine's classes there, and offer no spec."""
    names = vars(moe_layer)
    stand_ins = {"HAVE_TE": True, "TELinear": _Linear, "TENorm": _norm}
    has_engine = names["HAVE_TE"] and isinstance(names.get("TELinear"), type)
    before = {name: names.get(name) for name in stand_ins if config.moe_latent_size and not has_engine}
    names.update({name: stand_ins[name] for name in before})
    try:
        yield
    finally:
        names.update(before)


def require_latent_norm(layer: Any, eps: float) -> None:
    """Under 0.21's name. Older versions have no such norm, and 0.21 has it only if its config asks."""
    if not hasattr(layer, "fc2_norm"):
        weight = layer.fc2_latent_proj.weight
        layer.fc2_norm = _norm(layer.config, weight.shape[1], eps).to(weight.device)
        layer.fc2_latent_proj.register_forward_pre_hook(lambda _, inputs: layer.fc2_norm(*inputs))
    layer.fc2_norm.eps = eps


class _Linear(nn.Linear):
    """Whole on every tensor rank, as Transformer Engine's is in its `duplicated` mode."""

    def __init__(self, inputs: int, outputs: int, *, config: TransformerConfig, init_method: Any, **given: Any) -> None:
        super().__init__(inputs, outputs, given["bias"], parameter_device(config), config.params_dtype)
        if config.perform_initialization:
            init_method(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)
        _sum_over_tensor_ranks(self, config)

    def forward(self, x: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return super().forward(x), None

    def backward_dw(self) -> None:
        """Weight gradients are never delayed here."""


def _norm(config: TransformerConfig, hidden_size: int, eps: float) -> nn.Module:
    kind = nn.RMSNorm if config.normalization == "RMSNorm" else nn.LayerNorm
    norm = kind(hidden_size, eps, device=parameter_device(config), dtype=config.params_dtype)
    _sum_over_tensor_ranks(norm, config)
    return norm


def _sum_over_tensor_ranks(module: nn.Module, config: TransformerConfig) -> None:
    """Each tensor rank sees other tokens, and this flag has Megatron sum their gradients."""
    for parameter in module.parameters():
        vars(parameter)["sequence_parallel"] = config.sequence_parallel

"""What the monitor has to know of a layer, whichever host built it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from moe_plugin.balancing.balancer import Balancer
from moe_plugin.config import MoEConfig
from moe_plugin.diagnostics.files import Layer
from moe_plugin.diagnostics.names import POSITION_BINS
from moe_plugin.groups import Group, group_size
from moe_plugin.layer import MoE


@dataclass(frozen=True)
class WatchedLayer:
    layer: Layer
    module: nn.Module  # has a `router` and `experts`
    shared: nn.Module | None
    balancer: Balancer
    widths: tuple[float, float]  # The output's variance over a dense MLP's is widths[0] · Σ weight² + widths[1].
    position_bins: Callable[[torch.Size], Tensor]  # the tokens' shape → each one's part of its sequence [T]
    expert_group: Group
    width_group: Group = None  # the expert-tensor-parallel group


def watched_moe(name: str, moe: MoE) -> WatchedLayer:
    return watched_layer(name, moe, moe.router.balancer, moe.shared)


def watched_layer(name: str, module: Any, balancer: Balancer, shared: nn.Module | None) -> WatchedLayer:
    """For a `module` that has a `transport` and an `expert_group`, and whose tokens are `[...,S]`."""

    def position_bins(shape: torch.Size) -> Tensor:
        positions = torch.arange(shape[-1], device=balancer.bias.device)
        return (positions * POSITION_BINS // max(shape[-1], 1)).expand(shape).flatten()

    options, group = balancer.options, module.expert_group
    layer = describe(name, options, balancer, group, **capacity_of(module.transport))
    return WatchedLayer(layer, module, shared, balancer, widths_of(options), position_bins, group)


def describe(name: str, config: MoEConfig, balancer: Balancer, expert_group: Group, **capacity: Any) -> Layer:
    """Balance batches are those of the layer's first loss, or each rank's microbatch if it has none."""
    scope = next((loss.scope for loss in balancer.options.balance.losses), "local")
    hashed = balancer.options.hash_vocab_size is not None
    return Layer(name, config.num_experts, config.top_k, group_size(expert_group), scope, **capacity, hashed=hashed)


def capacity_of(transport: Any) -> dict[str, Any]:
    """`transport` has the layer's `options` and its `admission`."""
    capacity, admission = transport.options.capacity, transport.admission
    if admission.policy is None and admission.lends_above is None:
        return {"max_tokens": admission.max_tokens}
    settings = {"policy": capacity.policy, "factor": capacity.factor, "order": capacity.order}
    rows = admission.lends_above if admission.policy is None else admission.policy.rows
    return settings | {"max_tokens": admission.max_tokens, "rows": rows, "overflow": capacity.overflow}


def widths_of(config: MoEConfig) -> tuple[float, float]:
    active = config.top_k * config.expert_width + config.shared_width
    return config.expert_width / active, config.shared_width * config.scales.shared**2 / active

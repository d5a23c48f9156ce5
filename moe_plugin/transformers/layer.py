"""Our dispatch and experts, as a function of transformers' experts interface."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations import moe

from moe_plugin.config import MoEConfig
from moe_plugin.diagnostics.watched import WatchedLayer, watched_layer
from moe_plugin.dispatch.protocol import Work
from moe_plugin.dispatch.transport import Transport
from moe_plugin.experts import compute_experts
from moe_plugin.groups import Group
from moe_plugin.routing.router import RequestedRoutes
from moe_plugin.transformers import compat
from moe_plugin.transformers.adapters import SpreadAdapters
from moe_plugin.transformers.recognition import Block, is_interleaved
from moe_plugin.transformers.router import Routed, RouterBalancer

IMPLEMENTATION = "moe_plugin"


class AttachedLayer(nn.Module):
    """A child of an MoE block, without parameters. The block's experts module calls it.

    Args:
        obstacle: why the model's own code computes the experts, if it does.
    """

    def __init__(self, block: Block, options: MoEConfig, obstacle: str | None) -> None:
        super().__init__()
        self.block, self.options = block, options  # A `Block` is no module, so what it holds are not children.
        self.expert_group: Group = None
        self.transport = Transport(options)
        self.experts = _Experts(block, options, obstacle)
        self._own_config = block.experts.config
        self._adapters: SpreadAdapters | None = None
        self.train(block.module.training)

    def install(self) -> None:
        self.block.module.add_module("moe_plugin", self)
        vars(self.block.experts)["moe_plugin_layer"] = self
        if not self._leaves_experts_alone:
            self._take_over()

    def _take_over(self) -> None:
        self.block.experts.config = compat.with_experts_implementation(self._own_config, IMPLEMENTATION)

    def remove(self) -> None:
        self.block.experts.config = self._own_config
        del self.block.module.moe_plugin, self.block.experts.moe_plugin_layer

    @property
    def _leaves_experts_alone(self) -> bool:
        return self.experts.obstacle is not None and self.options.capacity.policy == "dropless"

    @property
    def router(self) -> RouterBalancer:
        """Looked up each time: PEFT's `modules_to_save` puts a copy of the router after the original."""
        return [module for module in self.block.module.modules() if isinstance(module, RouterBalancer)][-1]

    def spread_experts(self, group: Group) -> tuple[nn.Module, nn.Module]:
        """For `shard`."""
        self._adapters = SpreadAdapters(self.block, group)
        self.router.require_agreement(group)
        self.expert_group, self.transport = group, Transport(self.options, group)
        self._take_over()
        own: Any = self.block.experts
        return own, own

    def watched_layer(self, path: str) -> WatchedLayer:
        """For the monitor."""
        children = self.block.module.named_children()
        shared = next((child for name, child in children if name in _SHARED_NAMES), None)
        return watched_layer(path.rpartition(".")[0], self, self.router, shared)

    def forward(self, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        """`x [T,H]`, and each token's `experts` and `weights`, `[T,K]` each → `[T,H]`."""
        if self._adapters is not None:
            self._adapters.apply()
        routed, dtype = Routed.of(experts), self.block.experts.down_proj.dtype
        if torch.is_autocast_enabled(x.device.type) and dtype != torch.float64:
            dtype = torch.get_autocast_dtype(x.device.type)
        weights = weights.to(torch.promote_types(dtype, torch.float32))
        # Padding takes no capacity. Where none is set it is computed, so that the model's outputs all stay the same.
        if routed and routed.tokens.padding is not None and self.options.capacity.policy != "dropless":
            padding = routed.tokens.padding[:, None]
            experts, weights = experts.masked_fill(padding, -1), weights.masked_fill(padding, 0)
        routes = RequestedRoutes(experts.contiguous(), weights.contiguous(), routed.ticket if routed else None)
        shape = torch.Size(routed.tokens.shape) if routed else None
        transfer = self.transport.start(x.to(dtype).contiguous(), routes, shape, self.experts)
        return transfer.combine(self.experts(transfer.wait())).to(x.dtype)


_SHARED_NAMES = ("shared_expert", "shared_experts", "shared_mlp")


class _Experts(nn.Module):
    """Does one rank's `Work` with the model's own parameters."""

    def __init__(self, block: Block, options: MoEConfig, obstacle: str | None) -> None:
        super().__init__()
        self.block, self.options, self.obstacle = block, options, obstacle

    def matrices(self) -> tuple[list[Tensor], list[Tensor]]:
        own = self.block.experts
        return [own.gate_up_proj if own.has_gate else own.up_proj], [own.down_proj]

    def forward(self, work: Work) -> Tensor:
        if self.obstacle is None:
            own = self.block.experts
            stored = {"transposed": own.is_transposed, "interleaved": is_interleaved(own)}
            if own.has_bias:
                stored |= {"b1": own.gate_up_proj_bias if own.has_gate else own.up_proj_bias, "b2": own.down_proj_bias}
            return compute_experts(self.options, work, *self.matrices(), **stored)
        slots, used = work.slots, work.slots.position >= 0
        experts = torch.searchsorted(slots.offsets[1:], slots.position, right=True).where(used, slots.experts)
        own = compat.holding_only(self.block.experts, slots.experts)
        return moe.grouped_mm_experts_forward(own, work.x, experts, work.weights.where(used, 0))


@torch.compiler.disable
def _experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    return module.moe_plugin_layer(hidden_states, top_k_index, top_k_weights)


moe.ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, _experts_forward)

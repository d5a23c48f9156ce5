"""The MoE layer as a plain PyTorch module."""

import math

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from moe_plugin.balancing.balancer import Balancer
from moe_plugin.balancing.losses import Documents
from moe_plugin.config import MoEConfig
from moe_plugin.dispatch.transport import Transport
from moe_plugin.errors import ConfigError
from moe_plugin.experts import Experts, SharedExpert
from moe_plugin.groups import group_rank, group_size
from moe_plugin.routing.router import Router

INIT_STD = 0.02


class MoE(nn.Module):
    """score → select → admit → dispatch → experts → combine → merge.

    Args:
        expert_group: the ranks over which the experts are spread. Each rank's expert gradients are then sums over the
            whole group's tokens, and must not be averaged over it as DDP would.
    """

    def __init__(self, config: MoEConfig, *, expert_group: dist.ProcessGroup | None = None) -> None:
        super().__init__()
        for key, names in (("dispatcher", ("megatron",)), ("experts", ("megatron", "transformer_engine"))):
            config.require(key, getattr(config, key) not in names, f"exists only in a Megatron model; set {key}=auto.")
        self.config, self.expert_group = config, expert_group
        self.router = Router(config, Balancer(config))
        self.transport = Transport(config, expert_group)
        self.experts = Experts(config, config.num_experts // group_size(expert_group), config.expert_width)
        self.shared = SharedExpert(config) if config.shared_width else None
        self.shared_scale = config.scales.shared
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Normal weights and a zero bias. Ranks that share a seed get their slices of the same experts."""
        self.router.balancer.bias.zero_()
        for weight in (self.router.weight, *(self.shared.parameters() if self.shared else ())):
            weight.normal_(std=INIT_STD)
        w1, w2 = self.experts.w1, self.experts.w2
        seed = int(torch.randint(2**62, (), device="cpu")) + group_rank(self.expert_group) * len(w1)
        for index in range(0 if w1.is_meta else len(w1)):
            generator = torch.Generator(w1.device).manual_seed(seed + index)
            w1[index].normal_(std=INIT_STD, generator=generator)
            w2[index].normal_(std=INIT_STD, generator=generator)

    def forward(self, x: Tensor, *, padding_mask: Tensor | None = None, document_ids: Tensor | None = None) -> Tensor:
        """`x [...,S,H]` → the same shape.

        Args:
            padding_mask: `[...,S]` bool, True at padding. Padding is not routed or counted, and its output is zero.
            document_ids: `[...,S]` integers. For the instance scope, a sequence's tokens with one id are one document.
        """
        self.router.require_agreement(self.expert_group)
        self._check(x, padding_mask, document_ids)
        tokens = x.reshape(-1, x.shape[-1])
        padding = None if padding_mask is None else padding_mask.flatten()
        if padding is not None:
            tokens = tokens.masked_fill(padding[:, None], 0)  # One copy, which all parts hold for backward.
        by_instance = "instance" in self.router.balancer.coefficients
        routes = self.router(tokens, padding, _documents(x, document_ids) if by_instance else None, zeroed=True)
        if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
            tokens = tokens.to(torch.get_autocast_dtype(x.device.type))
        transfer = self.transport.start(tokens, routes, self.router.balancer, x.shape[:-1])
        shared = None if self.shared is None else self.shared(tokens)
        y = transfer.combine(self.experts(transfer.wait()))
        if shared is not None:  # Not add's alpha, which Inductor cannot take under recompute with dynamic shapes.
            y = y + (shared if self.shared_scale == 1 else shared * self.shared_scale)
        return y.view(x.shape)

    def _check(self, x: Tensor, padding_mask: Tensor | None, document_ids: Tensor | None) -> None:
        if x.dim() < 2 or x.shape[-1] != self.config.hidden_size:
            raise ConfigError(f"x has shape {tuple(x.shape)}; give [..., sequence, {self.config.hidden_size}].")
        if x.dtype != self.experts.w1.dtype and not torch.is_autocast_enabled(x.device.type):
            raise ConfigError(f"x is {x.dtype} and the layer is {self.experts.w1.dtype}; cast one, or use autocast.")
        for name, given in (("padding_mask", padding_mask), ("document_ids", document_ids)):
            if given is not None and given.shape != x.shape[:-1]:
                raise ConfigError(f"{name} has shape {tuple(given.shape)}; give {tuple(x.shape[:-1])}, one a token.")
        if padding_mask is not None and padding_mask.dtype != torch.bool:
            raise ConfigError(f"padding_mask is {padding_mask.dtype}; give booleans that are True at padding.")
        ddp = DistributedDataParallel._get_active_ddp_module() if group_size(self.expert_group) > 1 else None
        if ddp is not None and any(parameter is self.experts.w1 for parameter in ddp._module_parameters):
            raise ConfigError(
                "DistributedDataParallel would average the gradients of different experts; drop expert_group, or "
                "use MegatronStrategy for expert parallelism."
            )


def _documents(x: Tensor, document_ids: Tensor | None) -> Documents:
    sequences, length = math.prod(x.shape[:-2]), x.shape[-2]
    first = torch.arange(sequences, device=x.device)[:, None]
    if document_ids is None:
        return Documents(first.expand(-1, length).flatten(), sequences)
    # A document's number is its first place among the sorted ids. Most numbers go unused, but no host wait is needed.
    ids = document_ids.reshape(sequences, length).long().contiguous()
    return Documents((first * length + torch.searchsorted(ids.sort(1).values, ids)).flatten(), sequences * length)

"""The MoE layer as a plain PyTorch module."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_plugin import released
from moe_plugin.balancing.balancer import applicable
from moe_plugin.balancing.scopes import Documents
from moe_plugin.compat import ExpertSlice, data_parallel_wrapper, runs
from moe_plugin.config import MoEConfig
from moe_plugin.config.fields import FROZEN_CLASSES
from moe_plugin.dispatch.local import InPlace
from moe_plugin.dispatch.transport import Transport
from moe_plugin.errors import ConfigError
from moe_plugin.experts import Experts, SharedExpert, build_experts, reset_experts
from moe_plugin.groups import group_rank, group_size
from moe_plugin.initialization import fill_normal
from moe_plugin.routing.router import Router
from moe_plugin_kernels.gradient_chain import GradientChain
from moe_plugin_kernels.tracing import autocast_dtype

# A checkpoint's hyperparameters may hold our options. They are plain data, so loading them runs no code.
torch.serialization.add_safe_globals([*FROZEN_CLASSES])
released.register_old_paths()


class MoE(nn.Module):
    """A Mixture-of-Experts layer: a router, the routed experts and an optional shared expert.

    These are its weights. `w1` has the gate's rows and then the up rows, or only I rows if the activation has no gate.

        router.weight         [N,H]
        router.balancer.bias  [N], fp32; a buffer, if the selection bias is in use
        router.tid2eid        [V,K], int32; a buffer, in a hash layer: each token id's experts
        experts.w1            [E,2I,L], where L is latent_size, or else H
        experts.w2            [E,L,I]
        router.bias, experts.b1, experts.b2   [N], [E,2I] and [E,L], with linear_bias
        latent_down.weight    [L,H], with latent_size; with linear_bias also latent_down.bias
        latent_up.weight      [H,L], likewise
        latent_norm.weight    [L], with latent_norm
        shared.w1             [2·shared_width,H], with a shared expert
        shared.w2             [H,shared_width], likewise
        shared.gate           [1,H], with shared_gate

    Args:
        expert_group: the ranks over which the experts are spread. Each rank's expert gradients are then sums over the
            whole group's tokens, and must not be averaged over it as DDP would. `shard` takes care of that itself.
    """

    _sharded = False

    def __init__(self, config: MoEConfig, *, expert_group: dist.ProcessGroup | None = None) -> None:
        super().__init__()
        for key, names in (("dispatcher", ("megatron",)), ("experts", ("megatron", "transformer_engine"))):
            config.require(
                key, getattr(config, key) not in names, f"exists only in a Megatron model; set <section>{key}=auto."
            )
        self.expert_group, self.scales = expert_group, config.scales
        self.router = Router(config)
        self.transport = Transport(config, expert_group)
        count = config.num_experts // group_size(expert_group)
        self.first_expert = group_rank(expert_group) * count
        self.experts: Any = build_experts(config, count, self.first_expert)
        self.shared = SharedExpert(config) if config.shared_width else None
        if config.latent_size:
            self.latent_down = nn.Linear(config.hidden_size, config.latent_size, config.linear_bias)
            self.latent_up = nn.Linear(config.latent_size, config.hidden_size, config.linear_bias)
        if config.latent_norm:
            self.latent_norm = nn.RMSNorm(config.row_width, config.latent_norm_eps)
        self.reset_parameters()
        if group_size(expert_group) > 1:
            self.register_state_dict_post_hook(_mark_expert_slices)
            self.register_load_state_dict_pre_hook(_unmark_expert_slices)

    @property
    def config(self) -> MoEConfig:
        """The layer's options, with the changes that callbacks have made."""
        return self.router.options

    @config.setter
    def config(self, config: MoEConfig) -> None:
        """A subclass may store the config that it passed on, as many models do."""
        if applicable(config) != self.config:
            raise ConfigError("A layer's config cannot be replaced; use Step.configure, or build a new layer.")

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Normal weights and a zero bias. Ranks that share a seed get their slices of the same experts."""
        self.router.reset_parameters()
        self.router.balancer.reset_parameters()
        if self.shared is not None:
            self.shared.reset_parameters()
        reset_experts(self.experts, self.first_expert)
        for linear in (self.latent_down, self.latent_up) if self.config.latent_size else ():
            fill_normal(linear.weight)
            if linear.bias is not None:
                linear.bias.zero_()
        if self.config.latent_norm:
            self.latent_norm.reset_parameters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(released.upgraded(state, MoE))

    def spread_experts(self, group: dist.ProcessGroup) -> tuple[nn.Module, nn.Module]:
        """For `shard`, which then splits the experts' parameters over `group`."""
        self.expert_group, self.transport, self._sharded = group, Transport(self.config, group), True
        return self.experts, self

    def forward(
        self,
        x: Tensor,
        *,
        padding_mask: Tensor | None = None,
        document_ids: Tensor | None = None,
        input_ids: Tensor | None = None,
    ) -> Tensor:
        """`x [...,sequence,H]` → the same shape.

        Args:
            padding_mask: `[...,sequence]` bool, True at padding. It is not routed or counted, and its output is zero.
            document_ids: `[...,sequence]` integers. For the instance scope, tokens with one id are one document.
            input_ids: `[...,sequence]` token ids, which a hash layer needs and any other layer passes over.
        """
        router, experts, transport = self.router, self.experts, self.transport
        router.balancer.require_agreement(self.expert_group)
        config = router.options
        self._check(config, x, padding_mask, document_ids, input_ids)
        tokens = x.reshape(-1, x.shape[-1])
        padding = None if padding_mask is None else padding_mask.flatten()
        if padding is not None:
            tokens = tokens.masked_fill(padding[:, None], 0)  # One copy, which all parts hold for backward.
        documents = _documents(x, document_ids) if "instance" in config.loss_terms else None
        latent = config.latent_size is not None
        fused = isinstance(experts, Experts) and transport.fuses_sums(experts, Experts.forward)
        chained = fused and tokens.requires_grad and not torch.compiler.is_compiling()  # A compiler fuses the sums.
        chain = GradientChain(tokens) if chained else None
        extra = {"chain": chain} if chain and type(router) is Router and runs(router, Router.forward) else {}
        routes = router(tokens, padding, documents, zeroed=True, input_ids=input_ids, **extra)
        if (dtype := autocast_dtype(tokens)) not in (None, tokens.dtype):
            tokens = (chain.end() if chain else tokens).to(dtype)
            chain = chain and GradientChain(tokens)
        transfer: Any = transport.start(self.latent_down(tokens) if latent else tokens, routes, x.shape[:-1], experts)
        shared = self._shared_output(tokens, chain)
        work = transfer.wait(chain.end()) if chain else transfer.wait()
        if fused and shared is not None and (shared.dtype, shared.shape) == (work.x.dtype, tokens.shape):
            y = experts(work, addend=shared) if type(transfer) is InPlace else transfer.combine(experts(work), shared)
            return y.view(x.shape)
        y = transfer.combine(experts(work))
        y = self._widened(y, padding) if latent else y
        return (y if shared is None else y + shared).view(x.shape)

    def _shared_output(self, tokens: Tensor, chain: GradientChain | None) -> Tensor | None:
        if (shared := self.shared) is None:
            return None
        y = shared(tokens, chain=chain) if chain and runs(shared, SharedExpert.forward) else shared(tokens)
        return self.scales.scaled_shared(y)

    def _widened(self, routed: Tensor, padding: Tensor | None) -> Tensor:
        """`[T,L]` → `[T,H]`."""
        if self.config.latent_norm:  # Under autocast, its weight has another dtype than the rows.
            routed = self.latent_norm(routed.to(self.latent_norm.weight.dtype))
        y = self.latent_up(routed)
        return y.masked_fill(padding[:, None], 0) if padding is not None and self.config.linear_bias else y

    def _check(
        self,
        config: MoEConfig,
        x: Tensor,
        padding_mask: Tensor | None,
        document_ids: Tensor | None,
        input_ids: Tensor | None,
    ) -> None:
        if x.dim() < 2 or x.shape[-1] != config.hidden_size:
            raise ConfigError(f"x has shape {tuple(x.shape)}; give [..., sequence, {config.hidden_size}].")
        experts = self.experts
        weight = experts.w1 if type(experts) is Experts else next(experts.parameters(), self.router.weight)
        if x.dtype != weight.dtype and not torch.is_autocast_enabled(x.device.type):
            raise ConfigError(f"x is {x.dtype} and the layer is {weight.dtype}; cast one, or use autocast.")
        for name, given in (("padding_mask", padding_mask), ("document_ids", document_ids), ("input_ids", input_ids)):
            if given is not None and given.shape != x.shape[:-1]:
                raise ConfigError(f"{name} has shape {tuple(given.shape)}; give {tuple(x.shape[:-1])}, one a token.")
        if padding_mask is not None and padding_mask.dtype != torch.bool:
            raise ConfigError(f"padding_mask is {padding_mask.dtype}; give booleans that are True at padding.")
        if group_size(self.expert_group) > 1 and not self._sharded and (wrapper := data_parallel_wrapper(experts)):
            raise ConfigError(
                f"{wrapper} would mix up the experts of different ranks; drop expert_group, and spread the "
                "experts with moe_plugin.shard or ExpertParallelStrategy."
            )


def _mark_expert_slices(layer: Any, state: dict[str, Any], prefix: str, _: object) -> None:
    """So that a distributed checkpoint holds every rank's experts, and loads at any number of expert ranks."""
    for key, tensor in state.items():
        if key.startswith(f"{prefix}experts.") and type(tensor) is Tensor:
            first = group_rank(layer.expert_group) * len(tensor)
            state[key] = ExpertSlice.of(tensor, first, layer.config.num_experts)


def _unmark_expert_slices(layer: nn.Module, state: dict[str, Any], *_: object) -> None:
    """Loading with `assign=True` makes parameters of the given tensors."""
    state.update({key: value.as_subclass(Tensor) for key, value in state.items() if isinstance(value, ExpertSlice)})


def _documents(x: Tensor, document_ids: Tensor | None) -> Documents:
    count, length = math.prod(x.shape[:-2]), x.shape[-2]
    sequence = torch.arange(count, device=x.device)[:, None].expand(-1, length)
    return Documents.of_sequences(
        sequence, count, None if document_ids is None else document_ids.reshape(count, length)
    )

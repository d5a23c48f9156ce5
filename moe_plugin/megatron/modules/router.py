"""Our router behind Megatron's router interface."""

import dataclasses
from typing import Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_utils import apply_random_logits, apply_router_token_dropping
from torch import Tensor, nn

from moe_plugin.balancing.balancer import Balancer
from moe_plugin.balancing.losses import Documents
from moe_plugin.config import MoEConfig
from moe_plugin.config.schedules import ever_positive
from moe_plugin.errors import ConfigError
from moe_plugin.groups import TokenGroups
from moe_plugin.megatron.adoption.support import keeps_whole_samples
from moe_plugin.megatron.compat.versions import BLOCK_RECOMPUTE_KEEPS_PADDING, has_contiguous_context, option
from moe_plugin.megatron.modules.tokens import PackingRelay, documents_of
from moe_plugin.megatron.training.loop import Loop
from moe_plugin.routing.autograd import counting_drops
from moe_plugin.routing.router import RequestedRoutes, Router
from moe_plugin_kernels.tracing import Handle, operator

# Megatron's checkpoint key. No attribute has this name, or Megatron would update the bias a second time.
BIAS_KEY = "expert_bias"


class PluginRouter(Router):
    """Returns `(weights, experts)`: compact `[T,K]` for our dispatchers, dense `[T,N]` for Megatron's."""

    def __init__(
        self,
        *,
        options: MoEConfig,
        relay: PackingRelay | None,
        config: TransformerConfig,
        pg_collection: ProcessGroupCollection,
        is_mtp_layer: bool = False,
        **_: Any,
    ) -> None:
        repeats = config.mtp_num_layers or 1 if is_mtp_layer and option(config, "mtp_use_repeated_layer") else 1
        loop, groups = Loop(config, repeats), TokenGroups(pg_collection.tp_cp, pg_collection.tp_dp_cp)
        # As in stock, a layer that serves several depths averages its balance losses over them, and sums its z-loss.
        z = options.z_loss_coeff
        z = tuple((step, value * repeats) for step, value in z) if isinstance(z, tuple) else z * repeats
        options = dataclasses.replace(options, z_loss_coeff=z)
        super().__init__(options, Balancer(options, groups, loop.scale, config.calculate_per_token_loss))
        self.config, self.loop, self.relay, self.is_mtp_layer = config, loop, relay, is_mtp_layer
        self.tp_group, self.cp_group = pg_collection.tp, pg_collection.cp
        self.whole_samples = keeps_whole_samples(config)
        self.handle = Handle(self)
        self.layer_number: int | None = None
        self.mtp_layer_number: int | None = None  # `HybridModel` sets it.
        self.bias = nn.Parameter(torch.empty(options.num_experts)) if config.add_bias_linear else None
        for parameter in self.parameters():
            if config.perform_initialization:
                config.init_method(parameter)
            parameter.data = parameter.data.to(config.params_dtype)
            # Each tensor rank sees other tokens, and this flag has Megatron sum their gradients.
            vars(parameter)["sequence_parallel"] = config.sequence_parallel
            if option(config, "moe_router_skip_muon"):
                vars(parameter)["use_muon"] = False
        self.to(parameter_device(config))
        self.register_state_dict_post_hook(_to_stock_keys)
        self.register_load_state_dict_pre_hook(_from_stock_keys)

    def set_layer_number(self, layer_number: int) -> None:
        self.layer_number = layer_number
        self.label = f"{'mtp' if self.is_mtp_layer else 'layers'}.{layer_number - 1}"

    def forward(  # type: ignore[override]
        self,
        hidden: Tensor,
        padding_mask: Tensor | None = None,
        packed_seq_params: PackedSeqParams | None = None,
        **_: Any,
    ) -> tuple[Tensor, Tensor]:
        """`hidden [s,b,H]`; `padding_mask [s,b]` is True at padding."""
        config = self.config
        if self.training and not torch.compiler.is_compiling():
            self.join_loop()
        if (jitter := config.moe_input_jitter_eps) is not None:
            hidden = hidden * torch.empty_like(hidden).uniform_(1 - jitter, 1 + jitter)
        tensor_rank = self.tp_group.rank() if config.sequence_parallel else 0
        documents = self._documents(hidden, packed_seq_params, tensor_rank)
        padding = None if padding_mask is None else self._own_padding(padding_mask, hidden, tensor_rank)
        routes = super().forward(hidden.reshape(-1, hidden.shape[-1]), padding, documents)
        if self.training and torch.compiler.is_compiling():
            routes = RequestedRoutes(_join_loop(self.handle.key, routes.experts), routes.weights)
        if self.options.dispatcher == "megatron":
            weights, kept = self._dense(routes)
            if self.balancer.observer:
                lost = None if config.moe_expert_capacity_factor is None else lost_routes(routes.experts, kept)
                self.balancer.observer.admitted(routes, lost, hidden.shape[:-1], None)
            return weights, kept
        return routes.weights.to(torch.promote_types(hidden.dtype, torch.float32)), routes.experts

    def join_loop(self) -> None:
        self.require_agreement(self.balancer.groups.batch)
        self.loop.join(self.balancer)

    def logits(self, x: Tensor) -> Tensor:
        logits = super().logits(x.double() if self.config.moe_router_dtype == "fp64" else x)
        logits = logits if self.bias is None else logits + self.bias
        return apply_random_logits(logits) if self.config.moe_router_force_load_balancing else logits

    def _documents(self, hidden: Tensor, packing: PackedSeqParams | None, tensor_rank: int) -> Documents | None:
        """Only the instance scope needs them."""
        scopes, context = self.balancer.coefficients.keys(), self.cp_group
        if getattr(packing, "local_cp_size", None) and scopes & {"instance", "microbatch"}:
            raise ConfigError(
                "The instance and microbatch scopes need fixed context groups; turn dynamic context parallelism off."
            )
        if "instance" not in scopes:
            return None
        packing = None if self.whole_samples else packing or self._relayed_packing()
        if has_contiguous_context(self.config):
            runs = self.tp_group.size() if self.config.sequence_parallel else 1
            return documents_of(hidden, packing, context.rank() * runs + tensor_rank, 1)
        return documents_of(hidden, packing, tensor_rank, context.size())

    def _relayed_packing(self) -> PackedSeqParams | None:
        packing = self.relay.packing if self.relay else None
        if packing and self.config.recompute_granularity == "selective" and "moe" in self.config.recompute_modules:
            raise ConfigError(
                "This Megatron-Core does not tell a recomputed MoE layer where packed documents end, which the "
                "instance scope needs; take moe out of recompute_modules, or upgrade Megatron-Core."
            )
        return packing

    def _own_padding(self, mask: Tensor, hidden: Tensor, tensor_rank: int) -> Tensor:
        by_block = self.config.recompute_granularity == "full" and self.config.recompute_method == "block"
        if by_block and self.training and not BLOCK_RECOMPUTE_KEEPS_PADDING:
            raise ConfigError(
                "Under recompute_method=block, this Megatron-Core withholds padding_mask from the layers that it does "
                "not recompute; set recompute_method=uniform, or upgrade Megatron-Core."
            )
        length = len(hidden)
        if self.config.sequence_parallel and len(mask) == length * self.tp_group.size():
            # Some versions shard the mask on the first pipeline stage only.
            mask = mask[tensor_rank * length : (tensor_rank + 1) * length]
        if mask.shape != hidden.shape[:2]:
            raise ConfigError(
                f"padding_mask is {tuple(mask.T.shape)}; give [batch, sequence] = {tuple(hidden.shape[1::-1])}."
            )
        return mask.flatten()

    def _dense(self, routes: RequestedRoutes) -> tuple[Tensor, Tensor]:
        config, experts = self.config, routes.experts
        # Stock dispatchers expect K routes from every token, so padding goes along at zero weight, evenly spread.
        filler = torch.arange(experts.numel(), device=experts.device).view_as(experts) % config.num_moe_experts
        experts = torch.where(experts < 0, filler, experts)
        weights = routes.weights.new_zeros(len(experts), config.num_moe_experts).scatter(1, experts, routes.weights)
        chosen = torch.zeros_like(weights, dtype=torch.bool).scatter_(1, experts, True)
        if config.moe_expert_capacity_factor is None:
            return weights, chosen
        chosen &= routes.experts[:, :1] >= 0  # With a capacity they expect no such thing, and padding takes none of it.
        weights, kept = apply_router_token_dropping(
            weights,
            chosen,
            router_topk=config.moe_router_topk,
            capacity_factor=config.moe_expert_capacity_factor,
            drop_policy=config.moe_token_drop_policy,
            pad_to_capacity=config.moe_pad_expert_input_to_capacity,
        )
        return counting_drops(self.balancer, weights, (chosen & ~kept).sum(0)), kept


@operator(lambda key, experts: torch.empty_like(experts), stateful=True)
def _join_loop(key: Tensor, experts: Tensor) -> Tensor:
    """Finding the schedule means reading the call stack, so a graph does it each time that it runs."""
    Handle.owner(key).join_loop()
    return experts.clone()


def lost_routes(experts: Tensor, kept: Tensor) -> Tensor:
    """Which of the requested `experts [T,K]` are missing from Megatron's map `kept [T,N]`."""
    return (experts >= 0) & ~kept.gather(1, experts.clamp(min=0))


def parameter_device(config: TransformerConfig) -> torch.device:
    if config.use_cpu_initialization or not torch.cuda.is_available():
        return torch.get_default_device()
    return torch.device("cuda", torch.cuda.current_device())


def _to_stock_keys(router: PluginRouter, state: dict[str, Any], prefix: str, _: Any) -> None:
    # Like stock, the checkpoint has a bias only if the job uses one. One that was loaded is never left out.
    bias, control = state.pop(f"{prefix}balancer.bias"), router.balancer.control
    in_use = ever_positive(control.rate) or control.frozen or router.config.moe_router_enable_expert_bias
    if in_use or (not bias.is_meta and bias.any()):
        state[prefix + BIAS_KEY] = bias


def _from_stock_keys(router: PluginRouter, state: dict[str, Any], prefix: str, *_: Any) -> None:
    state[f"{prefix}balancer.bias"] = state.pop(prefix + BIAS_KEY, router.balancer.bias)

"""Our router behind Megatron's router interface."""

from typing import Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils
from torch import Tensor

from moe_plugin.balancing.calls import Admitted
from moe_plugin.config import MoEConfig
from moe_plugin.errors import ConfigError
from moe_plugin.groups import TokenGroups
from moe_plugin.megatron.adoption.router import refuse_unread_bias
from moe_plugin.megatron.adoption.translate import hash_layer_beside_sinkhorn, own_selection
from moe_plugin.megatron.compat.devices import parameter_device
from moe_plugin.megatron.compat.recorders import TensorMetrics, join_routing_trace
from moe_plugin.megatron.compat.versions import option, trainer_args
from moe_plugin.megatron.modules.capacity import MapCapacity
from moe_plugin.megatron.modules.microbatch import MicrobatchReader
from moe_plugin.megatron.modules.stock_selection import (
    add_stock_selection,
    is_recording,
    new_replay,
    replayed_experts,
    select_as_stock,
    select_by_sinkhorn,
)
from moe_plugin.megatron.modules.tokens import PackingRelay
from moe_plugin.megatron.training.loop import MegatronHost
from moe_plugin.routing.autograd import report_admission
from moe_plugin.routing.hashing import round_robin
from moe_plugin.routing.router import RequestedRoutes, Router
from moe_plugin_kernels import count_slots
from moe_plugin_kernels.gradient_chain import GradientChain

# Megatron's checkpoint key. No attribute has this name, or Megatron would update the bias a second time.
BIAS_KEY = "expert_bias"


class PluginRouter(Router):
    """Returns `(weights, experts)`: compact `[T,K]` for our dispatchers, dense `[T,N]` for Megatron's."""

    capacity: MapCapacity | None

    def __init__(
        self,
        *,
        options: MoEConfig,
        relay: PackingRelay | None,
        capacity: MapCapacity | None,
        config: TransformerConfig,
        pg_collection: ProcessGroupCollection,
        is_mtp_layer: bool = False,
        hash_moe_layer_threshold: int | None = None,
        **_: Any,
    ) -> None:
        groups = TokenGroups(pg_collection.tp_cp, pg_collection.tp_dp_cp)
        host = MegatronHost(config, groups, is_mtp_layer)
        super().__init__(options, host)
        self.host = host
        self.config, self.is_mtp_layer = config, is_mtp_layer
        vars(self)["capacity"] = capacity  # It is a child of the layer.
        self.tp_group, self.cp_group = pg_collection.tp, pg_collection.cp
        self.reader = MicrobatchReader(config, self.tp_group, self.cp_group, relay)
        self.frozen_expert_bias = False  # Megatron's own switch, which its fine-tuning tools set.
        self.ticket: Tensor | None = None  # The latest call's, since Megatron's stages pass on bare tensors.
        # From the layer's `route` to its `preprocess`: its input, and the alias to dispatch; see `GradientChain`.
        self.chained: list[Tensor] = []
        self.layer_number: int | None = None
        self.mtp_layer_number: int | None = None  # `HybridModel` sets it.
        self.is_hash_layer = False  # Megatron hands the token ids to a router that says so.
        self._hash_layers = option(config, "moe_num_hash_layers") or 0
        if hash_moe_layer_threshold is not None:  # `HybridModel` numbers its other layers too.
            self._hash_layers = hash_moe_layer_threshold
        self._packing: PackedSeqParams | None = None  # The running forward's.
        self._selection = own_selection(config)
        self.router_replay: Any = None  # Megatron's layer looks for this name.
        if self._selection == "quantile_balancing":
            add_stock_selection(self, config, pg_collection)
        elif config.moe_enable_routing_replay:
            self.router_replay = new_replay(is_mtp_layer)
        measured = any("-router-" in name for name in option(trainer_args(), "tensor_metrics") or ())
        self._metrics = TensorMetrics() if measured else None
        if option(trainer_args(), "moe_routing_trace_path"):
            join_routing_trace(PluginRouter)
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
        self.balancer.name = layer_name(self)
        if self.router_replay is not None:
            self.router_replay.layer_number = layer_number
        if layer_number <= self._hash_layers and not (self.is_mtp_layer or self.is_hash_layer):
            self.is_hash_layer = True
            self.balancer.configure(hash_vocab_size=self.config.hash_moe_vocab_size)
            self.register_buffer("tid2eid", round_robin(self.options, self.weight.device))
            if self._selection == "sinkhorn":
                self.balancer.configure(**hash_layer_beside_sinkhorn(self.options, self.config))
                self.follow_options()

    def forward(  # type: ignore[override]
        self,
        hidden: Tensor,
        padding_mask: Tensor | None = None,
        packed_seq_params: PackedSeqParams | None = None,
        input_ids: Tensor | None = None,
        **_: Any,
    ) -> tuple[Tensor, Tensor]:
        """`hidden [s,b,H]`; `padding_mask [s,b]` is True at padding; `input_ids [b,s]`."""
        if (jitter := self.config.moe_input_jitter_eps) is not None:
            hidden = hidden * torch.empty_like(hidden).uniform_(1 - jitter, 1 + jitter)
        padding = None if padding_mask is None else self.reader.padding(padding_mask, hidden, self.training)
        documents = self.reader.documents(self.options, hidden, packed_seq_params)
        self.host.note_forward(self, hidden.shape[0] * hidden.shape[1], padding is not None)
        if self._selection:
            refuse_unread_bias(self.options, self.config)
            self._packing = packed_seq_params
        if self._metrics is not None:
            self._metrics.note_tokens(hidden.shape[:2], padding)
        input_ids = None if input_ids is None else input_ids.T
        tokens = hidden.reshape(-1, hidden.shape[-1])
        chain = GradientChain(tokens) if self.chained and self.chained[0] is hidden else None
        routes = super().forward(tokens, padding, documents, input_ids=input_ids, chain=chain)
        if chain:
            self.chained[1] = chain.end().view_as(hidden)
        if self._replays and is_recording(self.router_replay):
            self.router_replay.record_indices(self._with_filler(routes.experts))
        if self.options.dispatcher == "megatron":
            weights, chosen = self._dense(routes, hidden.shape[:-1])
        else:
            self.ticket = routes.ticket
            weights, chosen = routes.weights.to(torch.promote_types(hidden.dtype, torch.float32)), routes.experts
        if self._metrics is not None:
            self._metrics.note_routes(self, chosen)
        return weights, chosen

    @property
    def _replays(self) -> bool:
        """As in stock, sinkhorn and the quantile estimators neither record nor replay."""
        return self.router_replay is not None and (self.is_hash_layer or not self._selection)

    def gate_logits(self, x: Tensor, chain: GradientChain | None = None) -> Tensor:
        return super().logits(x.double() if self.config.moe_router_dtype == "fp64" else x, chain)

    def logits(self, x: Tensor, chain: GradientChain | None = None) -> Tensor:
        """With the random values that Megatron's benchmark settings force on them."""
        gated = logits = self.gate_logits(x, chain)
        if self.config.moe_router_force_load_balancing:
            logits = moe_utils.apply_random_logits(logits)
        if (spread := option(self.config, "moe_router_force_biased")) is not None:
            logits = moe_utils.apply_biased_logits(logits, spread, self.layer_number)
        if self._metrics is not None:
            self._metrics.note_logits(self, gated, logits)
        return logits

    def given_experts(self, logits: Tensor, padding: Tensor | None, input_ids: Tensor | None) -> Tensor | None:
        config, top_k = self.config, self.options.top_k
        if self._replays and (experts := replayed_experts(self.router_replay, logits, top_k)) is not None:
            return experts
        if self.is_hash_layer:  # As in stock, forced logits override the table.
            forced = config.moe_router_force_load_balancing or config.moe_router_force_biased is not None
            return None if forced else super().given_experts(logits, padding, input_ids)
        if self._selection == "sinkhorn":  # In evaluation too, a bias that the checkpoint holds has no say.
            return select_by_sinkhorn(logits, top_k, padding) if self.training else logits.topk(top_k).indices
        if self._selection and padding is not None:
            raise ConfigError(
                "Megatron's quantile estimator would count padding. Ours does not: set "
                "moe_router_quantile_balancing_estimation_scope=global_batch, with the default number of bins."
            )
        return select_as_stock(self, logits, self._packing) if self._selection else None

    def _with_filler(self, experts: Tensor) -> Tensor:
        """Megatron's code expects K routes from every token, so padding gets some, evenly spread."""
        filler = torch.arange(experts.numel(), device=experts.device).view_as(experts) % self.options.num_experts
        return torch.where(experts < 0, filler, experts)

    def _dense(self, routes: RequestedRoutes, shape: torch.Size) -> tuple[Tensor, Tensor]:
        assert routes.ticket is not None
        config, experts = self.config, self._with_filler(routes.experts)
        weights = routes.weights.new_zeros(len(experts), config.num_moe_experts).scatter(1, experts, routes.weights)
        if self.capacity is not None:
            return self.capacity(routes, weights, torch.bool, shape)
        chosen = torch.zeros_like(weights, dtype=torch.bool).scatter_(1, experts, True)
        if config.moe_expert_capacity_factor is None:
            return weights, report_admission(routes.ticket, chosen, Admitted(shape))
        chosen &= routes.experts[:, :1] >= 0  # With a capacity they expect no such thing, and padding takes none of it.
        weights, kept = moe_utils.apply_router_token_dropping(
            weights,
            chosen,
            router_topk=config.moe_router_topk,
            capacity_factor=config.moe_expert_capacity_factor,
            drop_policy=config.moe_token_drop_policy,
            pad_to_capacity=config.moe_pad_expert_input_to_capacity,
        )
        return weights, report_admission(routes.ticket, kept, admitted_by_map(routes.experts, kept, shape))


def layer_name(router: Any) -> str:
    return f"{'mtp' if router.is_mtp_layer else 'layers'}.{router.layer_number - 1}"


def admitted_by_map(experts: Tensor, kept: Tensor, shape: torch.Size) -> Admitted:
    """What Megatron's own capacity did: `kept [T,N]` is its routing map, for the requested `experts [T,K]`."""
    lost = (experts >= 0) & ~kept.gather(1, experts.clamp(min=0))
    return Admitted(shape, count_slots(experts.where(lost, -1), kept.shape[1]), lost)


def _to_stock_keys(router: PluginRouter, state: dict[str, Any], prefix: str, _: Any) -> None:
    # Like stock, the checkpoint has a bias only if the job uses one. One that was loaded is never left out.
    bias = state.pop(f"{prefix}balancer.bias").detach()
    in_use = router.options.bias.in_use or router.config.moe_router_enable_expert_bias
    if (in_use and not router.is_hash_layer) or (not bias.is_meta and bias.any()):
        state[prefix + BIAS_KEY] = bias


def _from_stock_keys(router: PluginRouter, state: dict[str, Any], prefix: str, *_: Any) -> None:
    state[f"{prefix}balancer.bias"] = state.pop(prefix + BIAS_KEY, router.balancer.bias)

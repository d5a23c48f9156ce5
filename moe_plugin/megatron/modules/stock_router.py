"""Balancing, capacity and the monitor on Megatron's own router, which keeps its fusions and its checkpoint keys."""

import contextlib
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from moe_plugin.balancing.balancer import Phase
from moe_plugin.balancing.calls import Admitted
from moe_plugin.balancing.scopes import Documents
from moe_plugin.config import MoEConfig
from moe_plugin.errors import ConfigError
from moe_plugin.groups import TokenGroups
from moe_plugin.megatron.adoption.router import refuse_unread_bias
from moe_plugin.megatron.adoption.translate import is_sinkhorn, own_selection, selection_of
from moe_plugin.megatron.compat.patches import intercept_routing, noting_requests, turn_off_stock_balancing
from moe_plugin.megatron.compat.versions import mlp_chunks
from moe_plugin.megatron.modules.capacity import MapCapacity
from moe_plugin.megatron.modules.microbatch import MicrobatchReader
from moe_plugin.megatron.modules.router import admitted_by_map, layer_name
from moe_plugin.megatron.modules.tokens import PackingRelay
from moe_plugin.megatron.training.loop import MegatronHost
from moe_plugin.routing.attach import AttachedBalancer, balanced
from moe_plugin.routing.autograd import report_admission
from moe_plugin.routing.router import RequestedRoutes
from moe_plugin.routing.scores import Scores, score_function


class StockRouting:
    """Goes around a stock router's `routing`, and shows each call to `balancer`. What the router selects is unchanged.

    Args:
        capacity: applied to the routing map, if the dispatcher is Megatron's.
        compact: return weights and experts `[T,K]`, for our dispatchers.
    """

    def __init__(
        self,
        balancer: AttachedBalancer,
        relay: PackingRelay | None = None,
        capacity: MapCapacity | None = None,
        compact: bool = False,
    ) -> None:
        self.balancer, self._capacity, self._compact = balancer, capacity, compact
        self.router = cast(Any, balancer.attached_to)
        self.config = self.router.config
        self._reader = MicrobatchReader(self.config, self.router.tp_group, self.router.cp_group, relay)
        score = selection_of(self.config)["score"] if is_sinkhorn(self.config) else None
        self._score = score_function(score or self.config.moe_router_score_function)

    def __call__(
        self, routing: Callable[..., Any], logits: Tensor, padding_mask: Tensor | None = None, **keywords: Any
    ) -> tuple[Tensor, Tensor]:
        """`logits [s,b,N]`. Stock returns `probs [T,N]`, and a boolean map `[T,N]` or the experts `[T,K]`."""
        dropping = self.config.moe_expert_capacity_factor is not None
        noting: Any = noting_requests() if dropping else contextlib.nullcontext()
        with noting as requests:
            probs, routing_map = routing(logits, padding_mask=padding_mask, **keywords)
        balancer, router, shape = self.balancer, self.router, logits.shape[:2]
        ticket = balancer.begin(logits)
        if not (torch.is_grad_enabled() or balancer.phase is Phase.PREPASS or self._capacity or self._compact):
            return probs, routing_map
        self._require_bias_is_used()
        host: Any = balancer.host
        host.note_forward(router, shape.numel(), padding_mask is not None)
        flat = logits.flatten(0, -2)
        if balancer.watch_only or not balancer.options.loss_terms:
            flat = flat.detach()
        if dropping and not requests:
            raise ConfigError(
                f"{type(router).__name__} applies moe_expert_capacity_factor in its own way, which hides the routes "
                "that were requested; turn that off, or run this router without the plugin."
            )
        experts, weights = self._compacted(*(requests[0] if dropping else (probs, routing_map)))
        if padding_mask is not None:
            padding = self._padding(padding_mask, logits)[:, None]
            experts, weights = experts.masked_fill(padding, -1), weights.masked_fill(padding, 0)
            flat = flat.masked_fill(padding, 0)
        if not (self._capacity or self._compact):
            admitted = admitted_by_map(experts, routing_map, shape) if dropping else Admitted(shape)
            experts = report_admission(ticket, experts, admitted)
        seen = experts, Scores.of(flat, self._score), self._documents(logits, keywords.get("packed_seq_params"))
        if self._compact:
            router.ticket, weights = ticket, weights.to(torch.promote_types(weights.dtype, torch.float32))
            return balanced(balancer, ticket, weights, *seen, training=router.training), experts
        probs = balanced(balancer, ticket, probs, *seen, training=router.training, route_weights=weights)
        if self._capacity is None:
            return probs, routing_map
        return self._capacity(RequestedRoutes(experts, weights, ticket), probs, routing_map.dtype, shape)

    def _require_bias_is_used(self) -> None:
        """A callback can turn the bias on after the layer was built."""
        if self.balancer.watch_only:
            return
        refuse_unread_bias(self.balancer.options, self.config)
        ignored = self.router.expert_bias is None or self.config.moe_router_score_function == "softmax"
        if ignored and self.balancer.options.bias.in_use:
            raise ConfigError(
                "Megatron's router was built without a selection bias, and would ignore this one; give bias.rate to "
                'install, or take router="ours".'
            )

    def _compacted(self, probs: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        top_k = self.config.moe_router_topk
        experts = chosen.byte().topk(top_k).indices if chosen.dtype == torch.bool else chosen.long()
        is_dense = probs.shape[1] == self.config.num_moe_experts
        return experts, probs.gather(1, experts.clamp(min=0)) if is_dense else probs

    def _padding(self, mask: Tensor, logits: Tensor) -> Tensor:
        return self._reader.padding(mask, logits, self.router.training and not self.balancer.watch_only)

    def _documents(self, logits: Tensor, packing: Any) -> Documents | None:
        if not self.balancer.watch_only:
            return self._reader.documents(self.balancer.options, logits, packing)
        by_document = "instance" in self.balancer.options.loss_terms
        packing = None if mlp_chunks(self.config) > 1 else packing  # Its bounds are not the chunk's.
        return self._reader.layout.documents(logits, packing) if by_document else None


def token_groups(router: Any) -> TokenGroups:
    return TokenGroups(router.tp_cp_group, router.tp_dp_cp_group)


def balance_stock_router(
    router: Any, options: MoEConfig, relay: PackingRelay | None, capacity: MapCapacity | None, is_mtp_layer: bool
) -> None:
    """Our losses and bias update take the place of stock's. The balancer becomes the router's child `balancer`."""
    turn_off_stock_balancing(router, options.bias.in_use, keeps_selection=own_selection(router.config) is not None)
    host = MegatronHost(router.config, token_groups(router), is_mtp_layer)
    router.is_mtp_layer = is_mtp_layer  # 0.16's router is not told.
    router.balancer = AttachedBalancer(options, router, host, bias="expert_bias")
    intercept_routing(router, StockRouting(router.balancer, relay, capacity, options.dispatcher != "megatron"))


def number_stock_router(router: Any) -> None:
    """Once the router knows its layer, and with that whether it routes by a hash, which stock does not balance."""
    router.balancer.name = layer_name(router)
    if getattr(router, "is_hash_layer", False):
        router.balancer.configure(hash_vocab_size=len(router.tid2eid))

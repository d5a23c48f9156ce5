"""Counts a stock Megatron router's routes. Its parameters, outputs, gradients and checkpoint stay as they are."""

from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils
from torch import Tensor

from moe_plugin.balancing.calls import Admitted
from moe_plugin.config import Balance, MoEConfig
from moe_plugin.errors import ConfigError
from moe_plugin.groups import TokenGroups
from moe_plugin.megatron.adoption.review import warn_of_unreviewed
from moe_plugin.megatron.adoption.support import against_monitor
from moe_plugin.megatron.adoption.translate import SCOPES, balance_of, bias_of, shape_of, z_loss_of
from moe_plugin.megatron.compat.patches import intercept_routing, is_intercepted
from moe_plugin.megatron.modules.router import admitted_by_map
from moe_plugin.megatron.modules.tokens import TokenLayout
from moe_plugin.megatron.training.loop import MegatronHost
from moe_plugin.routing.attach import AttachedBalancer, balanced
from moe_plugin.routing.autograd import report_admission
from moe_plugin.routing.scores import Scores, score_function


def stock_options(config: TransformerConfig) -> MoEConfig:
    """What a monitor must know of a stock layer. Unlike `config_from_megatron`, it takes any kind of routing."""
    kinds = config.moe_router_load_balancing_type
    known = all(kind in (*SCOPES, "none") for kind in ([kinds] if isinstance(kinds, str) else kinds))
    return MoEConfig(
        **shape_of(config),
        normalize=False,
        merge="routed_unit_sum",
        z_loss_coeff=z_loss_of(config),
        balance=balance_of(config) if known else Balance(),
        bias=bias_of(config),
    )


class StockWatcher:
    """Shows a stock router's calls to a balancer outside the model. Megatron applies the losses and moves the bias."""

    def __init__(self, router: Any, options: MoEConfig) -> None:
        self.router, self.config = router, router.config
        if is_intercepted(router):
            raise ConfigError(f"Layer {router.layer_number} already has a monitor; close that one, or use it alone.")
        if obstacles := against_monitor(self.config, stock_router=True):
            raise ConfigError(f"The monitor cannot count under {obstacles[0]}; turn that off, or remove the monitor.")
        warn_of_unreviewed(self.config)
        host = _WatchingHost(self.config, TokenGroups(router.tp_cp_group, router.tp_dp_cp_group))
        self.balancer = AttachedBalancer(options, router, host, bias="expert_bias", watch_only=True)
        self._layout = TokenLayout.of(self.config, router.tp_group, router.cp_group)
        self._score = score_function(self.config.moe_router_score_function)

    def attach(self) -> None:
        intercept_routing(self.router, self._watch)

    def detach(self) -> None:
        intercept_routing(self.router, None)

    def _watch(
        self, routing: Any, logits: Tensor, padding_mask: Tensor | None = None, **keywords: Any
    ) -> tuple[Tensor, Tensor]:
        probs, kept = routing(logits, padding_mask=padding_mask, **keywords)
        ticket = self.balancer.begin(logits)
        if not torch.is_grad_enabled():
            return probs, kept
        flat, dropping = logits.detach().flatten(0, -2), self.config.moe_expert_capacity_factor is not None
        weights, chosen = self._requests(flat) if dropping else (probs.detach(), kept)
        top_k = self.config.moe_router_topk
        experts = chosen.byte().topk(top_k).indices if chosen.dtype == torch.bool else chosen.long()
        if weights.shape == flat.shape:
            weights = weights.gather(1, experts.clamp(min=0))
        if padding_mask is not None:
            padding = self._layout.padding(padding_mask, logits)[:, None]
            experts, weights = experts.masked_fill(padding, -1), weights.masked_fill(padding, 0)
            flat = flat.masked_fill(padding, 0)
        shape = logits.shape[:2]
        experts = report_admission(
            ticket, experts, admitted_by_map(experts, kept, shape) if dropping else Admitted(shape)
        )
        documents = None
        if "instance" in self.balancer.options.loss_terms:
            documents = self._layout.documents(logits, keywords.get("packed_seq_params"))
        seen = experts, Scores.of(flat, self._score), documents
        return balanced(self.balancer, ticket, probs, *seen, training=self.router.training, route_weights=weights), kept

    def _requests(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The router returns only what capacity kept. Its bias moves after the last backward, so this selects alike."""
        config = self.config
        return moe_utils.topk_routing_with_score_function(
            logits,
            config.moe_router_topk,
            use_pre_softmax=config.moe_router_pre_softmax,
            num_groups=config.moe_router_num_groups,
            group_topk=config.moe_router_group_topk,
            scaling_factor=config.moe_router_topk_scaling_factor,
            score_function=config.moe_router_score_function,
            expert_bias=self.router.expert_bias,
            fused=config.moe_router_fusion,
        )


class _WatchingHost(MegatronHost):
    """The monitor ends the steps of a balancer that only watches, and no gradient depends on the loss scale."""

    def loss_scale(self, step_scale: Tensor | None) -> float:
        return 1.0

    def before_training_forward(self, balancer: Any) -> None:
        pass

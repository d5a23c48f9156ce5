"""Counts a stock Megatron router's routes. Its parameters, outputs, gradients and checkpoint stay as they are."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils
from torch import Tensor

from moe_plugin.balancing.balancer import Balancer
from moe_plugin.config import Balance, MoEConfig
from moe_plugin.diagnostics.probe import Probe
from moe_plugin.errors import ConfigError
from moe_plugin.groups import TokenGroups
from moe_plugin.megatron.adoption.support import against_monitor
from moe_plugin.megatron.adoption.translate import SCOPES, balance_of, bias_of, shape_of, z_loss_of
from moe_plugin.megatron.compat.versions import has_contiguous_context
from moe_plugin.megatron.modules.router import lost_routes
from moe_plugin.megatron.modules.tokens import documents_of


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


class Shadow(Balancer):
    """Counts beside a stock router, outside the model. Megatron applies the losses and moves the bias."""

    _router: Any

    def __init__(self, router: Any, options: MoEConfig) -> None:
        config, groups = router.config, TokenGroups(router.tp_cp_group, router.tp_dp_cp_group)
        if isinstance(getattr(router.routing, "__self__", None), Shadow):
            raise ConfigError(f"Layer {router.layer_number} already has a monitor; close that one, or use it alone.")
        if obstacles := against_monitor(config, stock_router=True):
            raise ConfigError(f"The monitor cannot count under {obstacles[0]}; turn that off, or remove the monitor.")
        super().__init__(options, groups, lambda _: 1.0, config.calculate_per_token_loss)
        self._routing, self.config = router.routing, config
        vars(self)["_router"] = router  # Not a submodule.

    def attach(self) -> None:
        # No hook sees the logits, which pass from one of the router's methods to the next.
        self._router.routing = self._watch

    def detach(self) -> None:
        vars(self._router).pop("routing", None)

    def follow(self) -> None:
        """Take the router's device and its bias."""
        router = self._router
        self.to(router.weight.device)
        if router.expert_bias is not None:
            self.bias.copy_(router.expert_bias)

    def move_bias(self, requested: Tensor, skipped: Tensor | bool) -> None:
        self.follow()

    def _watch(self, logits: Tensor, padding_mask: Tensor | None = None, **keywords: Any) -> tuple[Tensor, Tensor]:
        probs, chosen = self._routing(logits, padding_mask=padding_mask, **keywords)
        if self._router.training and probs.requires_grad:
            seen = logits.detach(), probs.detach(), chosen, padding_mask, keywords.get("packed_seq_params")
            probs.register_hook(lambda _: self._count(*seen))
        return probs, chosen

    @torch.no_grad()
    def _count(self, logits: Tensor, probs: Tensor, chosen: Tensor, padding: Tensor | None, packing: Any) -> None:
        if not isinstance(probe := self.observer, Probe):
            return  # The monitor closed between this microbatch's forward and its backward.
        if not self.microbatches:
            self.follow()
        config, flat = self.config, logits.flatten(0, -2)
        dropping, kept = config.moe_expert_capacity_factor is not None, chosen
        if dropping:
            probs, chosen = self._requests(flat)
        experts = chosen.byte().topk(config.moe_router_topk).indices if chosen.dtype == torch.bool else chosen.long()
        flat = flat.to(torch.promote_types(flat.dtype, torch.float32))
        compact = probs.shape != flat.shape
        weights = (probs if compact else probs.gather(1, experts.clamp(min=0))).to(flat.dtype)
        if padding is not None:
            padding = padding.reshape(-1, 1)
            experts, weights = experts.masked_fill(padding, -1), weights.masked_fill(padding, 0)
            flat = flat.masked_fill(padding, 0)
        z = flat.logsumexp(1, keepdim=True).square() if "z" in self.coefficients else None
        self.count(self._scores(flat, experts), z, experts, self._documents(logits, packing), flat.dtype, weights)
        probe.count_admission(
            experts, weights, lost_routes(experts, kept) if dropping else None, logits.shape[:2], None
        )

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
            expert_bias=self._router.expert_bias,
            fused=config.moe_router_fusion,
        )

    def _scores(self, logits: Tensor, experts: Tensor) -> Tensor:
        function = self.config.moe_router_score_function
        if function in ("softmax", "sigmoid"):
            return (F.logsigmoid(logits) if function == "sigmoid" else logits).softmax(1)
        return moe_utils.compute_routing_scores_for_aux_loss(logits, experts.shape[1], function)[1]

    def _documents(self, logits: Tensor, packing: Any) -> Any:
        if "instance" not in self.coefficients:
            return None
        tensor, context = self._router.tp_group, self._router.cp_group
        runs, run = (tensor.size(), tensor.rank()) if self.config.sequence_parallel else (1, 0)
        if has_contiguous_context(self.config):
            return documents_of(logits, packing, context.rank() * runs + run, 1)
        return documents_of(logits, packing, run, context.size())

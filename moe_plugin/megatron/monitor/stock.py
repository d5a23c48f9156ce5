"""Counts a stock Megatron router's routes. Its parameters, outputs, gradients and checkpoint stay as they are."""

from typing import Any

from torch import Tensor

from moe_plugin.config import Balance, MoEConfig
from moe_plugin.errors import ConfigError
from moe_plugin.megatron.adoption.review import warn_of_unreviewed
from moe_plugin.megatron.adoption.translate import SCOPES, balance_of, bias_of, shape_of, z_loss_of
from moe_plugin.megatron.compat.patches import intercept_routing, is_intercepted
from moe_plugin.megatron.modules.stock_router import StockRouting, token_groups
from moe_plugin.megatron.training.loop import MegatronHost
from moe_plugin.routing.attach import AttachedBalancer


def stock_options(router: Any) -> MoEConfig:
    """What a monitor must know of a stock layer. Unlike `config_from_megatron`, it takes any kind of routing."""
    config = router.config
    kinds = config.moe_router_load_balancing_type
    known = all(kind in (*SCOPES, "none") for kind in ([kinds] if isinstance(kinds, str) else kinds))
    return MoEConfig(
        **shape_of(config),
        normalize=False,
        merge="routed_unit_sum",
        z_loss_coeff=z_loss_of(config),
        balance=balance_of(config) if known else Balance(),
        bias=bias_of(config),
        hash_vocab_size=len(router.tid2eid) if getattr(router, "is_hash_layer", False) else None,
    )


class StockWatcher:
    """Shows a stock router's calls to a balancer outside the model. Megatron applies the losses and moves the bias."""

    def __init__(self, router: Any, options: MoEConfig) -> None:
        self.router, config = router, router.config
        if is_intercepted(router):
            raise ConfigError(f"Layer {router.layer_number} already has a monitor; close that one, or use it alone.")
        warn_of_unreviewed(config)
        host = _WatchingHost(config, token_groups(router), getattr(router, "is_mtp_layer", False))
        self.balancer = AttachedBalancer(options, router, host, bias="expert_bias", watch_only=True)

    def attach(self) -> None:
        intercept_routing(self.router, StockRouting(self.balancer))

    def detach(self) -> None:
        intercept_routing(self.router, None)


class _WatchingHost(MegatronHost):
    """The monitor ends the steps of a balancer that only watches, and no gradient depends on the loss scale."""

    def loss_scale(self, step_scale: Tensor | None) -> float:
        return 1.0

    def before_training_forward(self, balancer: Any) -> None:
        pass

"""Megatron's quantile balancing beside our router: its own estimators, and the checkpoint keys of the pooled one."""

from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor, nn

from moe_plugin.megatron.compat.patches import widen_router_state

_CHILD = "stock_selection"


def add_stock_selection(router: nn.Module, config: TransformerConfig, groups: Any) -> None:
    """Give `router` a stock router without weights. Megatron finds its buffers and updates them at a step's end."""
    with torch.random.fork_rng([]):  # It draws weights on the CPU, and the model's others must stay the same.
        stock = TopKRouter(config, groups)
    del stock.weight, stock.bias
    router.add_module(_CHILD, stock)
    router.register_state_dict_post_hook(_to_stock_keys)
    router.register_load_state_dict_pre_hook(_from_stock_keys)


def select_as_stock(router: Any, logits: Tensor, packing: Any) -> Tensor:
    """`[T,N]` → `[T,K]` int64. In training, this also adds the microbatch to the estimate."""
    stock = getattr(router, _CHILD)
    stock.frozen_expert_bias = router.frozen_expert_bias
    widen_router_state(stock)
    return stock.quantile_balancing(logits.detach(), dense_output=True, packed_seq_params=packing)[1].long()


def _to_stock_keys(router: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for key in [key for key in state if key.startswith(f"{prefix}{_CHILD}.")]:
        state[prefix + key.rpartition(".")[2]] = state.pop(key)


def _from_stock_keys(router: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name in getattr(router, _CHILD).state_dict():
        if prefix + name in state:
            state[f"{prefix}{_CHILD}.{name}"] = state.pop(prefix + name)


def refresh_bin_bounds(router: Any, *_: Any) -> None:
    """Where our quantile controller stands in for Megatron's, checkpoints still hold what stock resumes from."""
    low, high = router.balancer.bias.detach().aminmax()
    router.register_buffer("qb_bin_bounds", torch.stack([low - 1, high + 1]))

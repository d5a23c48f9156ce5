"""Megatron's ways to select beside our router: sinkhorn, routing replay, and its quantile estimators."""

from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_utils import sinkhorn
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.moe.router_replay import RouterReplay, RouterReplayAction
from torch import Tensor, nn

from moe_plugin.errors import ConfigError
from moe_plugin.megatron.compat.patches import widen_router_state
from moe_plugin.megatron.compat.versions import accepts

_CHILD = "stock_selection"


def select_by_sinkhorn(logits: Tensor, top_k: int, padding: Tensor | None) -> Tensor:
    """`[T,N]` → `[T,K]` int64. Padding takes no part in the balance."""
    values = logits.detach().float()
    if padding is None:
        return sinkhorn(values).topk(top_k).indices
    if len(valid := values[~padding]):  # Megatron divides by their number, and a rank may hold only padding.
        values = values.index_put((~padding,), sinkhorn(valid))
    return values.topk(top_k).indices


def new_replay(is_mtp_layer: bool) -> RouterReplay:
    """Megatron lists each one as it is made, and drives them all through that list."""
    return RouterReplay(is_mtp_layer=is_mtp_layer) if accepts(RouterReplay, "is_mtp_layer") else RouterReplay()


def replayed_experts(replay: RouterReplay, logits: Tensor, top_k: int) -> Tensor | None:
    """`[T,K]` int64, if Megatron is replaying."""
    if replay.router_replay_action in (None, RouterReplayAction.RECORD):
        return None
    experts = replay.get_replay_topk(logits.detach(), top_k)[1]
    if experts.shape != (len(logits), top_k):
        raise ConfigError(
            f"The replayed routes are {tuple(experts.shape)}; give [tokens, top-k] = {len(logits), top_k}."
        )
    return experts.long().contiguous()


def is_recording(replay: RouterReplay) -> bool:
    return replay.router_replay_action is RouterReplayAction.RECORD


def add_stock_selection(router: nn.Module, config: TransformerConfig, groups: Any) -> None:
    """Give `router` a stock router without weights. Megatron finds its buffers and updates them at a step's end."""
    with torch.random.fork_rng([]):  # It draws weights on the CPU, and the model's others must stay the same.
        stock = TopKRouter(config, groups)
    del stock.weight, stock.bias
    router.add_module(_CHILD, stock)
    vars(router)["router_replay"] = stock.router_replay  # Megatron has listed it, and its estimators never use it.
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

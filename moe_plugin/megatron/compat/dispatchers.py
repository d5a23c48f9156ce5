"""Lets Megatron's dispatchers carry a token that has fewer than K routes. Read from the source of 0.16 and 0.21.

`allgather` and HybridEP follow the routing map as it is. The others need what is below.
"""

import copy
from typing import Any

from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import token_dispatcher

from moe_plugin.megatron.compat.versions import option


def accept_missing_routes(dispatcher: Any, factor: float) -> None:
    """Both take a capacity factor that is set as the sign that routes may be missing, and never read its value."""
    if isinstance(dispatcher, token_dispatcher.MoEAlltoAllTokenDispatcher):
        # It would permute T·K rows, whatever the map holds. The router must not see this copy, or it would drop too.
        dispatcher.config = copy.copy(dispatcher.config)
        dispatcher.config.moe_expert_capacity_factor = factor
    elif isinstance(manager := getattr(dispatcher, "_comm_manager", None), token_dispatcher._DeepepManager):
        # It takes each token's K largest weights for its routes, and would send those of zero weight.
        manager.capacity_factor = factor


def needs_indices(config: TransformerConfig) -> bool:
    """NCCL-EP too takes the K largest weights of a boolean map, and has no such switch. It skips an index of -1."""
    return config.moe_token_dispatcher_type == "flex" and option(config, "moe_flex_dispatcher_backend") == "ncclep"

"""Which of our dispatchers `auto` will take in a Megatron job, told before its ranks have met."""

from dataclasses import dataclass

import torch
from megatron.core.transformer import TransformerConfig

from moe_plugin import registry
from moe_plugin.config import MoEConfig
from moe_plugin.dispatch.capacity import Budget
from moe_plugin.dispatch.choice import choose_dispatcher
from moe_plugin.dispatch.protocol import DispatchSetup


@dataclass(frozen=True)
class _PlannedSetup(DispatchSetup):
    @property
    def ranks(self) -> int:
        return len(self.nodes)


def describe_dispatcher(options: MoEConfig, config: TransformerConfig) -> str:
    """It assumes that every node has as many GPUs as this one, and that ranks fill the nodes in order."""
    if options.dispatcher != "auto":
        return options.dispatcher
    ranks, gpus = config.expert_model_parallel_size, torch.cuda.device_count() if torch.cuda.is_available() else 0
    width = config.expert_tensor_parallel_size or config.tensor_model_parallel_size
    capacity, rows = options.capacity, None
    tokens = capacity.max_tokens and capacity.max_tokens * width
    if tokens and capacity.policy != "dropless":
        budget = Budget(capacity.factor, options.top_k * tokens, ranks, options.num_experts // ranks, fair=False)
        rows = registry.capacity_policies[capacity.policy](budget).rows
    nodes = tuple(rank * width // gpus if gpus else 0 for rank in range(ranks))
    setup = _PlannedSetup(None, options.num_experts, options.top_k, tokens, rows, "torch", nodes)
    apart, peers = (choose_dispatcher(setup, gpus > 0, access)[0] for access in (False, nodes[-1] == 0))
    return apart if apart == peers else f"{peers} if the GPUs can address each other's memory, or else {apart}"

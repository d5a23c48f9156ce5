"""The ranks that a token is sent to: each one once, however many of the token's routes it keeps."""

import math

import torch
from torch import Tensor

from moe_plugin.dispatch.placement import on_device
from moe_plugin.dispatch.protocol import DispatchSetup
from moe_plugin_kernels import SlotOrder, sort_slots


def distinct_ranks(ranks: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Each route's rank `[S,K]` → each row's ranks without repeats `[S,min(K,P)]`, and each rank's rows `[P]`.

    -1 stands for no rank, on both sides.
    """
    reached = ranks.new_zeros(ranks.shape[0], size + 1, dtype=torch.bool).scatter_(1, ranks.long() + 1, True)[:, 1:]
    distinct = torch.arange(size, dtype=torch.int32, device=ranks.device).where(reached, -1)
    if size > ranks.shape[1]:
        distinct = distinct.topk(ranks.shape[1]).values
    return distinct, reached.sum(0)


def local_slots(experts: Tensor, setup: DispatchSetup, rows: int) -> SlotOrder:
    """Sort the routes `[S,K]` of received tokens by local expert, leaving out those that belong to other ranks."""
    local = experts - setup.rank * setup.local_experts
    local = local.masked_fill((local < 0) | (local >= setup.local_experts), -1)
    return sort_slots(local, setup.local_experts, rows, backend=setup.backend)


def relay_table(nodes: tuple[int, ...], device: torch.device) -> Tensor:
    """`[source,destination]`: the rank on the destination's node that receives the source's tokens for that node.

    It has the same place in its node as the source, so all of a node's network cards are used.
    """
    node = on_device(nodes, device)
    together = node[:, None] == node
    place = together.tril(-1).sum(1)
    by_node = node.argsort(stable=True)
    return by_node[(node < node[:, None]).sum(1) + place[:, None] % together.sum(1)]


def reach(held: int, num_experts: int, top_k: int) -> float:
    """The share of tokens that select at least one of `held` experts, under uniform routing."""
    return 1 - math.prod(max(num_experts - held - k, 0) / (num_experts - k) for k in range(top_k))

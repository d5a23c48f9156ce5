"""Kept routes, and the sorted rows that they take at their owners, equal those of Olmo-core 3.0.0 itself."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from integration.core.parity import TOKENS, shard
from integration.ranks import run_ranks
from moe_plugin_kernels import gather_rows
from tests.core.reference import make_layer, randn, watch_admission

pytest.importorskip("olmo_core")


def compare():
    from olmo_core.nn.moe.v2.ep_no_sync_common import sync_tail_drop_allowed_splits_single_a2a
    from olmo_core.nn.moe.v2.ep_no_sync_rowwise_helpers import build_rowwise_route_maps

    rank, works = dist.get_rank(), []
    block = SimpleNamespace(ep_pg=dist.group.WORLD, ep_world_size=2, num_local_routed_experts=4, block_idx=0)
    layer = shard(make_layer(dispatcher="rowwise", capacity={"policy": "rank", "factor": 0.75, "max_tokens": TOKENS}))
    layer.experts.register_forward_pre_hook(lambda module, arguments: works.append(arguments[0]))
    seen = watch_admission(layer.transport)
    for seed in range(5):
        x = randn(2, TOKENS, 12, seed=seed)[rank]
        layer(x)
        experts = layer.router(x).experts
        allowed, _, _, keep = sync_tail_drop_allowed_splits_single_a2a(
            block, experts.flatten().bincount(minlength=8), rank_capacity=21, return_keep_matrix=True
        )
        owner, row = build_rowwise_route_maps(
            block, routing_map=experts, allowed_splits=allowed, keep_from_src_dest_local=keep
        )
        assert torch.equal(seen[-1].kept, keep.flatten(1))
        assert torch.equal(seen[-1].lost, row < 0)
        received = [torch.empty(21, 12) for _ in range(2)]
        dist.all_gather(received, gather_rows(works[-1].x.detach(), works[-1].slots, backend="torch"))
        assert torch.equal(torch.stack(received)[owner, row][row >= 0], x[:, None].expand(-1, 2, -1)[row >= 0])


def test_tail_drops_and_rowwise_places():
    run_ranks(2, compare)

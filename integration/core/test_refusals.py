"""What cannot work stops every rank with the cause."""

import socket
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from integration.core.parity import CAPACITIES, DISPATCHERS, TOKENS, case, check_step, shard
from integration.ranks import run_ranks
from moe_plugin import ConfigError, MoE
from moe_plugin.dispatch.choice import check_dispatcher
from tests.core.reference import make_layer, randn


def one_rank_too_long():
    x = randn(TOKENS + (dist.get_rank() == 1), 12)
    for dispatcher in DISPATCHERS:
        for capacity in (CAPACITIES["dropless"], CAPACITIES["rank/tail"]):
            with case(dispatcher, capacity), pytest.raises(ConfigError, match=r"capacity\.max_tokens; raise"):
                shard(make_layer(dispatcher=dispatcher, capacity=capacity))(x)
    for dispatcher in ("allgather", "rowwise"):
        with case(dispatcher), pytest.raises(ConfigError, match="unequal token counts"):
            shard(make_layer(dispatcher=dispatcher))(x)


def test_too_many_tokens_on_one_rank():
    run_ranks(4, one_rank_too_long, timeout=60)


def on_two_nodes():
    socket.gethostname = lambda: f"node{dist.get_rank()}"
    with pytest.raises(ConfigError, match="spans 2; set dispatcher=alltoall"):
        shard(make_layer(dispatcher="rowwise"))
    check_step(dispatcher="alltoall")


def test_rowwise_across_nodes():
    run_ranks(2, on_two_nodes)


def without_peer_access():
    gpus = {"is_available": True, "current_device": dist.get_rank(), "device_count": 2}
    answers = gpus | {"can_device_access_peer": dist.get_rank() == 0}
    with (
        mock.patch.multiple(torch.cuda, **{name: mock.Mock(return_value=value) for name, value in answers.items()}),
        pytest.raises(ConfigError, match="address each other's memory"),
    ):
        check_dispatcher("rowwise", dist.group.WORLD)


def test_rowwise_where_one_gpu_cannot_reach_another():
    run_ranks(2, without_peer_access)


def impossible_layouts():
    with pytest.raises(ConfigError, match="multiple of the 2 expert ranks"):
        MoE(make_layer(num_experts=7).config, expert_group=dist.group.WORLD)
    with pytest.raises(ConfigError, match="dispatcher=local"):
        shard(make_layer(dispatcher="local"))
    with pytest.raises(ConfigError, match="mix up the experts of different ranks"):
        DistributedDataParallel(shard(make_layer()))(randn(TOKENS, 12))


def test_impossible_layouts():
    run_ranks(2, impossible_layouts)

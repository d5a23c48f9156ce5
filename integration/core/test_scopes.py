"""Every scope, and the bias, when a step's tokens lie on several ranks."""

import itertools
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from integration.core.parity import case, shard
from integration.ranks import run_ranks
from moe_plugin import MoE, Step
from moe_plugin.balancing.host import Host
from moe_plugin.balancing.scopes import Documents
from moe_plugin.groups import TokenGroups
from tests import oracle
from tests.compare import assert_close
from tests.core.reference import BIAS, make_layer
from tests.core.window import LENGTH, SEQUENCES, Window


def balanced_layer(scope):
    return make_layer(balance={"scope": scope, "coeff": 0.3}, z_loss_coeff=0.01, bias={"rate": 0.05})


def under_ddp():
    rank, world = dist.get_rank(), dist.get_world_size()
    for scope in oracle.SCOPES:
        layer, bias = balanced_layer(scope), torch.zeros(8)
        model, step = DistributedDataParallel(layer), Step(layer)
        for microbatches in (1, 2, 4):
            with case(scope, microbatches):
                window = Window(world, microbatches, seed=microbatches)
                gradient, losses, requested = window.expected(layer, {scope: 0.3, "z": 0.01})
                layer.zero_grad()
                window.drive(step, model, rank)
                report, bias = step.end()[""], oracle.bias_update(bias, requested, 0.05)
                assert_close(layer.router.weight.grad, gradient, name="router")
                assert_close(layer.get_buffer(BIAS), bias, name="bias")
                assert torch.equal(report.requested, requested)
                if scope in ("synchronized", "online_global", "exact_global"):  # They have no empty balance batch.
                    assert_close(report.losses[scope], losses[scope], name="logged loss")


@pytest.mark.parametrize("world", [2, 4])
def test_ddp_with_accumulation(world):
    run_ranks(world, under_ddp)


@dataclass
class Sharded(Host):
    groups: TokenGroups = None
    per_token_loss: bool = False

    def loss_scale(self, step_scale):
        """In per-token mode the loop neither averages over microbatches nor over replicas."""
        return 1.0 if self.per_token_loss else step_scale


def over_shards():
    replica, part = divmod(dist.get_rank(), 2)
    groups = TokenGroups(dist.new_subgroups(2)[0], dist.group.WORLD)
    window = Window(replicas=2, microbatches=2, shards=2)

    def forward(router, index):
        x, padding, numbers = (
            tensor[replica, index].chunk(2, 1)[part].flatten(0, 1)
            for tensor in (window.x, window.padding, window.numbers)
        )
        return router(x, padding, Documents(numbers, SEQUENCES * LENGTH + 1)).weights

    for scope, loss_tokens in itertools.product(oracle.SCOPES, (None, 37)):
        with case(scope, loss_tokens):
            layer = balanced_layer(scope)
            layer.router.balancer.host = Sharded(groups, per_token_loss=loss_tokens is not None)
            step = Step(layer)
            step.begin(2)
            with step.prepass():
                for index in range(2):
                    forward(layer.router, index)
            for index in range(2):
                (0 * forward(layer.router, index).sum()).backward()
            dist.all_reduce(layer.router.weight.grad)
            gradient, _, requested = window.expected(layer, {scope: 0.3, "z": 0.01}, loss_tokens)
            assert_close(layer.router.weight.grad / (loss_tokens or 2), gradient)
            assert torch.equal(step.end()[""].requested, requested)


def test_sequences_split_over_ranks_with_and_without_per_token_loss():
    run_ranks(4, over_shards)


def with_sharded_experts():
    window = Window(replicas=2, microbatches=2)
    whole = make_layer(balance={"scope": "exact_global", "coeff": 1}, bias={"rate": 0.05})
    gradient, _, requested = window.expected(whole, {"exact_global": 1})
    layer = shard(whole)
    step = Step(layer)
    window.drive(step, layer, dist.get_rank())
    step.end()
    dist.all_reduce(layer.router.weight.grad)
    assert_close(layer.router.weight.grad / 2, gradient)
    assert_close(layer.get_buffer(BIAS), oracle.bias_update(torch.zeros(8), requested, 0.05))

    torch.manual_seed(0)
    together = MoE(whole.config)
    torch.manual_seed(0)
    apart = MoE(whole.config, expert_group=dist.group.WORLD)
    assert all(map(torch.equal, apart.parameters(), shard(together).parameters()))


def test_neither_balancing_nor_initial_weights_depend_on_expert_sharding():
    run_ranks(2, with_sharded_experts)

"""On two ranks: a third party's experts in Megatron, sharded initialisation, and one choice of kernels for all."""

import os

import pytest
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

import tests.core.third_party_experts  # noqa: F401
from integration.megatron.models import HIDDEN, megatron_config, moe_layer, seed, start
from integration.ranks import run_ranks
from moe_plugin import MoE, MoEConfig
from moe_plugin.backend import choose_kernels
from moe_plugin.groups import gathered, gathered_objects
from moe_plugin.megatron import config_from_megatron
from moe_plugin_kernels import table
from moe_plugin_kernels.candidates import PRODUCTS, Shape
from tests.compare import relative_error


def linear_layer(number, dispatcher="auto"):
    config = megatron_config(moe_shared_expert_intermediate_size=None)
    seed(number)
    return moe_layer(config, config_from_megatron(config, experts="linear", dispatcher=dispatcher))


def registered_error(dispatcher):
    layer, world = linear_layer(0, dispatcher), dist.group.WORLD
    own = layer.experts.registered.weight
    xs = torch.randn(2, 7, HIDDEN, generator=torch.Generator().manual_seed(1))
    y = layer(xs[dist.get_rank(), :, None])[0][:, 0]
    y.square().sum().backward()
    whole = gathered(own.detach(), world).double().requires_grad_()
    top = (xs.double() @ layer.router.weight.detach().double().T).topk(layer.options.top_k)
    expected = torch.einsum("rtk,rtkoh,rth->rto", top.values.softmax(-1), whole[top.indices], xs.double())
    expected.square().sum().backward()
    return max(relative_error(y, expected[dist.get_rank()]), relative_error(gathered(own.grad, world), whole.grad))


def reloaded_on_one_expert_rank(folder):
    saved = linear_layer(0)
    whole = gathered(saved.experts.registered.weight.detach(), dist.group.WORLD)
    dist_checkpointing.save(saved.experts.sharded_state_dict("experts."), folder)
    start(expert=1)
    layer = linear_layer(1)
    state = dist_checkpointing.load(layer.experts.sharded_state_dict("experts."), folder)
    return len(whole.unique(dim=0)) == len(whole) and torch.equal(state["experts.registered.weight"], whole)


def sharded_init_equals_whole(axis):
    def weights(shard):
        with torch.device("meta"):
            layer = MoE(MoEConfig(12, 6, 5, 2, 6))
        if shard:
            fully_shard(layer, mesh=init_device_mesh("cpu", (2,)), shard_placement_fn=lambda weight: Shard(axis))
        layer.to_empty(device="cpu")
        torch.manual_seed(0)
        layer.reset_parameters()
        return [weight.full_tensor() if shard else weight for weight in layer.parameters()]

    return all(map(torch.equal, weights(True), weights(False)))


def choices_from_different_tables(folder):
    shape, cpu = Shape(8, 8, 2, dtype="float32"), torch.device("cpu")
    os.environ["XDG_CACHE_HOME"] = f"{folder}/node{dist.get_rank()}"
    if dist.get_rank() == 1:
        table.store(shape, cpu, table.Entry(dict.fromkeys(PRODUCTS, "grouped_mm"), {}, 1))
    return gathered_objects(choose_kernels(MoEConfig(8, 8, 2, 2), shape, cpu)[0], dist.group.WORLD)


def everything(folder):
    start(expert=2)
    found = {dispatcher: registered_error(dispatcher) for dispatcher in ("auto", "megatron")}
    found["reloaded"] = reloaded_on_one_expert_rank(f"{folder}/checkpoint")
    found |= {f"axis {axis}": sharded_init_equals_whole(axis) for axis in (0, 1)}
    return found | {"choices": choices_from_different_tables(folder)}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    (folder / "checkpoint").mkdir()
    return run_ranks(2, everything, str(folder))


@pytest.mark.parametrize("dispatcher", ["auto", "megatron"])
def test_a_registered_module_runs_in_megatron(ranks, dispatcher):
    assert all(rank[dispatcher] < 1e-5 for rank in ranks)


def test_its_experts_all_differ_and_load_under_another_layout(ranks):
    assert all(rank["reloaded"] for rank in ranks)


@pytest.mark.parametrize("axis", [0, 1])
def test_sharded_weights_are_initialised_as_whole_ones(ranks, axis):
    assert all(rank[f"axis {axis}"] for rank in ranks)


def test_ranks_with_different_tables_take_the_same_kernels(ranks):
    first, second = ranks[0]["choices"]
    assert first == second

"""Our balancing on Megatron's own router, and our capacity before Megatron's own dispatchers, against the oracle."""

from unittest import mock

import pytest
import torch
from megatron.core.transformer.moe import token_dispatcher
from megatron.core.transformer.moe.router import TopKRouter

from integration.cases import case_name, faults_fixture
from integration.megatron import further_settings
from integration.megatron.models import EXPERTS, HIDDEN, LENGTH, TOP_K, megatron_config, moe_layer, seed, start
from integration.megatron.parity import RECOMPUTE, STOCK_SIGMOID, Trial, balanced, capacity, plugin_config
from integration.megatron.training import make_batch
from moe_plugin import ConfigError, Step
from moe_plugin.megatron import config_from_megatron
from tests.compare import assert_close
from tests.oracle import SCOPES

STOCK_PARTS = {"dispatcher": "megatron", "experts": "megatron"}
# Stock's own losses and bias update are on, so any of them that still ran would show.
STOCK_BALANCING = {"moe_aux_loss_coeff": 0.4, "moe_z_loss_coeff": 0.3, "moe_router_enable_expert_bias": True}


def every_scope(parts, padded, recompute):
    start(tensor=2 if padded else 1, expert=2, expert_tensor=1)
    parts, theirs = (STOCK_PARTS, STOCK_BALANCING) if parts == "stock" else ({}, {})
    options = plugin_config(score="sigmoid", balance=balanced(*SCOPES), z_loss_coeff=0.05, bias={"rate": 0.01}, **parts)
    trial = Trial(options, False, router="megatron", **STOCK_SIGMOID, **theirs, **RECOMPUTE[recompute])
    assert {type(router) for router in trial.routers.values()} == {TopKRouter}
    for number in range(2):
        trial.check_step(make_batch(2, padded, seed=number))


def capacity_before(dispatcher, router, policy, expert_tensor):
    start(tensor=expert_tensor, expert=2 // expert_tensor)
    padded = dispatcher == "allgather"
    options = plugin_config(
        score="sigmoid", balance=balanced("local"), capacity=capacity(policy, padded), **STOCK_PARTS
    )
    settings = STOCK_SIGMOID | {"moe_token_dispatcher_type": dispatcher, "moe_router_enable_expert_bias": True}
    Trial(options, False, router=router, **settings).check_step(make_batch(2, padded))


def flex_is_told_only_the_kept_routes(backend):
    """The libraries that move the rows need GPUs. This runs Megatron's code up to its call of them."""
    start(expert=2)
    config = megatron_config(moe_token_dispatcher_type="flex", moe_flex_dispatcher_backend=backend)
    options = config_from_megatron(config, capacity=capacity("rank"), experts="megatron")
    libraries = dict.fromkeys(("fused_dispatch", "hybrid_ep_dispatch", "set_deepep_num_sms"), lambda *_: None)
    with mock.patch.multiple(token_dispatcher, **libraries):
        layer = moe_layer(config, options, router="megatron")
    kept = []
    layer.capacity.admission.register_forward_hook(lambda _, __, routes: kept.append(routes.experts))
    x = torch.randn(LENGTH, 2, HIDDEN)
    layer.preprocess(x, *layer.route(x))
    manager, expected = layer.token_dispatcher._comm_manager, [set(row) - {-1} for row in kept[0].tolist()]
    if backend == "deepep":
        sent = [set(row) - {-1} for row in manager.token_indices.tolist()]
    else:
        sent = [set(row.nonzero().flatten().tolist()) for row in manager.routing_map]
    assert sent == expected
    dropped = torch.tensor(sum(TOP_K - len(row) for row in sent))
    torch.distributed.all_reduce(dropped)
    assert dropped > 0


def sinkhorn_keeps_stocks_mathematics():
    start(expert=2)
    config = megatron_config(moe_router_load_balancing_type="sinkhorn", moe_z_loss_coeff=0.1)
    stock, ours = moe_layer(config), moe_layer(config, config_from_megatron(config, experts="megatron"), "megatron")
    ours.load_state_dict(stock.state_dict())
    seed(torch.distributed.get_rank())
    x, step = torch.randn(LENGTH, 2, HIDDEN), Step(ours)
    step.begin()
    for layer in (stock, ours):
        layer(x)[0].square().mean().backward()
    (report,) = step.end().values()
    assert type(ours.router) is TopKRouter and report.requested.sum() == 2 * 2 * LENGTH * TOP_K
    for (name, mine), theirs in zip(ours.named_parameters(), stock.parameters(), strict=True):
        assert_close(mine.grad, theirs.grad, name=name)


def either_router_loads_what_the_other_saved():
    start()
    config = megatron_config(**STOCK_SIGMOID)
    options = plugin_config(score="sigmoid", bias={"rate": 0.01}, **STOCK_PARTS)
    ours, stock, again = (moe_layer(config, options, router=router) for router in ("ours", "megatron", "ours"))
    ours.router.balancer.bias.copy_(torch.linspace(-1, 1, EXPERTS))
    stock.load_state_dict(ours.state_dict())
    again.load_state_dict(stock.state_dict())
    assert stock.sharded_state_dict().keys() == ours.sharded_state_dict().keys()
    x = torch.randn(LENGTH, 2, HIDDEN)
    with torch.no_grad():
        for layer in (stock, again):
            assert_close(layer(x)[0], ours(x)[0])


def a_bias_that_the_router_would_ignore_is_refused():
    start()
    config = megatron_config()
    layer = moe_layer(config, config_from_megatron(config), router="megatron")
    Step(layer).configure(bias={"rate": 0.01})
    with pytest.raises(ConfigError, match="built without a selection bias"):
        layer(torch.randn(LENGTH, 2, HIDDEN))


CASES = [
    (a_bias_that_the_router_would_ignore_is_refused,),
    (every_scope, "stock", False, "moe"),
    (every_scope, "ours", False, "uniform"),
    (capacity_before, "alltoall", "megatron", "rank", 1),
    (capacity_before, "alltoall", "ours", "expert", 2),
    (flex_is_told_only_the_kept_routes, "deepep"),
    (flex_is_told_only_the_kept_routes, "hybridep"),
    (sinkhorn_keeps_stocks_mathematics,),
    (either_router_loads_what_the_other_saved,),
    (every_scope, "ours", True, "none"),
    (every_scope, "stock", True, "none"),
    (capacity_before, "allgather", "ours", "rank", 1),
    *further_settings.CASES,
]

faults = faults_fixture(2, CASES)


@pytest.mark.parametrize("case", CASES, ids=case_name)
def test_on_two_ranks(faults, case):
    assert faults[case] is None, faults[case]

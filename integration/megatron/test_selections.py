"""Hash layers and Megatron's quantile estimators follow stock over several steps, on our router and on Megatron's."""

import tempfile

import pytest
import torch
import torch.distributed as dist
from megatron.core.distributed import finalize_model_grads
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler

from integration.cases import case_name, faults_fixture
from integration.megatron.models import (
    EXPERTS,
    HIDDEN,
    LENGTH,
    TOP_K,
    VOCABULARY,
    gradients_by_stock_name,
    megatron_config,
    moe_layer,
    seed,
    start,
)
from integration.megatron.training import distributed
from moe_plugin import ConfigError, Scales, Step
from moe_plugin.diagnostics import read_routing
from moe_plugin.megatron import config_from_megatron
from moe_plugin.megatron.adoption.choice import adopt
from moe_plugin.megatron.monitor.monitor import MegatronMonitor
from tests.compare import assert_close

pytestmark = pytest.mark.skipif(not hasattr(TransformerConfig, "moe_num_hash_layers"), reason="needs Megatron 0.21")

QUANTILE = {"moe_router_load_balancing_type": "quantile_balancing", "moe_router_score_function": "sigmoid"}
POOLED = QUANTILE | {"moe_router_quantile_balancing_estimation_scope": "global_batch"}
CAPACITY, FORCED = {"moe_expert_capacity_factor": 0.75}, {"moe_router_force_biased": 0.5}
HASH_AND_SINKHORN = {"moe_num_hash_layers": 1, "hash_moe_vocab_size": VOCABULARY}
HASH_AND_SINKHORN |= {"moe_router_load_balancing_type": "sinkhorn"}
SELECTIONS = {
    "hash": {"moe_num_hash_layers": 1, "hash_moe_vocab_size": VOCABULARY, "moe_aux_loss_coeff": 1.0}
    | {"moe_router_score_function": "sqrtsoftplus", "moe_router_enable_expert_bias": True},
    "hash under a capacity": {"moe_num_hash_layers": 1, "hash_moe_vocab_size": VOCABULARY} | CAPACITY,
    "hash under forced logits": {"moe_num_hash_layers": 1, "hash_moe_vocab_size": VOCABULARY} | FORCED,
    "by microbatch": QUANTILE | {"moe_router_quantile_balancing_ema": 0.3},
    "pooled": POOLED,
    "pooled in fewer bins": POOLED | {"moe_router_qb_num_bins": 50},
    "pooled and latent": POOLED | {"moe_latent_size": 8, "moe_use_norm_before_up_proj": True},
}


def one_step(layer, wrapped, number, step=None):
    """Two microbatches, and then the end of Megatron's step. The weights stay as they are."""
    seed(10 * number + dist.get_rank())
    wrapped.zero_grad_buffer()
    MoEAuxLossAutoScaler.set_loss_scale(torch.tensor(0.5))
    if step:
        step.begin(2)
    for x, ids in zip(torch.randn(2, LENGTH, 3, HIDDEN) + 0.5, torch.randint(VOCABULARY, (2, 3, LENGTH)), strict=True):
        layer(x, input_ids=ids)[0].square().mean().backward()
    finalize_model_grads([wrapped])
    if step:
        (report,) = step.end().values()
        assert report.requested.sum() == 2 * 2 * 3 * LENGTH * TOP_K
    state = {name: value for name, value in layer.state_dict().items() if "_extra_state" not in name}
    return state | {f"gradient of {name}": value for name, value in gradients_by_stock_name(layer).items()}


def follows_stock(name, router):
    start(expert=2)
    config = megatron_config(**SELECTIONS[name], moe_z_loss_coeff=0.1)
    capped = "capacity" in name
    assert list(adopt(config).held_back) == ["dispatcher"] * capped
    stock, ours = moe_layer(config), moe_layer(config, config_from_megatron(config), router)
    assert type(ours.router).__name__ == {"ours": "PluginRouter", "megatron": "TopKRouter"}[router]
    assert (type(ours.experts).__name__, ours.transport is None) == ("PluginSequentialMLP", capped)
    if "hash" in name:
        assert ours.router.tid2eid.equal(stock.router.tid2eid)
        stock.router.tid2eid.copy_(torch.rand(VOCABULARY, EXPERTS).topk(TOP_K).indices)
    ours.load_state_dict(stock.state_dict())
    assert ours.sharded_state_dict().keys() == stock.sharded_state_dict().keys()
    wrapped = [distributed([layer])[0] for layer in (stock, ours)]
    for number in range(3):
        expected, actual = one_step(stock, wrapped[0], number), one_step(ours, wrapped[1], number, Step(ours))
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_close(actual[key].double(), expected[key].double(), name=f"{key} in step {number}")
    assert "hash" in name or expected["router.qb_beta" if name == "by microbatch" else "router.expert_bias"].any()
    stock.load_state_dict(ours.state_dict())


def hash_layers_keep_their_weights_beside_sinkhorn(top_k):
    start(expert=2)
    config = megatron_config(**HASH_AND_SINKHORN, moe_router_topk=top_k, moe_router_topk_scaling_factor=2.0)
    stock, ours = moe_layer(config), moe_layer(config, config_from_megatron(config))
    assert_same_output(ours, stock)
    assert type(ours.router).__name__ == ("PluginRouter" if top_k > 1 else "TopKRouter")
    assert list(adopt(config).held_back) == ["router"] * (top_k == 1)


def a_chosen_score_and_merge_reach_hash_layers_beside_sinkhorn():
    start(expert=2)
    config = megatron_config(**HASH_AND_SINKHORN, moe_router_topk_scaling_factor=2.0)
    ours = moe_layer(config, config_from_megatron(config, score="sigmoid", normalize=True, merge=Scales(3.0)))
    chosen = {"moe_router_score_function": "sigmoid", "moe_router_topk_scaling_factor": 3.0}
    assert_same_output(ours, moe_layer(megatron_config(**HASH_AND_SINKHORN, **chosen)))


def assert_same_output(ours, stock):
    ours.load_state_dict(stock.state_dict())
    x, ids = torch.randn(LENGTH, 3, HIDDEN), torch.randint(VOCABULARY, (3, LENGTH))
    assert_close(ours(x, input_ids=ids)[0], stock(x, input_ids=ids)[0])


def only_the_pooled_estimator_takes_padding(router):
    start(expert=2)
    x, padding = torch.randn(LENGTH, 2, HIDDEN), torch.arange(LENGTH) >= torch.tensor([[LENGTH], [5]])
    config = megatron_config(**POOLED)
    step = Step(layer := moe_layer(config, config_from_megatron(config), router))
    step.begin()
    layer(x, padding_mask=padding)[0].sum().backward()
    assert next(iter(step.end().values())).requested.sum() == 2 * (LENGTH + 5) * TOP_K
    assert layer.state_dict()["router.expert_bias"].any()
    config = megatron_config(**QUANTILE)
    with pytest.raises((ConfigError, AssertionError), match="padding"):
        moe_layer(config, config_from_megatron(config), router)(x, padding_mask=padding)


def the_monitor_knows_a_hash_layer(router):
    start(expert=2)
    config = megatron_config(**SELECTIONS["hash"])
    layer = moe_layer(config, config_from_megatron(config), router) if router else moe_layer(config)
    with tempfile.TemporaryDirectory() as folder:
        monitor = MegatronMonitor(folder, every=1)
        monitor.attach(layer)
        one_step(layer, distributed([layer])[0], 0, router and Step(layer))
        interval = monitor.end_step(1)
        if dist.get_rank() == 0:
            assert read_routing(folder).layers[0].hashed
    assert interval["requested"].sum() == 2 * 2 * 3 * LENGTH * TOP_K
    assert (interval["weighted_losses"] > 0).sum() == 0  # Stock too leaves out this job's balance loss here.


ROUTERS = ("ours", "megatron")
CASES = [(follows_stock, name, router) for name in SELECTIONS for router in ROUTERS]
CASES += [(only_the_pooled_estimator_takes_padding, router) for router in ROUTERS]
CASES += [(hash_layers_keep_their_weights_beside_sinkhorn, top_k) for top_k in (1, 2)]
CASES += [(a_chosen_score_and_merge_reach_hash_layers_beside_sinkhorn,)]
CASES += [(the_monitor_knows_a_hash_layer, router) for router in (*ROUTERS, None)]

faults = faults_fixture(2, CASES)


@pytest.mark.parametrize("case", CASES, ids=case_name)
def test_on_two_ranks(faults, case):
    assert faults[case] is None, faults[case]

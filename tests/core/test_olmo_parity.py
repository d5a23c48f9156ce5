"""Results equal those of Olmo-core 3.0.0 itself."""

from types import SimpleNamespace

import pytest
import torch

from moe_plugin import Step
from moe_plugin.dispatch.capacity import Budget
from tests.compare import assert_close
from tests.core.reference import BIAS, make_layer, randn

pytest.importorskip("olmo_core")

from olmo_core.nn.moe.v2 import ep_no_sync_buffers, router


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
@pytest.mark.parametrize(("scope", "granularity"), [("local", "local_batch"), ("instance", "instance")])
def test_routes_weights_losses_and_the_bias(scope, granularity, score):
    layer = make_layer(
        score=score, top_k=3, balance={"scope": scope, "coeff": 0.3}, z_loss_coeff=0.01, bias={"rate": 0.05}
    )
    theirs = router.MoERouterV2(
        d_model=12,
        num_experts=8,
        top_k=3,
        normalize_expert_weights=1.0,
        restore_weight_scale=True,
        lb_loss_weight=0.3,
        lb_loss_granularity=router.MoELoadBalancingLossGranularity(granularity),
        z_loss_weight=0.01,
        gating_function=router.MoERouterGatingFunction(score),
        bias_gamma=0.05,
    )
    theirs.weight.data = layer.router.weight.data.flatten().clone()
    step = Step(layer)
    for seed in range(3):
        x = randn(2, 17, 12, seed=seed)
        layer.zero_grad()
        theirs.zero_grad()
        weights, experts, _, statistics = theirs(x, False)
        theirs.compute_aux_loss(*statistics).backward()
        step.begin()
        ours = layer.router(x.flatten(0, 1))
        (0 * layer(x).sum()).backward()
        step.end()
        theirs.post_batch()
        assert torch.equal(ours.experts, experts.flatten(0, 1))
        assert_close(ours.weights, weights.flatten(0, 1))
        assert_close(layer.router.weight.grad.flatten(), theirs.weight.grad)
        assert_close(layer.get_buffer(BIAS), theirs.score_bias)


@pytest.mark.parametrize("factor", [0.01, 0.5, 1.25, 1.3])
def test_the_rank_budget(factor):
    block = SimpleNamespace(ep=SimpleNamespace(capacity_factor=factor))
    assert Budget(factor, 51, 4, 2, False).rows() == ep_no_sync_buffers.compute_ep_no_sync_rank_capacity(block, 51)

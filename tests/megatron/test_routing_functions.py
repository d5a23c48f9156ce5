"""Our routing and losses against Megatron's own functions."""

import pytest
import torch
from megatron.core.transformer.moe import moe_utils

from moe_plugin import MoE, MoEConfig, Step, balance_loss, route
from tests.compare import assert_close

T, N, K = 50, 12, 4


def assert_same(actual, expected, logits):
    upstream = torch.randn_like(expected)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(value, logits, upstream)[0] for value in (actual, expected)))


@pytest.fixture
def logits():
    torch.manual_seed(0)
    return (2 * torch.randn(T, N)).requires_grad_()


@pytest.mark.parametrize("groups", [None, (4, 2), (3, 1), (6, 3)])
@pytest.mark.parametrize(
    ("score", "biased"), [("softmax", False), ("topk_softmax", False), ("sigmoid", False), ("sigmoid", True)]
)
def test_routes_equal_megatrons(logits, score, biased, groups):
    bias = 0.3 * torch.randn(N) if biased else None
    function = "sigmoid" if score == "sigmoid" else "softmax"
    weights, chosen = moe_utils.topk_routing_with_score_function(
        logits, K, score == "softmax", *groups or (None, None), score_function=function, expert_bias=bias
    )
    num_groups, group_top_k = groups or (1, 1)
    routes = route(logits, K, score, bias, num_groups=num_groups, group_top_k=group_top_k)
    assert chosen.gather(1, routes.experts).all()
    ours = routes.affinities if score == "softmax" else routes.probs  # Megatron's pre-softmax does not normalise.
    assert_same(torch.zeros(T, N).scatter(1, routes.experts, ours), weights, logits)


@pytest.mark.parametrize("score", ["softmax", "topk_softmax", "sigmoid"])
def test_the_balance_loss_equals_megatrons(logits, score):
    chosen, scores = moe_utils.compute_routing_scores_for_aux_loss(logits, K, score.removeprefix("topk_"))
    routes = route(logits, K, score)
    theirs = moe_utils.switch_load_balancing_loss_func(scores, chosen.sum(0), T, K, N, 1.0)
    assert_same(balance_loss(routes.scores, routes.experts), theirs, logits)


def test_the_z_loss_equals_megatrons(logits):
    layer, padding = MoE(MoEConfig(N, 4, N, K, z_loss_coeff=0.1)), torch.arange(T) % 7 == 0
    layer.router.weight.data = torch.eye(N)
    step = Step(layer)
    step.begin()
    (0 * layer(logits, padding_mask=padding).sum()).backward()
    (report,) = step.end().values()
    theirs = moe_utils.z_loss_func(logits, 0.1, padding)
    assert_close(0.1 * report.losses["z"], theirs)
    assert_close(logits.grad, torch.autograd.grad(theirs, logits)[0])

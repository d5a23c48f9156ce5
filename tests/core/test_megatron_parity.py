"""`route` and `balance_loss` equal Megatron-Core's own routing functions."""

import pytest
import torch
from megatron.core.transformer.moe import moe_utils

from moe_plugin import balance_loss, route
from tests.compare import assert_close
from tests.core.reference import randn


@pytest.mark.parametrize(("num_groups", "group_top_k"), [(None, None), (4, 2)])
@pytest.mark.parametrize("score", ["softmax", "topk_softmax", "sigmoid"])
def test_routes_and_their_gradients(score, num_groups, group_top_k):
    logits, bias = randn(33, 16).requires_grad_(), 0.2 * randn(16, seed=1) if score == "sigmoid" else None
    theirs, _ = moe_utils.topk_routing_with_score_function(
        logits,
        4,
        use_pre_softmax=score == "softmax",
        num_groups=num_groups,
        group_topk=group_top_k,
        score_function="sigmoid" if score == "sigmoid" else "softmax",
        expert_bias=bias,
    )
    routes = route(logits, 4, score, bias, num_groups=num_groups or 1, group_top_k=group_top_k or 1)
    ours = torch.zeros(33, 16).scatter(1, routes.experts, routes.affinities if score == "softmax" else routes.probs)
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad(each, logits, randn(33, 16, seed=2))[0] for each in (ours, theirs)))


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_the_balance_loss(score):
    logits = randn(33, 16).requires_grad_()
    chosen, scores = moe_utils.compute_routing_scores_for_aux_loss(logits, 4, score)
    theirs = moe_utils.switch_load_balancing_loss_func(scores, chosen.sum(0), 33, 4, 16, 1.0)
    routes = route(logits, 4, score)
    ours = balance_loss(routes.scores, routes.experts)
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad(each, logits)[0] for each in (ours, theirs)))

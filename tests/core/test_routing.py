import pytest
import torch

from moe_plugin import ConfigError, route
from tests import oracle
from tests.compare import assert_close
from tests.core.reference import randn

each_score = pytest.mark.parametrize("score", oracle.SCORES)


@each_score
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(
    ("experts", "top_k", "num_groups", "group_top_k"),
    [(2, 2, 1, 1), (7, 3, 1, 1), (12, 4, 4, 2), (15, 5, 5, 2), (12, 3, 3, 3), (512, 16, 1, 1), (512, 16, 8, 4)],
)
def test_routes_and_their_gradients_equal_the_oracle(score, biased, experts, top_k, num_groups, group_top_k):
    logits = randn(19, experts).requires_grad_()
    wide = logits.detach().double().requires_grad_()
    bias = 0.3 * randn(experts, seed=1) if biased else None
    routes = route(logits, top_k, score, bias, num_groups=num_groups, group_top_k=group_top_k)
    expected = oracle.select(wide, top_k, score, bias, num_groups, group_top_k)
    assert torch.equal(routes.experts, expected.experts)
    for field in ("probs", "affinities", "scores"):
        ours, theirs = getattr(routes, field), getattr(expected, field)
        upstream = randn(*ours.shape, seed=2)
        assert_close(ours, theirs, name=field)
        (gradient,) = torch.autograd.grad(ours, logits, upstream, retain_graph=True)
        assert_close(gradient, torch.autograd.grad(theirs, wide, upstream.double(), retain_graph=True)[0], name=field)


@each_score
@pytest.mark.parametrize("bias", [None, torch.zeros(64)])
def test_ties_go_to_the_lower_index(score, bias):
    logits = randn(9, 64).round()
    for groups in ({}, {"num_groups": 16, "group_top_k": 4}):
        expected = oracle.select(logits, 4, score, bias, **groups)
        assert torch.equal(route(logits, 4, score, bias, **groups).experts, expected.experts)


@pytest.mark.parametrize(("group_score_k", "experts"), [(None, [3, 4]), (1, [0, 1]), (2, [3, 4]), (3, [6, 7])])
def test_groups_rank_by_their_best_group_score_k_values(group_score_k, experts):
    logits = torch.tensor([[9.0, 0, 0, 6, 6, 0, 5, 5, 5]])
    assert route(logits, 2, "topk_softmax", num_groups=3, group_score_k=group_score_k).experts.tolist() == [experts]


def test_a_tie_that_the_bias_makes_goes_to_the_lower_index():
    routes = route(torch.tensor([[0.0, 1.0, 2.0]]), 2, "topk_softmax", torch.tensor([2.0, 1.0, 0.0]))
    assert routes.experts.tolist() == [[0, 1]]


@each_score
@pytest.mark.parametrize("size", [200.0, 1e4, 1e30, 3e38])
@pytest.mark.parametrize("bias", [None, torch.zeros(4)])
def test_any_finite_logits_keep_their_order_and_stay_finite(score, size, bias):
    signs = torch.tensor([[-1, -0.8, -0.9, -0.7], [0.7, 1, 0.8, 0.9], [-1, -0.9, 1, -0.8]])
    logits = (size * signs).requires_grad_()
    routes = route(logits, 2, score, bias)
    assert routes.experts.tolist() == [[3, 1], [1, 3], [2, 3]]
    assert_close(routes.probs.sum(1), torch.ones(3))
    assert_close(routes.scores.sum(1), torch.ones(3))
    sum((t * randn(*t.shape)).sum() for t in (routes.probs, routes.affinities, routes.scores)).backward()
    assert logits.grad.isfinite().all()


@each_score
def test_a_bias_may_select_experts_whose_affinities_underflow(score):
    routes = route(torch.tensor([[0.0, -500.0, -501.0]]), 2, score, torch.tensor([0.0, 1e3, 1e3]))
    assert routes.experts.tolist() == [[1, 2]]
    assert_close(routes.probs, torch.tensor([[0.5 if score == "sqrtsoftplus" else 1.0, 0.0]]).softmax(1))


@each_score
@pytest.mark.parametrize("options", [{}, {"bias": torch.zeros(8)}, {"num_groups": 4, "group_top_k": 2}])
def test_non_finite_logits_still_select_distinct_experts(score, options):
    values = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf, 0, 1])
    mixed = values[torch.randint(6, (50, 8), generator=torch.Generator().manual_seed(0))]
    for row in route(torch.cat([values[:, None].expand(-1, 8), mixed]), 4, score, **options).experts.tolist():
        assert len(set(row) & set(range(8))) == 4


@each_score
def test_bf16_logits_are_scored_in_fp32(score):
    logits = randn(9, 8).bfloat16()
    assert_close(route(logits, 2, score).scores, oracle.select(logits, 2, score).scores)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"logits": torch.zeros(2, 3, 8)}, "flatten"),
        ({"top_k": 9}, "top_k=9"),
        ({"top_k": 0}, "top_k=0"),
        ({"score": "sigmod"}, "Did you mean sigmoid"),
        ({"bias": torch.zeros(1)}, "bias has shape"),
        ({"num_groups": 3}, "num_groups=3"),
        ({"num_groups": 8}, "group_top_k=1"),
        ({"num_groups": 2, "group_score_k": 5}, "group_score_k=5"),
    ],
)
def test_impossible_arguments_are_named(arguments, message):
    with pytest.raises(ConfigError, match=message):
        route(**{"logits": torch.zeros(3, 8), "top_k": 2} | arguments)

import random

import pytest
import torch

from moe_plugin import ConfigError, rank_keep
from moe_plugin.dispatch.capacity import Budget, ExpertCapacity, RankCapacity
from tests import oracle


def cases(count=150):
    """Skewed requests, some empty, with a budget for them."""
    for seed in range(count):
        draw = random.Random(seed)
        ranks, local, tokens = draw.randint(1, 4), draw.randint(1, 5), draw.randint(1, 12)
        top_k, factor = draw.randint(1, ranks * local), draw.choice([0.01, 0.3, 0.7, 1, 1.1, 1.25, 2, 1e9])
        generator = torch.Generator().manual_seed(seed)
        taste = draw.choice([0, 1, 9]) * torch.randn(ranks * local, generator=generator)
        logits = [torch.randn(draw.randint(0, tokens), ranks * local, generator=generator) for _ in range(ranks)]
        experts = [(each + taste).topk(top_k).indices for each in logits]
        requested = torch.stack([oracle.counts(routes, ranks * local) for routes in experts])
        yield seed, experts, requested, (factor, tokens * top_k, ranks, local)


def test_figure_41():
    requested = torch.tensor([[3, 0, 1, 2], [2, 1, 2, 1]])
    budget = Budget(factor=1, routes=6, ranks=2, local_experts=2, fair=False)
    assert RankCapacity(budget).keep(requested).sum(0).tolist() == [5, 1, 3, 3]
    assert ExpertCapacity(budget).keep(requested).sum(0).tolist() == [3, 1, 3, 3]


def test_the_tail_is_by_local_expert_then_source():
    assert rank_keep(torch.tensor([[3, 4, 0, 1], [2, 4, 9, 1]]), 7).tolist() == [[3, 2, 0, 0], [2, 0, 7, 0]]


def test_one_expert_can_take_factor_times_local_experts_of_the_mean():
    """Eq. 24."""
    requested = torch.zeros(4, 32, dtype=torch.int64)
    requested[:, 5] = 64
    assert RankCapacity(Budget(1.25, 64, 4, 8, False)).keep(requested).sum() == 1.25 * 8 * (64 / 8)


@pytest.mark.parametrize(("factor", "routes", "rows"), [(1.1, 50, 55), (1.25, 9, 12), (1e-9, 8, 1), (1e99, 8, 16)])
def test_the_budget_rounds_the_written_decimal_up(factor, routes, rows):
    assert Budget(factor, routes, 2, 4, False).rows() == rows


@pytest.mark.parametrize(("name", "policy"), [("rank", RankCapacity), ("expert", ExpertCapacity)])
def test_tail_drops_equal_the_oracle(name, policy):
    for seed, experts, requested, (factor, routes, ranks, local) in cases():
        budget = oracle.expert_budget(factor, routes, 1, 1 if name == "rank" else local)
        valid = [torch.ones(len(each), dtype=torch.bool) for each in experts]
        masks = oracle.keep_masks(experts, valid, ranks * local, name, budget)
        expected = torch.stack([oracle.counts(e, ranks * local, m) for e, m in zip(experts, masks, strict=True)])
        assert torch.equal(policy(Budget(factor, routes, ranks, local, False)).keep(requested), expected), seed


def test_a_shared_budget_drops_no_more_than_matched_private_ones():
    """Eq. 28 and 29."""
    strict = 0
    for seed, _, requested, shape in cases():
        private = ExpertCapacity(Budget(*shape, False))
        ranks, local = shape[2:]
        demand = requested.sum(0).view(ranks, local)
        by_expert = (requested - private.keep(requested)).sum(0).view(ranks, local).sum(1)
        by_rank = (requested - rank_keep(requested, private.rows)).sum(0).view(ranks, local).sum(1)
        assert torch.equal(by_rank, (demand.sum(1) - private.rows).clamp(min=0)), seed
        assert torch.equal(by_expert, (demand - private.rows // local).clamp(min=0).sum(1)), seed
        assert (by_rank <= by_expert).all(), seed
        strict += bool((by_rank < by_expert).any())
    assert strict > 10


@pytest.mark.parametrize("policy", [RankCapacity, ExpertCapacity])
def test_the_fair_order_drops_as_many_and_evenly_over_sources(policy):
    for seed, _, requested, shape in cases():
        tail, fair = (policy(Budget(*shape, order)).keep(requested) for order in (False, True))
        assert ((fair >= 0) & (fair <= requested)).all(), seed
        assert torch.equal(*(kept.sum(0).view(shape[2], -1).sum(1) for kept in (fair, tail))), seed
        assert ((fair - requested * fair.sum(0) / requested.sum(0).clamp(min=1)).abs() < 1).all(), seed


def test_the_fair_order_trims_the_hottest_experts_first():
    for seed, _, requested, shape in cases():
        policy = RankCapacity(Budget(*shape, True))
        loads = requested.sum(0).view(shape[2], -1).tolist()
        for load in loads:
            while sum(load) > policy.rows:
                load[max(reversed(range(len(load))), key=load.__getitem__)] -= 1
        assert policy.keep(requested).sum(0).view(shape[2], -1).tolist() == loads, seed


def test_the_fair_order_favours_no_source():
    kept = ExpertCapacity(Budget(1, 10, 4, 2, True)).keep(torch.full((4, 8), 3))
    assert kept.sum(1).tolist() == [10] * 4


def test_counts_beyond_fp32_stay_exact():
    requested = torch.tensor([[2**29 + 1, 3], [2**29 + 3, 0]])
    for fair in (False, True):
        assert RankCapacity(Budget(1, 2**29 + 5, 2, 1, fair)).keep(requested).sum(0).tolist() == [2**29 + 5, 3]


@pytest.mark.parametrize(
    ("requested", "budget", "message"),
    [
        (torch.ones(2, 4), 1, "integer counts"),
        (torch.ones(3, 4).long(), 1, "3 ranks"),
        (torch.ones(2, 4).long(), -1, "negative"),
    ],
)
def test_impossible_arguments_are_named(requested, budget, message):
    with pytest.raises(ConfigError, match=message):
        rank_keep(requested, budget)

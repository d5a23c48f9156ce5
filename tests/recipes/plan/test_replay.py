"""`plan RUN` against counts that can be checked by hand, and against each policy called on its own."""

import json

import numpy as np
import pytest
import torch

from moe_plugin import registry
from moe_plugin.dispatch.capacity import Budget
from moe_plugin_recipes.cli import main
from tests.recipes.report.records import layers, write

# Figure 41: experts asked for 5, 1, 3 and 3 routes by two sources of six.
FIGURE_41 = np.array([[3, 0, 2, 1], [2, 1, 1, 2]])


def record(folder, dispatches, kept=None, **settings):
    """One dispatch an interval, the layers in turn."""
    ranks, experts = dispatches[0].shape
    shape = layers(2, num_experts=experts, ranks=ranks, **settings)

    def values(step):
        index = step // 10 - 1
        return {"samples": [(step, index % 2, dispatches[index], (kept or dispatches)[index])]}

    return write(folder, values, range(10, 10 * len(dispatches) + 1, 10), shape)


@pytest.fixture
def plan(capsys):
    def run(folder, options=""):
        assert main(["plan", str(folder), "--json", *options.split()]) == 0
        found = json.loads(capsys.readouterr().out)
        return found | {(row["policy"], row["order"], row["factor"]): row for row in found["settings"]}

    return run


def skewed(count, ranks=4, experts=16, routes=128):
    generator = np.random.default_rng(0)
    return [generator.multinomial(routes, generator.dirichlet([3] * experts), ranks) for _ in range(count)]


def test_figure_41(tmp_path, plan):
    found = plan(record(tmp_path, [FIGURE_41]), "--factors 1 --target 0")
    assert found["rank", "tail", 1]["dropped"] == 0 and found["rank", "tail", 1]["buffer_use"] == 1
    tail, fair = found["expert", "tail", 1], found["expert", "fair", 1]
    assert (tail["dropped"], tail["rows"], tail["by_expert"]) == (2, 6, [0.4, 0, 0, 0])
    assert (tail["by_source"], fair["by_source"]) == ([0, 2 / 6], [2 / 6, 0])
    assert tail["by_layer"] == [2 / 12, None] and found["dropless", "tail", None]["own"]
    # ⌈0.84·6⌉ = 6 rows for a rank, and ⌈1.34·3⌉ = 5 for an expert.
    assert [(row["policy"], row["factor"]) for row in found["smallest"]] == [("rank", 0.84), ("expert", 1.34)]


@pytest.mark.parametrize("policy", ["rank", "expert"])
@pytest.mark.parametrize("order", ["tail", "fair"])
def test_the_replay_equals_the_policy(tmp_path, plan, policy, order):
    requested = skewed(6)
    keep = registry.capacity_policies[policy](Budget(0.93, 140, 4, 4, order == "fair")).keep
    kept = [keep(torch.from_numpy(counts)).numpy() for counts in requested]
    found = plan(record(tmp_path, requested, kept, policy=policy, order=order, factor=0.93, max_tokens=70))
    own, lost = found[policy, order, 0.93], np.array(requested) - kept
    assert own["own"] and own["dropped"] == lost.sum() > 0
    assert own["by_source"] == pytest.approx(lost.sum((0, 2)) / (6 * 128))
    assert own["worst_dispatch"] == lost.sum((1, 2)).max() / 512
    assert found["logged"]["differing_dispatches"] == 0 and found["logged"]["drop_rate"] == own["drop_rate"]


# Of four ranks with 100 routes each, the first is asked for 250 and the others for 50.
HOT = np.array([[40, 25, 5, 5, 5, 5, 10, 5]] * 3 + [[30, 25, 10, 10, 10, 10, 5, 0]])


@pytest.mark.parametrize("settings", [{}, {"policy": "megatron", "factor": 9.0}], ids=["dropless", "stock"])
def test_what_lending_would_have_saved_and_cost(tmp_path, plan, settings):
    machine = "--tflops 0.75 --link-speeds 1000 100 --ranks-per-node 2"  # A copy takes as long as 1 route, or 10.
    found = plan(record(tmp_path, [HOT], max_tokens=50, **settings), f"--factors 0.5 1 2.5 {machine}")["lending"]
    full, idle = found["factors"]
    assert (full["lent_routes"], full["expert_copies"], full["copies_across_nodes"]) == (150 / 400, 3, 2)
    assert (full["requested_rank_imbalance"], full["executed_rank_imbalance"]) == (2.5, 1)
    assert (full["time_saved"], full["time_copying"]) == pytest.approx((150 / 250, 21 / 250))
    assert (idle["expert_copies"], idle["time_saved"], idle["time_copying"]) == (0, 0, 0)


def test_a_run_that_lent_is_replayed_without_drops(tmp_path, plan, capsys):
    folder = record(tmp_path, [HOT], policy="rank", overflow="lend", factor=1.05, max_tokens=50)
    found = plan(folder)
    assert found["logged"]["differing_dispatches"] == 0 and not any(row["own"] for row in found["settings"])
    assert [row["factor"] for row in found["lending"]["factors"] if row["own"]] == [1.05]
    assert main(["plan", str(folder)]) == 0 and "1.05 *" in capsys.readouterr().out


def test_a_stock_run_is_replayed_with_megatrons_own_limit(tmp_path, plan):
    from megatron.core.transformer.moe.moe_utils import apply_router_token_dropping

    scores = torch.rand(2, 50, 8, generator=torch.Generator().manual_seed(0)) + torch.linspace(0, 1, 8)
    chosen = torch.zeros_like(scores, dtype=torch.bool).scatter_(2, scores.topk(2).indices, True)
    kept = [apply_router_token_dropping(s * c, c, 2, 1.1)[1].sum(0) for s, c in zip(scores, chosen, strict=True)]
    counts = [chosen.sum(1).numpy()], [torch.stack(kept).numpy()]
    found = plan(record(tmp_path, *counts, policy="megatron", factor=1.1))
    assert found["logged"]["differing_dispatches"] == 0 and found["megatron", "tail", 1.1]["dropped"] > 0


def test_a_replay_that_differs_says_so(tmp_path, capsys):
    assert main(["plan", str(record(tmp_path, [FIGURE_41], policy="expert", factor=1.0, max_tokens=3))]) == 0
    assert "gives 16.7%: 1 DIFFER" in capsys.readouterr().out


def test_the_smallest_factor_meets_the_target_and_the_next_lower_does_not(tmp_path, plan):
    for row in plan(record(tmp_path, skewed(8, routes=1000)), "--target 0.002")["smallest"]:
        lower = round(row["factor"] - 0.01, 2)
        found = plan(tmp_path, f"--factors {lower} {row['factor']} --policies {row['policy']}")
        rates = [found[row["policy"], "tail", factor]["drop_rate"] for factor in (row["factor"], lower)]
        assert row["drop_rate"] == rates[0] <= 0.002 < rates[1]


def test_early_steps_can_be_left_out(tmp_path, plan):
    record(tmp_path, [np.array([[6, 0, 0, 0]] * 2), FIGURE_41, FIGURE_41])
    assert plan(tmp_path)["rank", "tail", 1]["dropped"] == 6
    found = plan(tmp_path, "--from-step 11 --samples 1")
    assert (found["rank", "tail", 1]["dropped"], found["dispatches"], found["recorded_dispatches"]) == (0, 1, 2)


def test_a_registered_policy_is_replayed(tmp_path, plan):
    @registry.capacity_policies.register("plan_test_none")
    class KeepsNone:
        def __init__(self, budget):
            self.rows = budget.rows()

        def keep(self, requested):
            return requested * int(requested.sum() < 0)  # Reading a value is beyond vmap.

    found = plan(record(tmp_path, [FIGURE_41]), "--policies plan_test_none --factors 1")
    assert found["plan_test_none", "tail", 1]["drop_rate"] == 1 and found["smallest"][0]["factor"] is None

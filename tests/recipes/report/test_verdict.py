"""What the report says of runs whose story is known."""

import numpy as np
import pytest

from moe_plugin.diagnostics.alarm import Alarm
from moe_plugin.diagnostics.files import Finding, read_routing
from moe_plugin.diagnostics.options import Thresholds
from moe_plugin_recipes.report.run import Run
from moe_plugin_recipes.report.verdict import judge
from tests.recipes.report.records import layers, write


def verdict(folder, *arguments, **keywords):
    return judge(Run("run", write(folder, *arguments, **keywords)))


def test_a_steady_run_is_healthy_at_an_imbalance_of_table_20(tmp_path):
    found = verdict(tmp_path)
    assert (found.status, found.problems, found.steps) == ("healthy", (), (1, 200))
    assert "2.60×" in found.headline and "dropless" in found.admitted and "steady" in found.balance


def test_a_drift_like_table_20_is_gerrymandering_without_any_alarm(tmp_path):
    def drift(step):
        gone = max(0, step - 100) / 100
        return {"imbalance": [2.6, 2.6 + 3.7 * gone, 2.6], "centred_product": [0, -0.12 * gone, 0]}

    found = verdict(tmp_path, drift)
    assert [problem.kind for problem in found.problems] == ["gerrymandering"]
    assert "1 of 3 layers" in found.problems[0].evidence and "layers.1" in found.problems[0].evidence
    assert found.balance.startswith("Only the surrogate")
    assert (found.early["imbalance"], found.late["imbalance"]) == pytest.approx((2.6, 2.6 + 3.7 * 0.95))


def test_imbalance_that_the_loss_shows_is_not_gerrymandering(tmp_path):
    found = verdict(tmp_path, lambda step: {"imbalance": 2 + step / 100, "centred_product": step / 1000})
    assert not found.problems and found.balance.startswith("Balance got worse, and")


def test_a_lasting_collapse_is_not_called_steady_balance(tmp_path):
    assert verdict(tmp_path, lambda _: {"imbalance": 4, "centred_product": 1.2}).balance.startswith("Neither")


@pytest.mark.parametrize(("until", "kinds"), [(50, []), (200, ["dying_experts", "sustained_drops"])])
def test_only_what_lasts_is_a_problem(tmp_path, until, kinds):
    bad = {"drop_rate": 0.08, "dropped": 80, "dead_experts": 1, "requested": [0] + [1000] * 7}
    found = verdict(tmp_path, lambda step: bad if step <= until else {}, shape=layers(policy="rank", factor=1.0))
    assert [problem.kind for problem in found.problems] == kinds
    assert f"dropped {8 * until / 200:g}% of all routes: 8% at its worst" in found.admitted


def test_an_alarm_is_passed_on_once(tmp_path):
    alarms = [Finding(step, f"layers.{step // 100}", "sustained_drops", "Seen.", "Try.") for step in (50, 150)]
    (problem,) = verdict(tmp_path, lambda _: {"drop_rate": 0.5}, findings=alarms).problems
    assert "step 50 in layers.0: Seen. It fired in 2 of 3 layers, last at step 150" in problem.evidence
    assert problem.advice == "Try."


def test_one_interval_is_too_early_unless_it_is_broken(tmp_path):
    assert verdict(tmp_path, steps=[10]).status == "early"
    broken = {"nonfinite_tokens": [0, 0, 4], "imbalance": np.nan, "loss": np.nan}
    found = verdict(tmp_path, lambda _: broken, steps=[10])
    assert "layers.2 at step 10: 4 tokens have scores that are NaN" in found.problems[0].evidence
    assert found.late["loss"] is None


BIAS = {"bias_range": 0.3, "bias_drift": 0.01}
NO_LOSS = {"weighted_losses": np.nan}


@pytest.mark.parametrize("loss", [NO_LOSS, {}], ids=["alone", "with a loss"])
def test_a_bias_that_evens_out_load_against_the_scores_is_not_gerrymandering(tmp_path, loss):
    found = verdict(tmp_path, lambda step: BIAS | loss | {"imbalance": 3 - step / 150, "centred_product": -0.2})
    assert found.status == "healthy" and found.balance.startswith("Balance itself improved")


@pytest.mark.parametrize(("loss", "kinds"), [(NO_LOSS, []), ({}, ["gerrymandering"])], ids=["alone", "with a loss"])
def test_under_a_bias_only_a_balance_loss_can_be_gamed(tmp_path, loss, kinds):
    found = verdict(tmp_path, lambda step: BIAS | loss | {"imbalance": 2 + step / 50, "centred_product": -0.2})
    assert [problem.kind for problem in found.problems] == kinds


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        (NO_LOSS, "turn on the bias controller, or add a balance loss."),
        ({}, "turn on the bias controller, or raise the balance coefficient."),
        (BIAS | {"centred_product": -0.001}, "raise the bias rate."),
        (BIAS | {"bias_drift": 0, "centred_product": -0.001}, "let the bias move again."),
    ],
)
def test_advice_fits_what_the_run_has_turned_on(tmp_path, settings, advice):
    (problem,) = verdict(tmp_path, lambda _: {"dead_experts": 1, "centred_product": 0.5} | settings).problems
    assert problem.advice.endswith(advice)


@pytest.mark.parametrize("seed", range(8))
def test_the_report_finds_what_the_alarm_would_under_the_runs_own_thresholds(tmp_path, seed):
    uniform = np.random.default_rng(seed).uniform
    values = {"centred_product": uniform(-0.1, 0), "imbalance": uniform(1, 1.6), "drop_rate": uniform(0, 0.1)}
    values |= {"starved_experts": round(uniform(0, 2)), "load_swing": uniform(0, 0.4), "bias_reversals": 0.9}
    limits = Thresholds(warmup=100, drop_rate=0.05, starved_share=0.2, ignore=("oscillating_bias",) * (seed % 2))
    alarm = Alarm(layers(), limits)
    alarm.save_thresholds(write(tmp_path, lambda _: values))
    fired = {(finding.kind, finding.advice) for finding in alarm.replay(read_routing(tmp_path))}
    assert {(problem.kind, problem.advice) for problem in judge(Run("run", tmp_path)).problems} == fired

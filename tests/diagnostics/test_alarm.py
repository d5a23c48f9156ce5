"""Each alarm on a real layer with that fault, and on a near miss."""

import math

import pytest
import torch

from moe_plugin import Step
from moe_plugin.diagnostics import Monitor, read_routing
from moe_plugin.diagnostics.alarm import Alarm, read_thresholds
from tests.diagnostics.constructions import COLLAPSED, HEALTHY, dead_experts, scripted, six_tokens, table_20, watch


def kinds(findings):
    return [finding.kind for finding in findings]


@pytest.mark.parametrize(
    ("scores", "top_k"), [(six_tokens(), 1), (dead_experts(64, 16, 1, 256), 1), (dead_experts(64, 16, 4, 256), 4)]
)
def test_the_constructions_fire_once(tmp_path, caplog, scores, top_k):
    record = watch(tmp_path, [scores] * 12, top_k)
    (finding,) = record.alarms
    assert (finding.step, finding.layer, finding.kind) == (50, "moe", "gerrymandering")
    assert f"{record['centred_product'][4, 0]:.3f}" in finding.evidence and str(finding) in caplog.text
    assert Alarm(record.layers).replay(record) == [finding]


@pytest.mark.parametrize(("winners", "expected"), [(11, []), (13, ["gerrymandering"])])
def test_a_negative_centred_product_is_no_fault_while_load_is_nearly_even(tmp_path, winners, expected):
    scores = torch.tensor([[0.51, 0.49]] * winners + [[0.0, 1.0]] * (20 - winners))
    record = watch(tmp_path, [scores] * 8, 1)
    assert record["centred_product"].max() < -0.04 and record["imbalance"][0, 0] == pytest.approx(winners / 10)
    assert kinds(record.alarms) == expected


def test_a_monitor_stores_its_thresholds_for_the_report(tmp_path):
    watch(tmp_path, [six_tokens()], 1, alarm={"drop_rate": 0.3})
    assert read_thresholds(tmp_path).drop_rate == 0.3


def test_a_drift_fires_long_before_imbalance_doubles_and_health_does_not(tmp_path):
    record = watch(tmp_path / "drift", table_20(50, 60, COLLAPSED, tokens=512), 4, start=17000)
    imbalance, (finding, *_) = record["imbalance"][:, 0], record.alarms
    assert imbalance[-3:].mean() > 2 * imbalance[:12].mean()
    assert finding.kind == "gerrymandering" and finding.step > 17120
    assert imbalance[record["steps"] <= finding.step][-3:].mean() < 1.6 * imbalance[:12].mean()
    record = watch(tmp_path / "healthy", table_20(50, 30, HEALTHY, tokens=512), 4, start=17000)
    assert 2.3 < record["imbalance"].mean() < 3 and not record.alarms


def test_a_resumed_alarm_remembers_and_a_cleared_one_fires_again(tmp_path):
    bad, good = six_tokens(), torch.tensor([[0.9, 0.1], [0.1, 0.9]])
    assert not watch(tmp_path, [bad] * 3, 1).alarms
    record = watch(tmp_path, [bad] * 2 + [good] + [bad] * 2 + [good] * 6 + [bad] * 5, 1, start=30)
    assert [finding.step for finding in record.alarms] == [50, 190]


def run(folder, moe, shift=0.0, **thresholds):
    monitor, driver, findings = Monitor(folder, every=4, alarm={"patience": 8, "warmup": 4} | thresholds), Step(moe), []
    monitor.attach(moe)
    generator = torch.Generator().manual_seed(0)
    for step in range(1, 17):
        driver.begin()
        moe(0.3 * torch.randn(256, 4, generator=generator) + torch.tensor([shift, 0, 0, 0])).sum().backward()
        driver.end()
        findings += interval.findings if (interval := monitor.end_step(step)) else []
    return findings


def test_dying_experts(tmp_path):
    assert kinds(run(tmp_path, scripted(4, 2), shift=-1.5)) == ["dying_experts"]
    assert not run(tmp_path, scripted(4, 2), shift=-0.3)
    assert not run(tmp_path, scripted(4, 2), shift=-1.5, warmup=12)
    assert not run(tmp_path, scripted(4, 2), shift=-1.5, ignore=["dying_experts"])


def test_a_hash_layers_uneven_load_is_blamed_on_its_table(tmp_path):
    moe = scripted(4, 2, hash_vocab_size=4)
    ids = torch.arange(256) % 2  # These never reach expert 3, which the scores prefer.
    moe.register_forward_pre_hook(lambda _, inputs, __: (inputs, {"input_ids": ids}), with_kwargs=True)
    moe.router.weight.data = moe.router.weight.data.flip(0)
    (finding,) = run(tmp_path, moe, shift=1.0)
    assert finding.kind == "dying_experts" and "tid2eid" in finding.advice and "bias" not in finding.advice
    record = read_routing(tmp_path)
    assert record["centred_product"].max() < -0.1 and record.layers[0].hashed


def test_sustained_drops(tmp_path):
    capacity = {"policy": "expert", "factor": 1.2, "max_tokens": 256}
    assert kinds(run(tmp_path, scripted(4, 2, capacity=capacity), shift=0.3)) == ["sustained_drops"]
    assert not run(tmp_path, scripted(4, 2, capacity=capacity))


def test_an_oscillating_bias(tmp_path):
    assert kinds(run(tmp_path, scripted(4, 2, bias={"rate": 0.1}))) == ["oscillating_bias"]
    assert not run(tmp_path, scripted(4, 2, bias={"rate": 0.005})), "a sign controller always dithers"


def test_nonfinite_scores_fire_at_once(tmp_path):
    (finding,) = run(tmp_path, scripted(4, 2), shift=math.nan, ignore=["dying_experts"])
    assert (finding.step, finding.kind) == (4, "nonfinite_scores") and finding.evidence.startswith("1024 tokens")

import dataclasses

import pytest

from moe_plugin import Balance
from moe_plugin_recipes.study import score_tables
from moe_plugin_recipes.study.batches import Batches
from moe_plugin_recipes.study.domains import read_domains
from moe_plugin_recipes.study.gerrymandering import branched_run, shows_signature
from moe_plugin_recipes.study.settings import Gerrymandering
from moe_plugin_recipes.study.trainer import Trainer

SETTINGS = Gerrymandering(
    hidden_size=16, expert_width=8, sequence_length=16, batch=4, layers=2, steps=8, high=1.0, eval_sequences=2
)


def test_the_layer_gives_the_reports_numbers():
    losses = [1, 14 / 15, 8 / 9, 7 / 8, 4 / 49, 4 / 13]
    imbalances = [64, 4 / 3, 4 / 3, 3 / 2, 4, 4]
    for table, loss, imbalance in zip(score_tables.the_reports_tables(), losses, imbalances, strict=True):
        found = score_tables.evaluate(table)
        assert table.scores.sum(1).tolist() == pytest.approx([1] * len(table.scores))
        assert [found["balance_loss"], found["closed_form"]] == pytest.approx([loss, loss], abs=1e-4)
        assert found["centred_product"] == pytest.approx(loss - 1, abs=1e-4)
        assert found["imbalance"] == pytest.approx(imbalance)
    assert score_tables.evaluate(score_tables.dead_experts(64, 16, 1))["never_selected_mass"] == pytest.approx(
        0.98, 1e-3
    )


def test_a_branch_differs_from_an_unbroken_run_only_by_its_coefficient():
    batches = Batches(SETTINGS, read_domains(SETTINGS))
    curves = branched_run(SETTINGS, batches, seed=1)
    drop = ((SETTINGS.branch_step - 1, SETTINGS.high), (SETTINGS.branch_step, SETTINGS.low))
    for branch, coeff in (("high", SETTINGS.high), ("low", drop)):
        unbroken = Trainer(SETTINGS, SETTINGS.layer(balance=Balance("instance", coeff)), seed=1)
        for step in range(SETTINGS.steps):
            unbroken.train(batches.mixed(1, step))
        assert curves[branch][-1]["loss"] == unbroken.evaluate(batches.held_out.transpose(0, 1))[0]
    assert curves["trunk"][0]["loss"] > curves["high"][-1]["loss"] != curves["low"][-1]["loss"]


@pytest.mark.parametrize(("scope", "microbatch"), [("instance", 1), ("local", 4)])
def test_metrics_are_of_the_scope_that_is_trained(scope, microbatch):
    settings = dataclasses.replace(SETTINGS, scope=scope, batch=4, steps=2, branch_at=0.5)
    batches = Batches(settings, read_domains(settings))
    untrained = branched_run(settings, batches, seed=0)["trunk"][0]
    trainer = Trainer(settings, settings.layer(balance=Balance("local", 1.0)), seed=0)
    reports = trainer.train(batches.held_out.transpose(0, 1).flatten(0, 1).unflatten(0, (-1, microbatch)))
    total = sum(float(report.losses["local"]) for report in reports.values())
    assert untrained["objective"] - untrained["loss"] == pytest.approx(total, rel=1e-5)


def test_the_signature_is_table_20s_high_branch_and_not_its_low_one():
    def curve(coeff, *points):
        return [{"loss": ce, "objective": ce + coeff * lbl, "imbalance_worst": load} for ce, lbl, load in points]

    assert shows_signature(curve(0.05, (2.473, 46.864, 2.748), (2.523, 41.278, 6.317)))
    assert not shows_signature(curve(0.005, (2.469, 47, 2.655), (2.358, 47, 2.544)))

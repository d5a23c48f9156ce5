"""`moe-plugin train` with lending."""

import json

import numpy as np
import pytest

from integration.recipes.runs import assert_same_curve, command, metrics, train
from moe_plugin.diagnostics import read_routing
from moe_plugin_recipes.cli import main

# With one microbatch a step, the monitor's samples are all of the run's dispatches.
COMMON = (
    "parallel.expert=2 train.global_batch=4 train.lr=0.01 moe.bias.rate=0.01 monitor.every=1 train.checkpoint_every=2 "
    "parallel.distributed_optimizer=true"
)
LEND = f"{COMMON} moe.capacity.policy=rank moe.capacity.factor=1 moe.capacity.overflow=lend"
DROP = (
    f"{COMMON} moe.capacity.policy=rank moe.capacity.factor=0.5 train.steps=2 monitor.alarm.patience=1 "
    "monitor.alarm.warmup=0"
)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lending")
    train(2, command(folder / "dropless", COMMON), command(folder / "lend", LEND))
    return folder


@pytest.fixture(scope="module")
def more_runs(runs):
    train(
        2,
        command(runs / "drop", DROP),
        command(runs / "drop in training", f"{DROP} moe.capacity.drop_in_validation=false"),
        command(runs / "resumed", f"{LEND} train.resume_from={runs}/dropless/checkpoints/step-00000002"),
    )
    return runs


def test_training_follows_the_dropless_curve(runs):
    assert_same_curve(metrics(runs / "lend"), metrics(runs / "dropless"))


@pytest.mark.slow
def test_lending_can_be_turned_on_at_a_resume(more_runs):
    assert_same_curve(metrics(more_runs / "resumed")[-2:], metrics(more_runs / "dropless")[2:])


def test_the_monitor_logs_what_was_lent(runs):
    record = read_routing(runs / "lend")
    by_rank = record["requested"].reshape(4, 2, 2, -1).sum(3)
    excess = (by_rank.max(2) - by_rank.mean(2)) / by_rank.sum(2)
    assert excess.max() > 0.01 and not record["dropped"].any()
    np.testing.assert_allclose(record["lent_routes"], excess, rtol=1e-6)
    np.testing.assert_array_equal(record["expert_copies"] > 0, excess > 0)
    assert (record["executed_rank_imbalance"] == 1).all() and (record["buffer_use_worst"] == 1).all()


@pytest.mark.slow
def test_the_drop_alarm_recommends_lending(more_runs):
    alarms = read_routing(more_runs / "drop").alarms
    advice = [finding.advice for finding in alarms if finding.kind == "sustained_drops"]
    assert advice and all("capacity.overflow=lend" in text for text in advice)


@pytest.mark.slow
def test_validation_drops_routes_unless_it_is_told_not_to(more_runs):
    dropping, keeping = metrics(more_runs / "drop"), metrics(more_runs / "drop in training")
    assert [row["loss"] for row in dropping] == [row["loss"] for row in keeping]
    assert dropping[-1]["val_loss"] != keeping[-1]["val_loss"]


def test_plan_foretells_the_loans_from_the_dropless_run(runs, capsys):
    assert main(["plan", str(runs / "dropless"), "--factors", "1", "--json"]) == 0
    (foretold,), record = json.loads(capsys.readouterr().out)["lending"]["factors"], read_routing(runs / "lend")
    for name in ("lent_routes", "expert_copies", "executed_rank_imbalance"):
        assert foretold[name] == pytest.approx(record[name].mean(), rel=0.02), name

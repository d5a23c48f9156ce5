"""The planner beside real training on two CPU ranks."""

import json
import statistics

import pytest

from integration.ranks import run_ranks
from integration.recipes.runs import command, metrics, train_here
from moe_plugin_recipes.cli import main
from moe_plugin_recipes.plan.forecast import forecast
from moe_plugin_recipes.plan.job import load_job
from moe_plugin_recipes.report.run import Run
from moe_plugin_recipes.report.verdict import judge

COMMON = "parallel.accelerator=cpu parallel.devices=2 model.layers=2 moe.num_experts=4 train.micro_batch=2 "
CASES = {
    "alltoall": "parallel.expert=2 train.global_batch=4 model.qk_norm=true model.kv_heads=2 moe.shared_gate=true",
    "allgather": "parallel.expert=2 train.global_batch=4 moe.dispatcher=allgather model.recompute=full "
    "parallel.distributed_optimizer=true moe.capacity.policy=rank",
    "pipeline": "parallel.pipeline=2 train.global_batch=6 model.dense_layers=1 model.tie_embeddings=true",
}
DROPPING = "parallel.expert=2 train.global_batch=4 moe.capacity.policy=expert moe.capacity.order=fair monitor.every=1"


def measure_and_train(folder):
    from integration.plan.measure import measure  # The ranks have already imported Megatron and Lightning.

    measured = {name: measure((COMMON + case).split()) for name, case in CASES.items()}
    train_here(command(folder, f"{DROPPING} moe.capacity.factor=0.95"))
    return measured


def check_forecast(name, ranks):
    plan = forecast(load_job("olmo-tiny", (COMMON + CASES[name]).split()))
    for rank in ranks:
        stage = plan["memory"][rank["stage"]]
        assert stage["parameters"] == rank["parameters"], name
        state = stage["weights"] + stage["gradients"] + stage["optimizer"]
        # A stage of this tiny pipeline shows about two microbatches' rows more than its state between steps.
        assert state == pytest.approx(rank["rest"], rel=0.1 if name == "pipeline" else 0.05), name
        assert stage["total"] == pytest.approx(rank["peak"], rel=0.1), name
    (row,) = (row for row in plan["dispatchers"] if row["dispatcher"] == plan["dispatcher"]["name"])
    # Only all-to-all's bytes depend on the routing, which is not quite balanced.
    sent = statistics.mean(rank["sent"] for rank in ranks)
    assert row["rank_step_bytes"] == pytest.approx(sent, rel=0.05 * (name == "alltoall")), name
    if name == "pipeline":
        tied, flops = plan["parameters"]["embeddings"], plan["flops"]
        assert plan["parameters"]["total"] + tied == sum(rank["parameters"] for rank in ranks)
        # Fused attention is no matrix product to the counter.
        products = 1 - flops["attention_scores_per_token"] / flops["forward_per_token"]
        assert products * flops["step"] == pytest.approx(sum(rank["flops"] for rank in ranks), rel=1e-9)


def test_forecast_replay_and_report_agree_with_training(tmp_path, capsys):
    """One test, so that the ranks start once however pytest spreads tests over its workers."""
    folder = tmp_path / "run"
    ranks = run_ranks(2, measure_and_train, folder)
    for name in CASES:
        check_forecast(name, [rank[name] for rank in ranks])

    # With one microbatch and one expert group, the samples are all of the run's dispatches.
    logged = statistics.mean(row["drop_rate"] for row in metrics(folder))
    assert main(["plan", str(folder), "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    (own,) = (row for row in plan["settings"] if row["own"])
    assert (own["policy"], own["order"], own["factor"]) == ("expert", "fair", 0.95)
    assert (plan["dispatches"], plan["logged"]["differing_dispatches"]) == (8, 0)
    assert own["drop_rate"] == pytest.approx(logged) and logged > 0.04

    run = Run("run", folder)
    assert run.drops.by_source == pytest.approx(own["by_source"])
    assert run.drops.by_expert == pytest.approx(own["by_expert"])
    assert judge(run).late["loss"] == pytest.approx(metrics(folder)[-1]["loss"])

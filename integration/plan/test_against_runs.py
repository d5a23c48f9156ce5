"""The planner beside real training on one and two CPU ranks."""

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
    "alone": "parallel.devices=1 train.global_batch=4 model.qk_norm=true model.kv_heads=2 moe.shared_gate=true",
    "allgather": "parallel.expert=2 train.global_batch=4 moe.dispatcher=allgather model.recompute=full "
    "parallel.distributed_optimizer=true moe.capacity.policy=rank",
    "pipeline": "parallel.pipeline=2 train.global_batch=6 model.dense_layers=1 model.tie_embeddings=true",
}
FURTHER_CASES = {
    "bf16": "parallel.devices=1 train.global_batch=4 train.precision=bf16 model.recompute=moe data.vocab_size=4096",
    "selective": "parallel.devices=1 train.global_batch=4 model.recompute=selective moe.activation=geglu",
    "wide heads": "parallel.devices=1 train.global_batch=4 model.head_dim=32 model.qkv_bias=true moe.score=sigmoid",
    "tensor": "parallel.tensor=2 train.global_batch=4",
    "expert tensor": "parallel.tensor=2 parallel.expert_tensor=2 train.global_batch=4 train.precision=bf16",
    "interleaved": "parallel.pipeline=2 parallel.virtual_pipeline=2 model.layers=4 train.global_batch=8",
    "lending": "parallel.expert=2 train.global_batch=4 moe.capacity.policy=rank moe.capacity.overflow=lend "
    "moe.capacity.factor=1",
    "alltoall": "parallel.expert=2 train.global_batch=4 moe.dispatcher=alltoall",
    "rowwise": "parallel.expert=2 train.global_batch=4 moe.dispatcher=rowwise moe.capacity.policy=rank",
}
DROPPING = "parallel.expert=2 train.global_batch=4 moe.capacity.policy=expert moe.capacity.order=fair monitor.every=1"


def overrides(name):
    return (COMMON + (CASES | FURTHER_CASES)[name]).split()


def measure_case(name):
    from integration.plan.measure import measure  # The ranks have already imported Megatron and Lightning.

    return measure(overrides(name))


def measure_and_train(folder):
    measured = {name: measure_case(name) for name in ("allgather", "pipeline")}
    train_here(command(folder, f"{DROPPING} moe.capacity.factor=0.95"))
    return measured


def check_forecast(name, ranks, tolerance=0.05):
    plan = forecast(load_job("olmo-tiny", overrides(name)))
    for rank in ranks:
        stage = plan["memory"][rank["stage"]]
        assert stage["parameters"] == rank["parameters"], name
        state = stage["weights"] + stage["gradients"] + stage["optimizer"] + stage["peer_memory"]
        state += stage["spare_slots"]
        assert (state, stage["total"]) == pytest.approx((rank["rest"], rank["peak"]), rel=tolerance), name
    (row,) = (row for row in plan["dispatchers"] if row["dispatcher"] == plan["dispatcher"]["name"])
    if row["dispatcher"] != "rowwise":  # Its rows pass through no collective; tests/recipes/plan has its bytes.
        # Only alltoall's bytes depend on the routing, which is not quite balanced.
        sent = statistics.mean(rank["sent"] for rank in ranks)
        assert sent == pytest.approx(row["rank_step_bytes"], rel=0.05 * (row["dispatcher"] == "alltoall")), name
    if name == "pipeline":
        tied, flops = plan["parameters"]["embeddings"], plan["flops"]
        assert plan["parameters"]["total"] + tied == sum(rank["parameters"] for rank in ranks)
        # Fused attention is no matrix product to the counter.
        products = 1 - flops["attention_scores_per_token"] / flops["forward_per_token"]
        assert products * flops["step"] == pytest.approx(sum(rank["flops"] for rank in ranks), rel=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("name", FURTHER_CASES)
def test_the_forecast_in_further_layouts(name):
    check_forecast(name, run_ranks(1 if "devices=1" in FURTHER_CASES[name] else 2, measure_case, name), 0.1)


@pytest.mark.slow
def test_forecast_replay_and_report_agree_with_training(tmp_path, capsys):
    """One test, so that the ranks start once however pytest spreads tests over its workers."""
    folder = tmp_path / "run"
    ranks = run_ranks(2, measure_and_train, folder)
    check_forecast("alone", run_ranks(1, measure_case, "alone"))
    for name in ranks[0]:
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

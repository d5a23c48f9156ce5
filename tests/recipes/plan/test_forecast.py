"""`plan RECIPE`. `integration/plan` compares it with real runs."""

import json
import math
import subprocess
import sys

import pytest

from moe_plugin_recipes.cli import main
from moe_plugin_recipes.loading import shipped_recipes
from moe_plugin_recipes.plan.forecast import forecast
from moe_plugin_recipes.plan.job import load_job
from tests.recipes.report.records import write


@pytest.fixture
def plan(capsys):
    def run(arguments):
        assert main(["plan", *arguments.split(), "--json"]) == 0
        found = json.loads(capsys.readouterr().out)
        return found | {row["dispatcher"]: row for row in found["dispatchers"]}

    return run


@pytest.mark.parametrize("name", shipped_recipes())
def test_every_shipped_recipe_plans_without_data_and_writes_nothing(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["plan", name]) == 0
    printed = capsys.readouterr().out
    assert "Parameters" in printed and ("tokens are assumed" in printed) == (name == "olmo-cluster")
    assert not list(tmp_path.iterdir())


def test_the_budget_and_the_bytes_of_a_cluster(plan):
    found = plan("olmo-cluster data.path=/nowhere data.vocab_size=100278 train.micro_batch=2 --ranks 512")
    T, K, P, row = 2 * 4096, 4, 8, 2 * 2560
    assert (found["layout"]["nodes"], found["layout"]["vocabulary"], found["notes"]) == (64, 100352, [])
    assert found["capacity"]["budget"] == 1.25 * K * T and found["dispatcher"]["name"] == "rowwise"
    assert found["rowwise"]["buffer_bytes"] == found["alltoall"]["worst_buffer_bytes"] == 1.25 * K * T * row
    assert found["rowwise"]["peer_memory_bytes"] == 1.25 * K * T * (row + 4 * K) + 8 * K * T
    once = T * (1 - math.comb(42, K) / math.comb(48, K))  # Each rank has 6 of 48 experts.
    for name, rows in (("alltoall", once), ("rowwise", once), ("allgather", T)):
        assert found[name]["link_bytes"] == pytest.approx(4 * rows * row, rel=0.01)
        assert found[name]["rank_step_bytes"] == pytest.approx(31 * (P - 1) * found[name]["link_bytes"])
        assert found[name]["off_node_step_bytes"] == 0


@pytest.mark.parametrize(
    ("layout", "tokens"), [("parallel.expert=16", 4096), ("parallel.expert=8 parallel.expert_tensor=2", 8192)]
)
def test_between_two_nodes_a_token_crosses_once(plan, layout, tokens):
    found = plan(f"olmo-cluster {layout} --ranks 64")
    assert found["dispatcher"]["name"] == "alltoall" and not found["rowwise"]["usable"]
    rows = 31 * found["layout"]["microbatches"] * tokens * (1 - math.comb(24, 4) / math.comb(48, 4))
    assert found["alltoall"]["off_node_step_bytes"] == pytest.approx(4 * rows * 2 * 2560, rel=0.01)


def test_lending_adds_one_layers_experts_and_their_gradients(plan):
    drop, lend = (plan(f"olmo-cluster moe.capacity.overflow={kind}")["memory"][0] for kind in ("drop", "lend"))
    assert lend["total"] - drop["total"] == lend["spare_slots"] == 6 * 3 * 2560 * 2560 * (2 + 4)


def test_more_replicas_shard_only_the_optimizer(plan):
    few, many = (plan(f"olmo-cluster train.global_batch=65536 --ranks {ranks}")["memory"][0] for ranks in (8, 32768))
    assert few["optimizer"] == pytest.approx(4096 * many["optimizer"], rel=1e-4)
    assert few["total"] - few["optimizer"] == many["total"] - many["optimizer"]


def test_only_dropless_alltoall_grows_when_routing_collapses(plan):
    found = plan("olmo-cluster moe.capacity.policy=dropless")
    assert found["alltoall"]["worst_buffer_bytes"] == 8 * 4096 * 2 * 2560 > 2 * found["alltoall"]["buffer_bytes"]
    assert found["memory"][0]["worst_total"] == found["alltoall"]["worst_memory_bytes"] > found["memory"][0]["total"]
    assert found["rowwise"]["worst_memory_bytes"] == found["rowwise"]["memory_bytes"]


@pytest.mark.parametrize("window", [32, 128, 999])
def test_attention_counts_the_keys_in_its_window(window):
    flops = forecast(load_job("olmo-tiny", [f"model.sliding_window={window}"]))["flops"]
    keys = sum(min(place + 0.5, window) for place in range(128)) / 128
    assert flops["attention_scores_per_token"] == 4 * 2 * 2 * 96 * keys  # layers, products, operations, width


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("olmo-tinny", "Did you mean olmo-tiny?"),
        ("olmo-tiny moe.topk=2", "Did you mean moe.top_k?"),
        ("olmo-tiny parallel.expert=many", "must be a whole number"),
        ("olmo-tiny parallel=3 --ranks 2", "parallel"),
        ("runs/tpyo", "no run's folder"),
        ("olmo-tiny --ranks 4 parallel.nodes=4", "--ranks decides"),
        ("olmo-tiny --import .mine", "not a module's name"),
        ("olmo-tiny --ranks 0", "at least 1"),
        ("olmo-tiny --ranks 12", "do not fill nodes of 8"),
        ("olmo-tiny --target 0.1", "--target needs a run"),
        ("olmo-tiny data.tokenizer=./nowhere", "set data.vocab_size"),
        ("olmo-cluster parallel.expert=16 moe.dispatcher=rowwise", "needs the expert group on one node"),
        (".", "holds no routing record"),
        ("run", "sampled no dispatch yet"),
        ("run moe.top_k=4", "plan from its recipe.yaml"),
        ("run --factors nan", "finite and above 0"),
        ("run --link-speeds 300 0", "--link-speeds 300.0 0.0 must be finite and above 0"),
        ("run --tflops inf", "finite and above 0"),
        ("run --ranks-per-node 0", "--ranks-per-node 0 must be at least 1"),
        ("olmo-tiny --tflops 100", "--tflops needs a run"),
        ("olmo-tiny moe.capacity.overflow=lend", "set moe.capacity.policy=rank"),
        ("olmo-cluster moe.capacity.overflow=lend moe.capacity.factor=0.9", "set it to 1 or more"),
        ("olmo-cluster moe.capacity.overflow=lend moe.dispatcher=megatron", "cannot lend experts"),
        ("olmo-cluster moe.capacity.overflow=lend moe.experts=transformer_engine", "cannot lend experts"),
        ("run --target 1", "below 1"),
        ("run --policies rnak", "Did you mean rank?"),
    ],
)
def test_bad_input_is_one_line(arguments, expected, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write("run", steps=[10])
    assert main(["plan", *arguments.split()]) == 2
    printed = capsys.readouterr()
    (line,) = printed.err.splitlines()
    assert expected in line and not printed.out


def test_bad_input_does_not_wait_for_torch_or_matplotlib():
    calls = "main(['plan', 'olmo-tiny', 'moe.top_k=99']), main(['report', 'nowhere'])"
    code = f"import sys; from moe_plugin_recipes.cli import main; {calls}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "moe_plugin_recipes.plan.job" in loaded and not {"torch", "matplotlib"} & set(loaded)

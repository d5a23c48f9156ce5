"""`moe-plugin tune`, with its real workers."""

import json
import os
import subprocess
import sys

import pytest
import torch
from tqdm import tqdm

from moe_plugin import MoEConfig
from moe_plugin.backend import choose_kernels
from moe_plugin.megatron.compat.versions import has_trainer
from moe_plugin_kernels import table
from moe_plugin_kernels.candidates import PRODUCTS, Shape
from moe_plugin_recipes.cli import main
from moe_plugin_recipes.tune import products
from moe_plugin_recipes.tune.target import Target

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
on_cpu = pytest.mark.skipif(DEVICE.type == "cuda", reason="a GPU has more candidates")


@pytest.fixture(autouse=True)
def own_tables(monkeypatch, tmp_path, quick_workers):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def tune(capfd, words):
    code = main(["tune", "--json", "--samples", "1", *words.split()])
    out, err = capfd.readouterr()
    return code, json.loads(out), err


@on_cpu
def test_a_recipe_is_tuned_for_one_ranks_share_and_bad_candidates_cost_only_themselves(capfd, monkeypatch):
    monkeypatch.setattr(products, "WORKER", "integration.bench.spoiled")
    sizes = "model.hidden_size=48 model.sequence_length=16 moe.expert_width=40 moe.num_experts=12"
    code, rows, err = tune(capfd, f"olmo-tiny {sizes} parallel.expert=2 parallel.expert_tensor=2")
    rows = {(row["product"], row["candidate"]): row for row in rows}
    assert code == 0 and "Tuning |" in err and len(rows) == 2 * len(PRODUCTS) + 2
    assert {key: row["failed"] for key, row in rows.items() if row["ms"] is None} == {
        ("gate_up", "grouped_mm"): "its process died with exit code 7",
        ("down", "torch"): "wrong: off by 1.0e-03 (limit 2e-05)",
        ("w1_grad", "grouped_mm"): "wrong: off by inf (limit 2e-05)",
    }
    assert all(0 < row["error"] < 2e-5 and row["rows"] == 4 * 16 * 2 * 2 for row in rows.values() if row["ms"])
    shape = Shape(48, 20, 6, "swiglu", "float32", "separate", main_grad=True)
    entry = table.lookup(shape, DEVICE)
    assert entry.layer_ms == {"ours": rows["layer", "winners"]["ms"], "megatron": rows["layer", "megatron"]["ms"]}
    for product in PRODUCTS:
        timed = [row for row in rows.values() if row["product"] == product and row["ms"]]
        fastest = min(timed, key=lambda row: row["ms"])
        assert fastest["chosen"] and entry.choice[product] == fastest["candidate"]
    assert choose_kernels(MoEConfig(48, 40, 12, 2), shape, DEVICE)[0] == entry.choice


@pytest.mark.slow
def test_a_candidate_that_hangs_while_it_compiles_is_not_run_again(monkeypatch):
    monkeypatch.setattr(products, "WORKER", "integration.bench.spoiled")
    target, bar = Target(Shape(16, 16, 3, dtype="float32"), 32, 2, 0), tqdm(disable=True)
    results = [products.Result("x_grad", name) for name in ("hangs", "triton", "torch")]
    products.compile_all(target, results, 30, bar)
    products.measure_all(target, results, 1, 300, bar)
    assert [bool(result.ms) for result in results] == [False, True, True] and "--timeout" in results[0].failed


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        "--shape 32,16,16,6,2 --tokens 64 --activation geglu --dtype bf16 --main-grad both --layout stack",
        "--shape 32,16,0,6,2 --tokens 64 --activation squared_relu --dtype fp16",
        "olmo-tiny moe.activation=gelu moe.top_k=1 moe.normalize=false moe.num_experts=2 parallel.expert=2",
        "olmo-tiny model.hidden_size=8 moe.num_experts=16 moe.expert_width=7 moe.activation=relu",
    ],
)
def test_other_activations_dtypes_and_extremes(words, capfd):
    code, rows, _ = tune(capfd, words)
    assert code == 0 and not [row for row in rows if row["failed"]]
    assert all(table.lookup(Shape(**row["shape"]), DEVICE) for row in rows)


@pytest.mark.slow
@pytest.mark.skipif(not has_trainer(), reason="needs Megatron-Core 0.21")
def test_a_launcher_job(tmp_path):
    from integration.launch.jobs import MODEL

    flags = [*MODEL.split(), "--expert-model-parallel-size", "2", "--load", str(tmp_path / "elsewhere")]
    command = [sys.executable, "-m", "moe_plugin_recipes", "tune", "--json", "--samples", "1", "--job", *flags]
    rows = json.loads(subprocess.check_output(command, env=os.environ | {"WORLD_SIZE": "2"}))
    shape = Shape(**rows[0]["shape"])
    assert 2 * shape.experts == int(flags[flags.index("--num-experts") + 1]) and table.lookup(shape, DEVICE)

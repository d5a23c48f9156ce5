"""The real command, on a GPU if there is one."""

import json

import pytest
import torch

from moe_plugin_recipes.bench.plan import Shape
from moe_plugin_recipes.bench.problem import make_problem
from moe_plugin_recipes.bench.step import disagreement
from moe_plugin_recipes.cli import main

T, H, K = 64, 128, 2
SMALL = ["--shape", f"{H},64,64,8,{K}", "--tokens", str(T), "--routing", "skewed", "--samples", "1", "--json"]
pytestmark = pytest.mark.usefixtures("quick_workers")


def bench(capfd, *options, common=SMALL):
    code = main(["bench", *common, *options])
    out, err = capfd.readouterr()
    assert code == 0 and "failed" not in err and "uncounted" not in err, err
    return {row["label"]: row for row in json.loads(out)}, err


@pytest.mark.slow
def test_layers_in_bf16_with_main_grad(capfd):
    gpu = torch.cuda.is_available()
    peers = ["moe-plugin-grouped_mm", "megatron-allgather", "grouped_mm"]
    rows, err = bench(capfd, "--dtype", "bf16", "--main-grad", "--peers", *peers, *([] if gpu else ["liger"]))
    assert list(rows) == ["floor", "moe-plugin", "megatron", *peers]
    assert gpu or "missing: liger" in err
    assert rows["moe-plugin-grouped_mm"]["variant"] == "grouped_mm experts"
    for name, row in rows.items():
        assert isinstance(row["ms"], float) and row["imbalance"] == 3 and "torch" in row["versions"]
        if name != "floor":
            assert 0 < row["error"] < 2e-2 and 0 < row["held_bytes"] <= row["peak_bytes"]
        assert gpu or (row["kernel_launches"], row["host_waits"]) == (None, None)


TINY = (
    "model.layers=1 model.hidden_size=32 model.sequence_length=16 moe.expert_width=16 moe.shared_width=16 "
    "train.global_batch=4 train.micro_batch=2 monitor.every=2"
)


@pytest.mark.parametrize(
    "recipe",
    [
        f"olmo-tiny {TINY} moe.z_loss_coeff=0.01 moe.balance.coeff=0.3",
        pytest.param(f"olmo-tiny {TINY} train.precision=bf16 moe.shared_gate=true", marks=pytest.mark.slow),
        pytest.param(f"deepseek-tiny {TINY} model.layers=2 moe.balance.coeff=0", marks=pytest.mark.slow),
    ],
)
def test_a_training_step_agrees_with_stock_before_it_is_timed(recipe, capfd):
    rows, _ = bench(capfd, "--step", *recipe.split(), common=["--samples", "1", "--json"])
    assert list(rows) == ["megatron", "moe-plugin"] and rows["megatron"]["variant"] != rows["moe-plugin"]["variant"]
    assert 0 < rows["moe-plugin"]["error"] < (0.1 if "bf16" in recipe or torch.cuda.is_available() else 1e-4)
    for row in rows.values():
        assert row["tokens_per_s"] == pytest.approx(64_000 / row["ms"]) and row["imbalance"] > 1
        assert row["peak_bytes"] > 16 * 2 * 256 * 32, "the embeddings' weights, gradients and moments"
    assert [target["bound"] for target in rows["moe-plugin"]["targets"]] == ["under 0.02"]


@pytest.mark.parametrize("wrong", [{"loss": 5.1}, {"router gradient": 2.3}, {"loss": float("nan")}])
def test_a_step_that_differs_is_named(wrong):
    right = {"loss": 5.0, "router gradient": 2.0}
    assert disagreement([right, right | wrong], [right, right], "bf16")[1].startswith(f"step 2's {next(iter(wrong))}")


def test_dispatchers_move_the_bytes_that_their_designs_imply(capfd):
    rows, _ = bench(capfd, "--dispatchers", "--ranks", "2", "--dtype", "fp32")
    assert len(rows) == 8
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    row, exchanges = 4 * H, 4  # dispatch and combine, forward and backward
    problems = [make_problem(Shape("", H, 64, 64, 8, K), T, "skewed", torch.float32, device, rank) for rank in (0, 1)]
    crossing = sum(int((problem.experts // 4 != rank).any(1).sum()) for rank, problem in enumerate(problems))
    for name, figures in rows.items():
        assert (figures["dropped"] > 0) == name.endswith("capped")
        assert (figures["peer_memory_bytes"] > 0) == ("rowwise" in name)
        assert figures["caveat"] or figures["gpus"] == 2
        if "allgather" in name:
            moved = T
            assert figures["buffer_bytes"] == 2 * T * row
        elif name.endswith("capped"):
            assert figures["buffer_bytes"] <= 2 * T * row
            assert figures["bytes_sent"] <= rows[name.removesuffix(" capped")]["bytes_sent"]
            continue
        elif name.startswith("moe-plugin"):
            moved = crossing / 2
        else:
            moved = T * K // 2  # Both ranks have the same loads, so half of all routes cross.
        assert 1 < figures["bytes_sent"] / (exchanges * moved * row) < 1.05, name  # Weights and counts travel too.
    assert rows["moe-plugin rowwise"]["buffer_bytes"] == 2 * T * row

"""The real command, on a GPU if there is one."""

import json

import pytest
import torch

from moe_plugin_recipes.cli import main

T, H, K = 64, 128, 2
SMALL = ["--shape", f"{H},64,64,8,{K}", "--tokens", str(T), "--routing", "skewed", "--samples", "1", "--json"]


@pytest.fixture(autouse=True)
def keep_logging(monkeypatch):
    monkeypatch.setattr("moe_plugin_recipes.cli._configure_output", lambda: None)


def bench(capfd, *options):
    code = main(["bench", *SMALL, *options])
    out, err = capfd.readouterr()
    assert code == 0 and "failed" not in err and "uncounted" not in err, err
    return {row["label"]: row for row in json.loads(out)}, err


def test_layers_in_bf16_with_main_grad(capfd):
    gpu = torch.cuda.is_available()
    peers = ["megatron-allgather", "grouped_mm"]
    rows, err = bench(capfd, "--dtype", "bf16", "--main-grad", "--peers", *peers, *([] if gpu else ["liger"]))
    assert list(rows) == ["floor", "moe-plugin", "megatron", *peers]
    assert gpu or "missing: liger" in err
    for name, row in rows.items():
        assert isinstance(row["ms"], float) and row["imbalance"] == 3 and "torch" in row["versions"]
        if name != "floor":
            assert 0 < row["error"] < 2e-2 and 0 < row["held_bytes"] <= row["peak_bytes"]
        assert gpu or (row["kernel_launches"], row["host_waits"]) == (None, None)


def test_dispatchers_move_the_bytes_that_their_designs_imply(capfd):
    rows, _ = bench(capfd, "--dispatchers", "--ranks", "2", "--dtype", "fp32")
    assert len(rows) == 8
    row, exchanges = 4 * H, 4  # dispatch and combine, forward and backward
    for name, figures in rows.items():
        assert (figures["dropped"] > 0) == name.endswith("capped")
        assert (figures["peer_memory_bytes"] > 0) == ("rowwise" in name)
        assert figures["caveat"] or figures["gpus"] == 2
        if "allgather" in name:
            moved = T
            assert figures["buffer_bytes"] == 2 * T * row
        elif name.endswith("capped"):
            assert figures["buffer_bytes"] == 1.25 * T * K * row
            assert figures["bytes_sent"] < rows[name.removesuffix(" capped")]["bytes_sent"]
            continue
        else:
            moved = T * K // 2  # Both ranks have the same loads, so half of all routes cross.
        assert 1 < figures["bytes_sent"] / (exchanges * moved * row) < 1.05, name  # Weights and counts travel too.
    assert rows["moe-plugin rowwise"]["buffer_bytes"] == 2 * T * K * row

"""Verdicts on scripted figures, since no test has the card that the targets are for."""

import pytest

from moe_plugin_recipes.bench import report
from moe_plugin_recipes.bench.plan import SHAPES, Case, Settings, StepCase, Workload
from moe_plugin_recipes.loading import load_recipe

MIB = 2**20
GOOD = {"floor": 10, "moe-plugin": 11.9, "megatron": 18, "grouped_mm": 14, "liger": 13, "sonicmoe": 12}


def outcome(name, ms, device="NVIDIA H100 80GB HBM3", noise=0, **figures):
    variant = "Transformer Engine, fused" if name.startswith("megatron") else "other"
    figures |= {"ms_min": ms * (1 - noise), "ms_max": ms * (1 + noise)}
    return {"ms": ms, "variant": variant, "device": device, "ranks": 1, "gpus": 1} | figures


def layers(times, tokens=16384, routing="uniform", **figures):
    load, figures = Workload(SHAPES["fine"], tokens, routing), {"held_bytes": 700 * MIB, "host_waits": 0} | figures
    return {Case(load, name): outcome(name, ms, **figures) for name, ms in times.items() if ms}


def verdicts(outcomes):
    rows = report.rows(outcomes, Settings("cuda", "bf16"))
    return {target["target"]: target["verdict"] for row in rows for target in row["targets"]}


@pytest.mark.parametrize(
    ("times", "figures", "expected"),
    [
        ({}, {}, {}),
        ({"sonicmoe": 13, "megatron": 20}, {"noise": 0.01}, {"time over the floor": "within the noise"}),
        ({"floor": 9.9}, {}, {"time over the floor": "MISSED"}),
        ({"megatron-allgather": 17}, {}, {"speed over Megatron with Transformer Engine": "MISSED"}),
        ({"megatron": 14}, {}, {"speed over Megatron with Transformer Engine": "beyond the floor"}),
        ({}, {"variant": "local experts"}, {"speed over Megatron with Transformer Engine": "not measured"}),
        ({"sonicmoe": 11.8}, {}, {"speed over the fastest other peer": "MISSED"}),
        ({"sonicmoe": None}, {}, {"speed over the fastest other peer": "not measured against sonicmoe"}),
        ({}, {"held_bytes": 705 * MIB}, {"held memory over the least": "MISSED"}),
        ({}, {"host_waits": 1}, {"host waits": "MISSED"}),
        ({}, {"host_waits": None}, {"host waits": "not measured"}),
    ],
)
def test_each_row_of_the_table(times, figures, expected):
    found = verdicts(layers(GOOD | times, **figures))
    assert len(found) == 5 and {name: verdict for name, verdict in found.items() if verdict != "met"} == expected


def test_the_table_is_for_hopper_at_its_own_size():
    assert not verdicts(layers(GOOD, device="NVIDIA A100")) and not verdicts(layers(GOOD, tokens=4096))


@pytest.mark.parametrize(("skewed", "tenfold", "verdict"), [(10.9, 100, "met"), (11.1, 101, "MISSED")])
def test_skew_and_ten_times_the_tokens(skewed, tenfold, verdict):
    outcomes = layers({"moe-plugin": 10}, 4096, held_bytes=10) | layers({"moe-plugin": skewed}, 4096, "skewed")
    assert (
        list(verdicts(outcomes | layers({"moe-plugin": tenfold}, 40960, held_bytes=tenfold)).values()) == [verdict] * 3
    )


@pytest.mark.parametrize(
    ("stock", "share", "expected"),
    [(121, 0.01, ["met", "met"]), (119, 0.03, ["MISSED", "MISSED"]), (121, 0.018, ["met", "within the noise"])],
)
def test_a_whole_step(stock, share, expected):
    figures = {"tokens": 8, "routing": "", "monitor_share": share, "monitor_share_error": 0.002}
    outcomes = {
        StepCase("olmo-small", load_recipe("olmo-small"), name): outcome(name, ms, **figures)
        for name, ms in (("megatron", stock), ("moe-plugin", 100))
    }
    assert list(verdicts(outcomes).values()) == expected

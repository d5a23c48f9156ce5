"""From scripted measurements to the stored entry, and the command's refusals."""

import shlex

import pytest
import torch

from moe_plugin import ConfigError, MoEConfig
from moe_plugin.backend import how_to_measure, shape_of
from moe_plugin_kernels import table
from moe_plugin_kernels.candidates import PRODUCTS, Shape
from moe_plugin_recipes.bench.plan import Job
from moe_plugin_recipes.bench.workers import Workers
from moe_plugin_recipes.cli import _parser, main
from moe_plugin_recipes.plan.job import load_job
from moe_plugin_recipes.tune import layers, products, report
from moe_plugin_recipes.tune.target import Target, of_recipe, of_shapes
from moe_plugin_recipes.tune.tuner import tune

TIMES = {
    "grouped_mm": {"ms": 2.0, "held_ms": 2.3},
    "triton": {"ms": 1.0, "held_ms": 1.9},
    "torch": {"ms": 1.1, "held_ms": 1.25},
    "our winners": {"ms": 10},
    "our grouped_mm": {"ms": 12},
    "megatron": {"ms": 15, "variant": "Transformer Engine, fused"},
    "megatron-cutlass": {"ms": 14},
}


@pytest.fixture(autouse=True)
def own_tables(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("moe_plugin_recipes.cli._configure_output", lambda: None)


@pytest.fixture
def tuned(monkeypatch):
    def run(changes=(), beside_nccl=False):
        def outcome(_, job):
            if not isinstance(job, Job):
                return script[job.candidate] if job.action == "time" else {}
            kernels = {name for _, name in job.case.kernels}
            return script[
                f"our {'grouped_mm' if kernels == {'grouped_mm'} else 'winners'}" if kernels else job.case.name
            ]

        script = TIMES | dict(changes)
        monkeypatch.setattr(Workers, "run", outcome)
        monkeypatch.setattr(products, "candidates", lambda *_: ["torch", "grouped_mm", "triton"])
        monkeypatch.setattr(layers, "grouped_mm_is_fast", lambda *_: True)
        return tune(Target(Shape(16, 16, 4), 64, 2, 0, beside_nccl), samples=3, timeout=1)

    return run


@pytest.mark.parametrize(("beside_nccl", "winner"), [(False, "triton"), (True, "torch")])
def test_held_times_count_only_beside_nccl(beside_nccl, winner, tuned):
    assert tuned(beside_nccl=beside_nccl).entry.choice == dict.fromkeys(PRODUCTS, winner)


def test_the_held_target_is_judged(tuned):
    assert report.text(tuned()).count("held over idle, at most 1.2: 1.90, MISSED") == len(PRODUCTS)


@pytest.mark.parametrize("stock", ["megatron", "megatron-cutlass"])
def test_either_form_of_stock_may_win(stock, tuned):
    assert tuned().entry.beats("transformer_engine")
    tuning = tuned({stock: TIMES[stock] | {"ms": 8}})
    assert not tuning.entry.beats("transformer_engine") and "1.25 times as long" in report.conclusion(tuning)


@pytest.mark.parametrize("layer", [{"ms": 13}, {"failed": "wrong: output"}])
def test_winners_that_lose_or_fail_as_a_layer_give_way_to_the_library(layer, tuned):
    entry = tuned({"our winners": layer}).entry
    assert entry.choice == dict.fromkeys(PRODUCTS, "grouped_mm") and entry.layer_ms["ours"] == 12


@pytest.mark.parametrize("broken", [("our winners", "our grouped_mm"), ("torch", "grouped_mm", "triton")])
def test_nothing_unconfirmed_is_stored(broken, tuned):
    tuning = tuned(dict.fromkeys(broken, {"failed": "it broke"}))  # noqa: RUF024
    assert tuning.entry is None and not list(table.user_folder().iterdir())
    assert report.conclusion(tuning).startswith("Nothing was stored") and "it broke" in report.conclusion(tuning)


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        ("", "Name one thing"),
        ("olmo-tiny --shape fine", "Name one thing"),
        ("olmo-tinny", "Did you mean olmo-tiny?"),
        ("olmo-tiny --dtype bf16", "--dtype is for --shape"),
        ("olmo-tiny moe.experts=megatron", "nothing can be tuned"),
        ("--shape 64,32", "five integers"),
        ("--shape fine --samples 0", "at least 1"),
    ],
)
def test_bad_options_get_one_line(options, hint, capsys):
    assert main(["tune", *options.split()]) == 2
    out, err = capsys.readouterr()
    assert not out and hint in err and err.count("\n") == 1


def test_a_cache_that_cannot_be_written_is_refused_before_any_work(tmp_path, capsys, monkeypatch):
    (tmp_path / "moe-plugin").write_text("a file")
    monkeypatch.delattr(Workers, "run")
    assert main(["tune", "olmo-tiny"]) == 2 and "Set XDG_CACHE_HOME" in capsys.readouterr().err


def test_a_lone_expert_is_tuned_under_the_key_that_its_layer_reads():
    recipe = load_job("olmo-tiny", ["parallel.expert=8", "train.global_batch=32"]).recipe
    assert of_recipe(recipe).shape == Shape(96, 96, 1, "swiglu", "float32", "stack", main_grad=True)


@pytest.mark.parametrize(
    ("options", "dtype", "as_gpt_oss"),
    [
        ({}, torch.float32, False),
        ({"activation": "situ_glu", "activation_cap": 4, "activation_up_cap": 25}, torch.float16, False),
        ({"activation": "quick_geglu", "activation_clamp": 7, "activation_offset": 1}, torch.bfloat16, True),
    ],
)
def test_the_command_that_auto_names_tunes_the_layers_own_shape(options, dtype, as_gpt_oss):
    shape = shape_of(MoEConfig(32, 16, 8, 2, **options), 4, 16, dtype, transposed=as_gpt_oss, interleaved=as_gpt_oss)
    words = shlex.split(how_to_measure(shape).split("`")[1].replace("TOP_K", "2"))[1:]
    assert [str(target.shape) for target in of_shapes(_parser().parse_args(words), gpu=True)] == [str(shape)]


@pytest.mark.parametrize("text", ["swish", "swiglu clamp", "swiglu limit=3", "relu interleaved", " "])
def test_an_unknown_activation_is_refused(text):
    with pytest.raises(ConfigError, match="give one of swiglu"):
        of_shapes(_parser().parse_args(["tune", "--shape", "fine", "--activation", text]), gpu=False)

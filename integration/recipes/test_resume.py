"""A run saved at one layout goes on at another, optimizer state and bias included."""

import contextlib
import io
import shutil

import pytest
import torch
from megatron.core.distributed import DistributedDataParallelConfig
from tokenizers import Tokenizer, models, pre_tokenizers

from integration.ranks import run_ranks
from integration.recipes.runs import as_torchrun, assert_same_curve, command, metrics, train, train_here

# The rate is high and the bias fast, so that lost moments or a lost bias show within two steps.
RECIPE = (
    "moe.balance.scope=exact_global moe.bias.rate=0.02 model.dense_layers=1 train.lr=0.01 train.checkpoint_every=2 "
    "train.validate_every=2 train.micro_batch=4"
)
SHARDED = "parallel.distributed_optimizer=true"
OVERLAPPED = f"{SHARDED} parallel.overlap_grad_reduce=true parallel.overlap_param_gather=true"
KEYS = ("loss", "grad_norm", "val_loss", "imbalance", "lr")


def cut_back(source, folder):
    """A copy of a finished run, as a kill after step 3 would have left it."""
    shutil.copytree(source, folder)
    shutil.rmtree(folder / "checkpoints" / "step-00000004")
    lines = (folder / "metrics.jsonl").read_text().splitlines(keepends=True)
    (folder / "metrics.jsonl").write_text("".join(lines[:3]) + lines[3][:20])
    return folder


def train_in_small_buckets(*commands):
    """Megatron's default bucket holds a whole tiny model, and a padded bucket is where 0.16 scrambles state."""
    DistributedDataParallelConfig.__post_init__ = lambda self: setattr(self, "bucket_size", 1000)
    train_here(*commands)


@pytest.mark.parametrize(
    ("saved", "resumed"),
    [
        pytest.param((2, "parallel.expert=2"), [(1, ""), (2, "parallel.pipeline=2")], marks=pytest.mark.slow),
        ((1, SHARDED), [(2, f"{OVERLAPPED} parallel.expert=2 moe.dispatcher=megatron moe.experts=megatron")]),
        (
            (4, f"{OVERLAPPED} parallel.expert=2 parallel.pipeline=2"),
            [(2, f"{SHARDED} parallel.tensor=2 parallel.expert_tensor=2")],
        ),
    ],
    ids=["plain", "to-stock-experts", "sharded"],
)
def test_resumes_at_another_layout(saved, resumed, tmp_path):
    whole = tmp_path / "whole"
    run_ranks(saved[0], train_in_small_buckets, command(whole, f"{RECIPE} {saved[1]}"))
    for index, (world, layout) in enumerate(resumed):
        folder = cut_back(whole, tmp_path / str(index))
        run_ranks(world, train_in_small_buckets, command(folder, f"{RECIPE} {layout}"))
        assert_same_curve(metrics(folder), metrics(whole), keys=KEYS, name=layout)


def resume_in_place(root):
    for precision in ("fp32", "bf16", "fp16"):
        recipe = f"{RECIPE} model.dropout=0.1 train.precision={precision} train.validate_every=3"
        train_here(command(root / precision, recipe))
        train_here(command(cut_back(root / precision, root / f"{precision}-again"), recipe))
        assert_same_curve(metrics(root / f"{precision}-again"), metrics(root / precision), 0, KEYS, precision)


def test_resumes_exactly_under_dropout_in_every_precision(tmp_path):
    run_ranks(1, resume_in_place, tmp_path)


def go_on_from(root):
    from moe_plugin_recipes.cli import main

    first = root / "first"
    train_here(command(first, f"{RECIPE} train.decay=constant train.keep_checkpoints=0"))
    middle = first / "checkpoints" / "step-00000002"
    branch = f"{RECIPE} train.decay=constant train.resume_from={middle}"
    train_here(
        command(root / "same", branch),
        command(root / "stronger", f"{branch} moe.balance.coeff=1"),
        command(root / "weights", f"{RECIPE} train.init_from={first} train.steps=1"),
        command(first, f"{RECIPE} train.decay=constant train.steps=7 train.keep_checkpoints=2"),
        command(root / "straight", f"{RECIPE} train.decay=constant train.steps=7"),
    )
    as_torchrun()
    before = (first / "metrics.jsonl").read_bytes()
    assert main(command(first, f"{RECIPE} train.steps=7")) == 0
    assert (first / "metrics.jsonl").read_bytes() == before


def test_branches_extends_and_starts_from_weights(tmp_path):
    run_ranks(1, go_on_from, tmp_path)
    first, same, stronger = (metrics(tmp_path / name) for name in ("first", "same", "stronger"))
    assert_same_curve(same, first[2:4], 0, KEYS)
    assert_same_curve(first, metrics(tmp_path / "straight"), 0, KEYS)
    assert stronger[0]["loss"] == same[0]["loss"]
    assert stronger[0]["balance_loss_weighted"] == pytest.approx(100 * same[0]["balance_loss_weighted"])
    assert stronger[1]["loss"] != same[1]["loss"]
    assert metrics(tmp_path / "weights")[0]["loss"] < first[2]["loss"] < first[0]["loss"]
    kept = sorted(path.name for path in (tmp_path / "first" / "checkpoints").iterdir())
    assert kept == ["step-00000006", "step-00000007"]
    state = torch.load(tmp_path / "first" / "checkpoints" / kept[-1] / "trainer.pt", weights_only=True)
    assert (state["global_step"], state["moe_plugin"]["version"]) == (7, 1)


def refusals(folder, changes):
    from moe_plugin_recipes.cli import main

    train_here(command(folder, f"{RECIPE} train.steps=2"))
    before, errors = (folder / "recipe.yaml").read_bytes(), []
    for change in changes:
        with contextlib.redirect_stderr(io.StringIO()) as stderr:
            assert main(command(folder, f"{RECIPE} {change}")) == 2, change
        errors.append(stderr.getvalue())
    assert (folder / "recipe.yaml").read_bytes() == before
    return errors


def test_a_resume_that_would_change_the_meaning_names_the_key(tmp_path):
    text = tmp_path / "other.txt"
    text.write_text("other words " * 1000)
    tokenizer = Tokenizer(models.WordLevel({"other": 0, "<|endoftext|>": 1}, unk_token="other"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    changes = {
        "moe.num_experts=4": "moe.num_experts=4 differs from the 8",
        "moe.merge=routed_unit_sum": "moe.merge=",
        "moe.score=sigmoid": "moe.score=sigmoid differs",
        "train.global_batch=16": "train.global_batch=16 differs",
        SHARDED: "parallel.distributed_optimizer=True differs",
        f"data.path={text}": "data.path gives other tokens",
        "model.rope_base=500": "model.rope_base=500.0 differs",
        f"run_dir={tmp_path / 'branch'} train.resume_from={tmp_path / 'run'} train.steps=2": "set train.steps above",
        f"data.tokenizer={tmp_path} data.path={text}": "data.tokenizer's vocabulary=2 differs from the 256",
        "moe.bias.rate=0": "set moe.bias.frozen=true",
        "model.dense_width=64": "model.dense_width=64 differs from the 60",
    }
    (errors,) = run_ranks(1, refusals, tmp_path / "run", list(changes))
    for error, expected in zip(errors, changes.values(), strict=True):
        assert expected in error.splitlines()[-1]


def test_a_bias_can_be_turned_on_or_frozen_at_a_resume(tmp_path):
    plain = RECIPE.replace("moe.bias.rate=0.02", "")
    train(
        1,
        command(tmp_path, f"{plain} train.steps=2"),
        command(tmp_path, f"{RECIPE} train.steps=3"),
        command(tmp_path, f"{plain} moe.bias.frozen=true train.steps=4"),
    )
    biases = run_ranks(1, read_biases, tmp_path)[0]
    assert biases[2] is None
    assert biases[3].abs().max() == pytest.approx(0.02)
    assert torch.equal(biases[3], biases[4])


def read_biases(folder):
    from megatron.core.dist_checkpointing import load_plain_tensors

    from moe_plugin.megatron import run_on_cpu

    run_on_cpu()
    tensors = {step: load_plain_tensors(str(folder / "checkpoints" / f"step-{step:08d}")) for step in (2, 3, 4)}
    return {step: found.get("decoder.layers.1.mlp.router.expert_bias") for step, found in tensors.items()}

"""The command as a user types it, and what it learns."""

import contextlib
import gc
import io
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from integration.ranks import run_ranks
from integration.recipes.runs import as_torchrun, assert_same_curve, command, metrics, train, train_here
from moe_plugin_recipes.training.record import RunRecord

COMMAND = Path(sys.executable).with_name("moe-plugin")


def run(*arguments):
    done = subprocess.run([*map(str, arguments)], capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr
    return done


def train_aloud(arguments):
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        train_here(arguments)
    return stdout.getvalue()


@pytest.mark.slow
def test_it_learns_below_the_unigram_entropy_and_logs_everywhere(tmp_path):
    settings = ["train.steps=120", "train.global_batch=8", "train.micro_batch=8", f"run_dir={tmp_path}"]
    settings += ["model.layers=2", "model.sequence_length=64", "log.loggers=[{name: CSVLogger, args: {name: table}}]"]
    (stdout,) = run_ranks(1, train_aloud, ["train", "olmo-tiny", *settings])
    loss, entropy = map(float, re.search(r"loss: (\S+) nats.*entropy: (\S+) nats", stdout).groups())
    assert loss < entropy - 0.5
    assert re.search(r"120/120.*loss \d.*tokens/s.*imbalance \d", stdout)
    rows = metrics(tmp_path)
    assert [row["step"] for row in rows] == list(range(1, 121))
    assert rows[-1]["val_loss"] == pytest.approx(loss, abs=1e-3)
    rates = [row["lr"] for row in rows]
    assert rates[:6] == pytest.approx([4e-3 * step / 6 for step in range(1, 7)])
    assert rates[-1] == pytest.approx(4e-4)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx([row["loss"] for row in rows[9::10]])
    assert "grad_norm" in (tmp_path / "table" / "version_0" / "metrics.csv").read_text()


@pytest.mark.slow
def test_it_starts_its_own_ranks_and_runs_under_torchrun(tmp_path):
    settings = "moe.balance.coeff=0 train.steps=2 train.micro_batch=4"
    train(1, command(tmp_path / "one", settings, "deepseek-tiny"))
    run(COMMAND, *command(tmp_path / "own", f"{settings} parallel.devices=2 parallel.expert=2", "deepseek-tiny"))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    arguments = command(tmp_path / "torchrun", settings, "deepseek-tiny")
    run(*torchrun, "--nproc-per-node=2", "-m", "moe_plugin_recipes", *arguments)
    for name in ("own", "torchrun"):
        assert_same_curve(metrics(tmp_path / name), metrics(tmp_path / "one"), name=name)


@pytest.mark.slow
def test_each_mechanism_brings_a_skewed_router_back(tmp_path):
    """Ten unbalanced steps skew the router. Three runs then branch from that checkpoint."""
    batch = "train.global_batch=32 train.micro_batch=32"
    settings = f"{batch} train.lr=0.004 train.decay=constant train.warmup_fraction=0 moe.balance.coeff=0"
    mechanisms = {"none": "", "loss": "moe.balance.coeff=0.1", "bias": "moe.bias.rate=0.01"}
    branch = f"{settings} train.steps=110 train.resume_from={tmp_path / 'start'}"
    branches = (command(tmp_path / name, f"{branch} {flags}") for name, flags in mechanisms.items())
    train(1, command(tmp_path / "start", f"{settings} train.steps=10"), *branches)
    curves = {name: [row["imbalance"] for row in metrics(tmp_path / name)] for name in mechanisms}
    for name in ("loss", "bias"):
        assert curves[name][0] == curves["none"][0] > 3
        assert max(curves[name][-25:]) < min(curves[name][0], *curves["none"][-25:]), name


def diverge(folder):
    from moe_plugin_recipes.cli import main

    as_torchrun()
    return main(command(folder, "train.lr=1e30 train.checkpoint_every=1 train.steps=9"))


def test_a_diverged_step_stops_the_run_and_is_not_saved(tmp_path):
    assert run_ranks(1, diverge, tmp_path) == [1]
    *saved, last = metrics(tmp_path)
    assert None in (last["loss"], last["grad_norm"])
    assert max(path.name for path in (tmp_path / "checkpoints").iterdir()) == f"step-{len(saved):08d}"


def live_objects(folder):
    """Counts of tensors and of all objects, at the same point of two late rounds of logging, validating and saving."""
    counts = []

    def count(_, trainer, *__):
        if trainer.global_step in (12, 36):
            gc.collect()
            objects = gc.get_objects()
            counts.append((sum(issubclass(type(item), torch.Tensor) for item in objects), len(objects)))

    gc.freeze()  # The libraries' millions of objects are of no interest.
    RunRecord.on_train_batch_start = count
    rounds = "train.checkpoint_every=6 train.validate_every=6 train.keep_checkpoints=1 monitor.every=3 log.every=3"
    layer = "moe.bias.rate=0.01 moe.balance.scope=exact_global moe.capacity.policy=rank"
    train_here(command(folder, f"train.steps=37 train.micro_batch=4 {rounds} {layer}"))
    return counts


@pytest.mark.slow
def test_a_run_holds_on_to_nothing_from_its_steps(tmp_path):
    (((early_tensors, early_objects), (late_tensors, late_objects)),) = run_ranks(1, live_objects, tmp_path)
    assert late_tensors == early_tensors > 0
    assert late_objects - early_objects < 24  # Less than one a step.

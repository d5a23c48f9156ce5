"""Runs `moe-plugin train` on ranks that look to it as if torchrun had started them."""

import json
import os
from pathlib import Path

import pytest
import torch.distributed as dist

from integration.ranks import run_ranks

SMALL = (
    "model.layers=2 model.hidden_size=32 model.sequence_length=32 moe.expert_width=24 moe.shared_width=12 "
    "train.global_batch=8 train.micro_batch=2 train.steps=4 train.validation_batches=1 log.progress=false "
    "log.tensorboard=false parallel.accelerator=cpu"
)


def command(folder, overrides="", recipe="olmo-tiny"):
    return ["train", recipe, *SMALL.split(), f"run_dir={folder}", *overrides.split()]


def as_torchrun():
    rank, world = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=world, LOCAL_WORLD_SIZE=world, GROUP_RANK="0")
    os.environ.update(TORCHELASTIC_RUN_ID="test", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")


def train_here(*commands):
    from moe_plugin_recipes.cli import main

    as_torchrun()
    for arguments in commands:
        assert main(arguments) == 0, arguments


def train(world, *commands):
    run_ranks(world, train_here, *commands)


def metrics(folder):
    return [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]


def assert_same_curve(actual, expected, tolerance=1e-4, keys=("loss", "grad_norm", "val_loss"), name=""):
    assert [row["step"] for row in actual] == [row["step"] for row in expected], name
    for row, reference in zip(actual, expected, strict=True):
        for key in reference.keys() & set(keys):
            assert row[key] == pytest.approx(reference[key], rel=tolerance, abs=0), f"{name}: {key}, step {row['step']}"

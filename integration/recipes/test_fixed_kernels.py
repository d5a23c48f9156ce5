"""A run takes the kernels that rank 0's table gave at its start, on all ranks and in every resume."""

import json
import logging
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from integration.ranks import run_ranks
from integration.recipes.runs import as_torchrun, command
from moe_plugin import backend, experts
from moe_plugin_kernels import table
from moe_plugin_kernels.candidates import PRODUCTS, Shape
from moe_plugin_recipes.cli import main

SHAPE = Shape(32, 24, 4, "swiglu", "float32", "separate", main_grad=True)
TUNED = dict(zip(PRODUCTS, ["grouped_mm", "torch"] * 3, strict=True))
RETUNED = dict.fromkeys(PRODUCTS, "grouped_mm")


def history(folder):
    """For each start of the run: its status, the kernels that really ran on this rank, and the warnings."""
    as_torchrun()
    os.environ["XDG_CACHE_HOME"] = str(folder / f"cache-{dist.get_rank()}")  # as on nodes with their own disks
    record, found = folder / "run/kernels.json", {}

    def start(name, overrides=""):
        backend.measurement.cache_clear()
        dist.barrier()
        keys = f"model.layers=1 parallel.expert=2 train.validation_batches=0 train.steps={len(found) + 1} {overrides}"
        with (
            mock.patch.object(experts, "routed_experts", wraps=experts.routed_experts) as ran,
            mock.patch.object(logging.getLogger("moe_plugin_recipes.tune.training"), "warning") as warning,
        ):
            status = main(command(folder / "run", keys))
        kernels = {call.kwargs["kernels"][: len(PRODUCTS)] for call in ran.call_args_list}
        found[name] = status, [dict(zip(PRODUCTS, each, strict=True)) for each in kernels], str(warning.call_args)
        dist.barrier()

    def edit(**changes):
        if dist.get_rank() == 0:
            record.write_text(json.dumps(json.loads(record.read_text()) | changes))

    if dist.get_rank() == 0:
        table.store(SHAPE, torch.device("cpu"), table.Entry(TUNED, {"ours": 1}, 64))
    start("first")
    table.store(SHAPE, torch.device("cpu"), table.Entry(RETUNED, {"ours": 1}, 64))
    start("retuned")
    start("branch", f"run_dir={folder / 'branch'} train.resume_from={folder / 'run'}")
    start("other options", "moe.kernels.down=torch")
    edit(kernels=RETUNED | {"down": "triton_of_an_older_release"})
    start("removed candidate", "moe.kernels.down=torch")
    edit(kernels=None)
    start("damaged", "moe.kernels.down=torch")
    edit(version=2)
    start("newer")
    return found


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_ranks(2, history, tmp_path_factory.mktemp("kernels"))


@pytest.mark.parametrize("start", ["first", "retuned", "branch"])
def test_all_ranks_keep_the_first_choice(start, ranks):
    assert [rank[start] for rank in ranks] == [(0, [TUNED], "None")] * 2


@pytest.mark.parametrize(
    ("start", "cause"),
    [("other options", "other options"), ("removed candidate", "is unknown"), ("damaged", "cannot be kept")],
)
def test_a_record_that_cannot_be_followed_gives_a_new_choice_and_a_warning(start, cause, ranks):
    (status, (kernels,), warning), other = (rank[start] for rank in ranks)
    assert status == 0 and kernels["down"] == "torch" and other[1] == [kernels] and cause in warning


def test_a_newer_record_stops_every_rank(ranks):
    assert [rank["newer"][:2] for rank in ranks] == [(2, [])] * 2


@pytest.mark.gpu
def test_a_run_on_a_gpu_tunes_once(tmp_path):
    def train(steps):
        keys = f"parallel.accelerator=gpu train.precision=bf16 moe.shared_width=16 train.steps={steps}"
        arguments = [sys.executable, "-m", "moe_plugin_recipes", *command(tmp_path / "run", keys)]
        return subprocess.check_output(arguments, text=True, env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)})

    assert "and stored in" in train(2)
    (entry,) = tmp_path.glob("moe-plugin/kernels/*.json")
    entry.unlink()
    assert "keep this run's kernels" in train(4) and not entry.exists()

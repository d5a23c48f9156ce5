"""A run takes the kernels that rank 0's table gave at its start, on all ranks and in every resume."""

import json
import logging
import os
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

SHAPE = Shape(32, 24, 4, "swiglu", "float32", "stack", main_grad=True)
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
    edit(version=2)
    start("newer")
    return found


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_ranks(2, history, tmp_path_factory.mktemp("kernels"))


@pytest.mark.parametrize("start", ["first", "retuned", "branch"])
def test_all_ranks_keep_the_first_choice(start, ranks):
    assert [rank[start] for rank in ranks] == [(0, [TUNED], "None")] * 2


def test_other_options_choose_anew_with_a_warning(ranks):
    (status, (kernels,), warning), other = (rank["other options"] for rank in ranks)
    assert status == 0 and kernels["down"] == "torch" and other[1] == [kernels] and "other options" in warning


def test_a_newer_record_stops_every_rank(ranks):
    assert [rank["newer"][:2] for rank in ranks] == [(2, [])] * 2

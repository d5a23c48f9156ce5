"""What earlier releases stored still opens. Add a folder to `stored/` for a new version, and never rewrite one.

`v1/run` trained four steps on Megatron-Core 0.16.1, and then lost its last checkpoint. `v1/import` is a random
Qwen3-MoE, and `v1/import-metrics.jsonl` the log of its first two steps.
"""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from integration.ranks import run_ranks
from integration.recipes.runs import assert_same_curve, metrics, train_here
from moe_plugin.diagnostics import read_routing

STORED = Path(__file__).parent / "stored"
each_version = pytest.mark.parametrize("version", sorted(path.name for path in STORED.iterdir()))


def train_in(folder, arguments):
    os.chdir(folder)
    train_here(["train", *arguments.split()])


@each_version
def test_a_stored_run_goes_on_along_its_curve(version, tmp_path):
    stored, folder = STORED / version / "run", shutil.copytree(STORED / version, tmp_path / "copy")
    run_ranks(1, train_in, folder, "run/recipe.yaml")
    before, after = metrics(stored), metrics(folder / "run")
    assert after[:2] == before[:2] and after[2] != before[2], "only the last two steps must run again"
    assert_same_curve(after, before, keys=("loss", "grad_norm", "val_loss", "lr", "balance_loss"))
    assert read_routing(folder / "run").metric_names == read_routing(stored).metric_names
    for name in ("requested", "bias", "centred_product"):
        np.testing.assert_allclose(read_routing(folder / "run")[name], read_routing(stored)[name], rtol=1e-3)


def test_a_stored_run_does_not_resume_under_positions_that_its_release_did_not_have(tmp_path):
    folder = shutil.copytree(STORED / "v1", tmp_path / "copy")
    with pytest.raises(AssertionError, match=r"model\.rope_fraction=0\.5"):
        run_ranks(1, train_in, folder, "run/recipe.yaml model.rope_fraction=0.5")
    assert metrics(folder / "run") == metrics(STORED / "v1/run")


@each_version
def test_a_stored_import_trains_along_its_curve(version, tmp_path):
    folder = shutil.copytree(STORED / version, tmp_path / "copy")
    settings = "data.path=text.txt model.sequence_length=16 parallel.accelerator=cpu train.steps=2"
    batches = "train.global_batch=4 train.micro_batch=2 train.validation_batches=1"
    run_ranks(1, train_in, folder, f"import/recipe.yaml {settings} {batches}")
    expected = [json.loads(line) for line in (folder / "import-metrics.jsonl").read_text().splitlines()]
    assert_same_curve(metrics(folder / "import/run"), expected)

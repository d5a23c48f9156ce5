"""A run that is ruined, or loses its folder or its reader, says so in its status. Nothing good is overwritten."""

import contextlib
import functools
import io
import json
import os
import shutil
import sys
from unittest import mock

import pytest

from integration.ranks import run_ranks
from integration.recipes.jobs import checkpoints
from integration.recipes.runs import as_torchrun, command, metrics, train_here
from moe_plugin.lightning import checkpoint
from moe_plugin_recipes import cli
from moe_plugin_recipes.data import open_corpus
from moe_plugin_recipes.training.record import RunRecord

TINY = "model.layers=1 model.sequence_length=8 train.global_batch=2 moe.num_experts=4"
UNVALIDATED = "train.validation_batches=0 train.checkpoint_every=1 train.keep_checkpoints=1"


def attempt(folder, overrides=""):
    """The command's status, and what it wrote to stderr."""
    as_torchrun()
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        return cli.main(command(folder, f"{TINY} {overrides}")), stderr.getvalue()


def in_step(number, action):
    def hook(_, trainer, *__):
        if trainer.global_step + 1 == number:
            action()

    return mock.patch.object(RunRecord, "on_train_batch_start", hook)


def ruin_weights_in_step(number):
    """They stay finite, and so are saved, but the next forward overflows."""
    end = RunRecord.on_train_batch_end

    def hook(self, trainer, module, *rest):
        if trainer.global_step == number:
            for weight in module.parameters():
                weight.data.mul_(1e20)
        end(self, trainer, module, *rest)

    return mock.patch.object(RunRecord, "on_train_batch_end", hook)


def endless_skips(folder):
    return attempt(folder, "train.precision=fp16 moe.balance.coeff=1e9 train.steps=60")


def nan_validation(folder):
    with ruin_weights_in_step(2):
        return attempt(folder, "train.steps=2 train.checkpoint_every=1 train.keep_checkpoints=1")


def nan_after_a_save(folder):
    with ruin_weights_in_step(2):
        return attempt(folder, "train.checkpoint_every=1 train.keep_checkpoints=1")


def ruined_in_the_last_step(folder):
    with ruin_weights_in_step(3):
        attempt(folder, f"{UNVALIDATED} train.steps=3")


def extended_without_validation(folder):
    for steps in (2, 3):
        attempt(folder, f"{UNVALIDATED} train.steps={steps}")


def replace(folder):
    folder.rename(folder.with_suffix(".moved"))
    (folder / "checkpoints/step-00000002").mkdir(parents=True)
    for name in (".lock", "metrics.jsonl", "checkpoints/step-00000002/trainer.pt"):
        (folder / name).write_text("theirs")


def replaced_in_a_step(folder):
    with in_step(2, lambda: replace(folder)):
        return attempt(folder, "train.checkpoint_every=2 monitor.every=1")


def replaced_in_a_save(folder):
    save = checkpoint.save

    def late(*arguments, **keywords):
        replace(folder)
        return save(*arguments, **keywords)

    with mock.patch.object(checkpoint, "save", late):
        return attempt(folder, "train.checkpoint_every=2")


def vanished(folder):
    with in_step(2, lambda: shutil.rmtree(folder)):
        return attempt(folder)


def closed_stdout(folder):
    reader, writer = os.pipe()
    with open(writer, "w") as pipe, contextlib.redirect_stdout(pipe), in_step(2, lambda: os.close(reader)):
        return attempt(folder, "log.progress=true")


def no_stdout(folder):
    with mock.patch.object(sys, "stdout", None):
        return attempt(folder, "log.progress=true train.steps=1")


def without_the_comment(folder):
    attempt(folder, "train.steps=1")
    (folder / "recipe.yaml").write_text((folder / "recipe.yaml").read_text().partition("\n")[2])
    train_here(["train", str(folder / "recipe.yaml"), "train.steps=2"])


def begun_on_a_card(folder):
    (data := folder.with_suffix(".data")).mkdir()
    (data / "README.md").write_text("A card. " * 20)
    (data / "train.jsonl").write_text(json.dumps({"text": "some words " * 50}))
    with mock.patch.object(cli, "open_corpus", functools.partial(open_corpus, old_selection=True)):
        attempt(folder, f"data.path={data} train.steps=1")
    return attempt(folder, f"data.path={data} train.steps=2")


CASES = (
    *(endless_skips, nan_validation, nan_after_a_save, replaced_in_a_step, replaced_in_a_save, vanished),
    *(closed_stdout, no_stdout, without_the_comment, begun_on_a_card),
    *(ruined_in_the_last_step, extended_without_validation),
)


def run_cases(root):
    return {case.__name__: case(root / case.__name__) for case in CASES}


@pytest.fixture(scope="module")
def ended(tmp_path_factory):
    """A case → its folder and its result."""
    root = tmp_path_factory.mktemp("endings")
    (results,) = run_ranks(1, run_cases, root)
    return lambda case: (root / case.__name__, results[case.__name__])


@pytest.mark.slow
def test_fp16_that_skips_every_step_stops_and_says_why(ended):
    folder, (status, error) = ended(endless_skips)
    assert status == 1 and "fp16" in error.splitlines()[-1] and "skipped" in error.splitlines()[-1]
    assert checkpoints(folder) == []


def test_a_nan_validation_loss_is_not_saved_over_the_good_checkpoint(ended):
    folder, (status, error) = ended(nan_validation)
    assert status == 1 and "Its validation loss is nan" in error
    assert checkpoints(folder) == ["step-00000001"] and metrics(folder)[-1]["val_loss"] is None


def test_a_checkpoint_pushes_out_no_other_until_it_has_given_a_finite_loss(ended):
    folder, (status, error) = ended(nan_after_a_save)
    assert status == 1 and f"train.resume_from={folder}/checkpoints/step-00000001" in error
    assert checkpoints(folder) == ["step-00000001", "step-00000002"]


@pytest.mark.parametrize("case", [ruined_in_the_last_step, extended_without_validation])
def test_a_last_checkpoint_without_validation_pushes_out_no_other_until_the_run_goes_on(ended, case):
    assert checkpoints(ended(case)[0]) == ["step-00000002", "step-00000003"]


@pytest.mark.parametrize("case", [replaced_in_a_step, replaced_in_a_save])
def test_a_job_whose_folder_was_replaced_ends_and_leaves_the_other_alone(ended, case):
    folder, (status, error) = ended(case)
    assert status == 1 and "was replaced by another job's folder" in error
    assert [path.read_bytes() for path in folder.rglob("*") if path.is_file()] == [b"theirs"] * 3


def test_a_vanished_folder_is_called_that(ended):
    folder, (status, error) = ended(vanished)
    assert status == 1 and "has vanished" in error and "space" not in error and not folder.exists()


@pytest.mark.parametrize(("case", "last"), [(closed_stdout, "step-00000004"), (no_stdout, "step-00000001")])
def test_training_goes_on_without_a_reader(ended, case, last):
    folder, result = ended(case)
    assert result == (0, "") and checkpoints(folder) == [last]


def test_a_recipe_without_its_first_comment_resumes(ended):
    assert checkpoints(ended(without_the_comment)[0]) == ["step-00000001", "step-00000002"]


def test_a_run_that_began_on_a_datasets_card_goes_on_with_the_same_tokens(ended):
    folder, (status, error) = ended(begun_on_a_card)
    assert status == 0 and "goes on with the files that it began with" in error
    assert [row["step"] for row in metrics(folder)] == [1, 2]

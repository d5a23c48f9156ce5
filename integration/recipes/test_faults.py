"""A full disk, a damaged checkpoint, a lost rank, ranks that disagree, and a router that gets NaN."""

import functools
import json
import os
import resource
import shutil
import signal
import time

import pytest
import torch

from integration.recipes.jobs import Job, assert_same_run, at_file_operation, before_step, checkpoints
from integration.recipes.runs import metrics

LONGER = "train.steps=8"


@pytest.fixture
def run(uninterrupted, tmp_path):
    """A copy of the finished run, with checkpoints of steps 4 and 6."""
    return shutil.copytree(uninterrupted.folder, tmp_path / "run")


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_all_say(job, statuses, *phrases):
    """In one line each, with no traceback."""
    assert job.wait() == statuses, job.errors
    for status, error in zip(statuses, job.errors, strict=True):
        if status > 0:
            assert "Traceback" not in error and all(phrase in error.splitlines()[-1] for phrase in phrases), error


def fill_disk(victim, file, room, rank):
    """From when `victim` opens `file`, the system lets none of its files grow beyond `room` bytes."""

    def limit(*_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))

    if rank == victim:
        at_file_operation(limit, file)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("victim", "file", "room"),
    [
        (1, ".partial/__", 2000),
        (0, ".partial/trainer.pt", 500),
        slow(0, ".step-00000008.partial", 500),
        slow(0, ".partial/.metadata", 500),
        slow(0, ".partial/checksums.json", 300),
        slow(0, "metrics.jsonl", 500),
        slow(0, "events.out", 500),
    ],
)
def test_a_full_disk_stops_every_rank_and_spares_the_checkpoints(victim, file, room, run):
    before = contents(run / "checkpoints")
    overrides = f"{LONGER} train.keep_checkpoints=1 log.tensorboard={file == 'events.out'} log.every=1"
    job = Job(run, overrides, functools.partial(fill_disk, victim, file, room))
    assert_all_say(job, [1, 1], "File too large")
    assert contents(run / "checkpoints") == before


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def test_a_damaged_checkpoint_is_set_aside_and_the_run_goes_on_from_the_one_before(run, uninterrupted):
    flip_a_bit(run / "checkpoints/step-00000006/__1_0.distcp")
    damaged = contents(run / "checkpoints/step-00000006")
    notice = Job(run, "train.keep_checkpoints=1").finish().errors[0]
    assert "step-00000006' is damaged: __1_0.distcp does not match" in notice and "step-00000004" in notice
    assert checkpoints(run) == ["damaged-step-00000006", "step-00000006"]
    assert contents(run / "checkpoints/damaged-step-00000006") == damaged
    assert_same_run(run, uninterrupted.folder)


def test_with_no_intact_checkpoint_nothing_is_touched(run):
    (run / "checkpoints/step-00000006/checksums.json").unlink()
    os.truncate(run / "checkpoints/step-00000004/trainer.pt", 100)
    before = contents(run)
    assert_all_say(Job(run), [2, 2], "step-00000006' is damaged: checksums.json is missing", "no intact one")
    assert contents(run) == before


@pytest.mark.slow
def test_a_branch_passes_over_a_damaged_checkpoint_unless_it_was_named(run, tmp_path):
    (run / "checkpoints/step-00000006/metadata.json").unlink()
    before = contents(run)
    named = Job(tmp_path / "named", f"train.init_from={run}/checkpoints/step-00000006")
    assert_all_say(named, [2, 2], "metadata.json is missing")
    assert "is damaged" in Job(tmp_path / "branch", f"train.resume_from={run}").finish().errors[0]
    assert [row["step"] for row in metrics(tmp_path / "branch")] == [5, 6]
    assert contents(run) == before


def lose_rank(how, rank):
    """Rank 1 ends. Rank 0 is stuck as NCCL would be, and any others meet gloo's own errors."""

    def end(_):
        if how == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        raise MemoryError("no room for the activations")

    if rank < 2:
        before_step(1, end if rank == 1 else lambda _: time.sleep(1000))


@pytest.mark.parametrize(("how", "world"), [("killed", 2), slow("raises", 2), slow("killed", 4), slow("raises", 4)])
def test_when_one_rank_ends_all_stop_with_the_cause(how, world, tmp_path):
    job = Job(tmp_path, "train.micro_batch=2", functools.partial(lose_rank, how), world)
    assert job.wait() == [1, -signal.SIGKILL if how == "killed" else 1, *[1] * (world - 2)]
    cause = "died: it was killed" if how == "killed" else "stopped: MemoryError: no room for the activations"
    for error in (job.errors[0], *job.errors[2:]):
        (line,) = error.splitlines()
        assert line.startswith(f"moe-plugin: error: Rank 1 (process {job.ranks[1].pid} on") and cause in line


def test_ranks_with_different_recipes_name_the_key(tmp_path):
    job = Job(tmp_path / "run", ["", "parallel.expert=1"])
    assert_all_say(job, [2, 2], "parallel.expert=1 on rank 1 differs from the 2 on rank 0")
    assert not (tmp_path / "run").exists()


def poison_a_router(rank):
    def poison(module):
        def one_token(_, arguments):
            return (arguments[0].index_fill(0, torch.tensor(0), torch.nan), *arguments[1:])

        module.chunks[0].decoder.layers[1].mlp.router.register_forward_pre_hook(one_token)

    if rank == 1:
        before_step(7, poison)


@pytest.mark.parametrize("monitor", [False, slow(True)])
def test_non_finite_router_input_on_one_rank_is_named_on_all_and_not_saved(monitor, run):
    before = contents(run / "checkpoints")
    job = Job(run, f"{LONGER} train.checkpoint_every=1 monitor.enabled={monitor}", poison_a_router)
    assert_all_say(job, [1, 1], "Step 7 is not finite", "router of layers.1 ", "for 4 tokens")
    assert contents(run / "checkpoints") == before
    assert (metrics(run)[-1]["step"], metrics(run)[-1]["grad_norm"]) == (7, None)
    if monitor:
        assert json.loads((run / "routing/alarms.jsonl").read_text())["kind"] == "nonfinite_scores"


def swap_folders(folder, other, rank):
    def swap(_):
        folder.rename(folder.with_name("moved"))
        other.rename(folder)

    if rank == 0:
        before_step(2, swap)


@pytest.mark.slow
def test_a_job_whose_folder_is_replaced_ends_on_every_rank(run, tmp_path):
    before = contents(run)
    job = Job(tmp_path / "mine", fault=functools.partial(swap_folders, tmp_path / "mine", run))
    assert job.wait() == [1, 1] and all("run_dir=" in error.splitlines()[-1] for error in job.errors), job.errors
    assert contents(tmp_path / "mine") == before

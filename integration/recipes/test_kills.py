"""After `kill -9` or SIGTERM, the same command ends where an uninterrupted run does."""

import contextlib
import functools
import itertools
import multiprocessing
import os
import random
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

from integration.recipes.jobs import (
    HIDDEN,
    RECIPE,
    Job,
    assert_same_run,
    at_call,
    at_file_operation,
    before_step,
    checkpoints,
)
from integration.recipes.runs import command, metrics


def signal_at_file_operation(number, within, count, victim, rank):
    """The signal goes to the rank alone if it kills, and otherwise to whatever the rank has started too."""
    seen = itertools.count()

    def send(event, path):
        if next(seen) == count:
            print(f"signalled before {event} {path}", file=sys.stderr, flush=True)
            (os.kill if number == signal.SIGKILL else os.killpg)(os.getpid(), number)

    if victim in (rank, None):
        at_file_operation(send, within)


def kill_at_call(count, victims, rank):
    seen = itertools.count()

    def kill(frame):
        if next(seen) == count:
            print(f"killed in {frame.f_code.co_qualname}", file=sys.stderr, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

    if rank in victims:
        at_call(kill)


def assert_nothing_left(job):
    sessions = {process.pid for process in job.ranks}
    for process in psutil.process_iter():
        with contextlib.suppress(ProcessLookupError):
            assert os.getsid(process.pid) not in sessions, process


@pytest.mark.parametrize("seed", [n if n == 1 else pytest.param(n, marks=pytest.mark.slow) for n in range(20)])
def test_a_killed_run_resumes_to_the_bit(seed, uninterrupted, tmp_path):
    """Even seeds kill at any function call. Odd ones kill at a file operation of a save or a pruning."""
    chance = random.Random(seed)
    if seed == 1:  # Once the shards are written, and before the checkpoint is whole.
        fault = functools.partial(signal_at_file_operation, signal.SIGKILL, ".step-00000004.partial/__", 1, 0)
    elif seed % 2:
        count = chance.randrange(uninterrupted.file_operations)
        fault = functools.partial(signal_at_file_operation, signal.SIGKILL, HIDDEN, count, 0)
    else:  # The number of calls varies a little with the garbage collector.
        count = chance.randrange(uninterrupted.calls * 98 // 100)
        fault = functools.partial(kill_at_call, count, chance.choice([[0], [1], [0, 1]]))
    job = Job(tmp_path, fault=fault)
    statuses = job.wait()
    print(statuses, job.errors, sorted(path.name for path in tmp_path.glob("checkpoints/*")))
    assert -signal.SIGKILL in statuses and 0 not in statuses
    assert_nothing_left(job)
    Job(tmp_path).finish()
    assert_same_run(tmp_path, uninterrupted.folder)
    assert not list(tmp_path.glob("checkpoints/.*"))  # No half-written or half-removed checkpoint keeps its room.


def kill_in_pruning(rank):
    """Once one of the old checkpoint's files has gone."""
    removed = []

    def hook(event, arguments):
        if event == "os.remove" and str(arguments[0]).endswith(".distcp"):
            if removed:
                os.kill(os.getpid(), signal.SIGKILL)
            removed.append(arguments[0])

    sys.addaudithook(hook)


def test_a_kill_in_a_pruning_leaves_only_whole_checkpoints_in_sight(uninterrupted, tmp_path):
    assert Job(tmp_path, "train.keep_checkpoints=1", kill_in_pruning).wait() == [-signal.SIGKILL, 1]
    assert checkpoints(tmp_path) == [".step-00000002.removed", "step-00000004"]
    Job(tmp_path, "train.keep_checkpoints=1").finish()
    assert checkpoints(tmp_path) == ["step-00000006"]
    assert_same_run(tmp_path, uninterrupted.folder)


def terminate_in_step(number, rank):
    if rank == 1:
        before_step(number, lambda _: os.kill(os.getpid(), signal.SIGTERM))


def terminate_in_validation(rank):
    from moe_plugin_recipes.training.record import RunRecord

    RunRecord.on_validation_batch_start = lambda *_: os.kill(os.getpid(), signal.SIGTERM) if rank == 0 else None


def test_sigterm_saves_and_exits_wherever_it_lands(uninterrupted, tmp_path):
    """On one rank in a step, on every rank's process group within a save, and on one rank in a validation."""
    within_a_save = functools.partial(signal_at_file_operation, signal.SIGTERM, ".step-00000002.partial/__", 0, None)
    for fault, step in ((functools.partial(terminate_in_step, 1), 1), (within_a_save, 3), (terminate_in_validation, 6)):
        job = Job(tmp_path, fault=fault)
        assert job.wait() == [143 if step < 6 else 0] * 2, job.errors  # A run that has finished says so.
        assert (metrics(tmp_path)[-1]["step"], checkpoints(tmp_path)[-1]) == (step, f"step-{step:08d}")
    assert_same_run(tmp_path, uninterrupted.folder, routing=False)  # Each save ends an interval of those files.


def as_typed(arguments, log):
    """The command with no launcher. Its second rank is a new interpreter, as for a user."""
    from moe_plugin_recipes.cli import main

    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    sys.argv = [str(Path(sys.executable).with_name("moe-plugin")), *arguments]
    sys.exit(main())


@contextlib.contextmanager
def with_its_own_ranks(folder, until):
    """Yields the command's process and the rank that it has started, once `until` holds."""
    arguments = command(folder / "run", f"{RECIPE} parallel.devices=2 train.steps=100000 train.checkpoint_every=0")
    parent = multiprocessing.get_context("forkserver").Process(target=as_typed, args=(arguments, folder / "log"))
    parent.start()
    children = []
    try:
        while not (children and until()):
            time.sleep(0.05)
            assert parent.is_alive(), (folder / "log").read_text()
            children = children or psutil.Process(parent.pid).children()
        yield parent, *children
    finally:
        for process in (parent, *children):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


@pytest.mark.slow
def test_the_command_starts_its_own_ranks_and_a_sigterm_to_it_saves(uninterrupted, tmp_path):
    with with_its_own_ranks(tmp_path, (tmp_path / "run/metrics.jsonl").exists) as (parent, child):
        parent.terminate()
        parent.join(120)
        output = (tmp_path / "log").read_text()
        assert parent.exitcode == 143 and not child.is_running(), output
    rows = metrics(tmp_path / "run")
    assert checkpoints(tmp_path / "run") == [f"step-{len(rows):08d}"]
    assert f"after step {len(rows)}, which was saved" in output
    assert rows[0]["loss"] == metrics(uninterrupted.folder)[0]["loss"]


@pytest.mark.slow
def test_a_sigterm_at_start_up_leaves_no_rank_waiting(tmp_path):
    with with_its_own_ranks(tmp_path, lambda: True) as (parent, child):
        parent.terminate()
        parent.join(120)
        deadline = time.monotonic() + 300
        with contextlib.suppress(psutil.NoSuchProcess):
            while child.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline
                time.sleep(0.1)
    assert parent.exitcode == -signal.SIGTERM and not (tmp_path / "run").exists()

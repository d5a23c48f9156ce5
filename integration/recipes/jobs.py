"""A `moe-plugin train` job whose ranks a test may signal, break and outlive, and what such a job leaves on disk."""

import itertools
import multiprocessing
import os
import sys
import tempfile
from multiprocessing.util import Finalize
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from integration import ranks  # noqa: F401  It sets up the fork server.
from integration.recipes.runs import as_torchrun, command, metrics
from moe_plugin.diagnostics.files import read_routing

# Dropout, a moving bias, scheduled coefficients and sharded state: each shows at once if a resume loses it.
RECIPE = (
    "train.steps=6 train.checkpoint_every=2 train.keep_checkpoints=2 train.validate_every=3 train.micro_batch=4 "
    "train.lr=0.01 model.dropout=0.1 moe.bias.rate=[[0,0.02],[6,0.005]] moe.balance.coeff=[[0,0.1],[6,0.01]] "
    "moe.num_experts=4 monitor.every=3 parallel.expert=2 parallel.distributed_optimizer=true"
)
HIDDEN = "checkpoints/."  # Where a checkpoint is while it is written or removed.


class Job:
    """Each rank first calls `fault(rank)`. `overrides` may be a list, with an entry for each rank."""

    def __init__(self, folder, overrides="", fault=None, world=2):
        self._scratch = tempfile.TemporaryDirectory()
        self.logs = Path(self._scratch.name)
        each = [overrides] * world if isinstance(overrides, str) else overrides
        calls = [(r, world, self.logs, command(folder, f"{RECIPE} {each[r]}"), fault) for r in range(world)]
        self.ranks = [multiprocessing.get_context("forkserver").Process(target=_rank, args=call) for call in calls]
        for process in self.ranks:
            process.start()

    def wait(self):
        """Each rank's exit status. Nothing here ends a rank unless the test has failed."""
        try:
            for process in self.ranks:
                process.join(120)
                assert process.exitcode is not None, f"the ranks hung: {self.errors}"
        finally:
            for process in self.ranks:
                process.kill()
        return [process.exitcode for process in self.ranks]

    def finish(self):
        assert not any(self.wait()), self.errors
        return self

    @property
    def errors(self):
        return [(self.logs / f"{rank}.err").read_text() for rank in range(len(self.ranks))]


def _rank(rank, world, logs, arguments, fault):
    from moe_plugin_recipes.cli import main

    os.setsid()  # So that a fault can signal this rank and whatever it has started, and nothing else.
    os.dup2(os.open(logs / f"{rank}.err", os.O_WRONLY | os.O_CREAT), 2)
    torch.set_num_threads(1)
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{logs}/store", world_size=world, rank=rank)
    as_torchrun()
    if fault:
        fault(rank)
    sys.exit(main(arguments))


def before_step(number, action):
    """For a fault: call `action(module)` as step `number`, counted from 1, begins."""
    from moe_plugin_recipes.training.record import RunRecord

    def hook(_, trainer, module, *__):
        if trainer.global_step + 1 == number:
            action(module)

    RunRecord.on_train_batch_start = hook


def at_file_operation(action, within):
    """For a fault: call `action(event, path)` before each time that this process touches a path with `within`."""

    def hook(event, arguments):
        if event in ("open", "os.rename", "os.mkdir", "shutil.rmtree") and within in str(arguments[0]):
            action(event, str(arguments[0]))

    sys.addaudithook(hook)


def at_call(action):
    """For a fault: call `action(frame)` at each Python call once the ranks have met: a clock that no load skews."""
    from moe_plugin_recipes.training.lifeline import Lifeline

    enter = Lifeline.__enter__

    def trace(frame, *_):
        action(frame)

    def enter_and_trace(self):
        enter(self)
        sys.settrace(trace)

    Lifeline.__enter__ = enter_and_trace


def count_moments(folder, rank):
    """A harmless fault, which leaves this rank's numbers of calls and of hidden file operations in `folder`."""
    calls, operations = itertools.count(), itertools.count()
    at_call(lambda _: next(calls))
    at_file_operation(lambda *_: next(operations), HIDDEN)
    Finalize(None, lambda: (folder / str(rank)).write_text(f"{next(calls)} {next(operations)}"), exitpriority=1)


def checkpoints(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def assert_same_run(actual, expected, routing=True):
    """To the bit: the log, the last checkpoint's weights, bias and optimizer, and the routing files."""
    untimed = [[row | {"tokens_per_s": 0} for row in metrics(folder)] for folder in (actual, expected)]
    assert untimed[0] == untimed[1]
    found, wanted = (_tensors(folder / "checkpoints" / checkpoints(expected)[-1]) for folder in (actual, expected))
    assert found.keys() == wanted.keys()
    for kind in ("expert_bias", "exp_avg_sq", "linear_fc1.weight"):
        assert any(kind in key and tensor.any() for key, tensor in wanted.items()), kind
    for key, tensor in wanted.items():
        assert torch.equal(found[key], tensor), key
    if not routing:
        return
    found, wanted = read_routing(actual), read_routing(expected)
    assert found.alarms == wanted.alarms and len(wanted.samples)
    np.testing.assert_array_equal(found.samples, wanted.samples)
    for name in (*wanted.arrays.keys() - {"metrics"}, *wanted.metric_names):
        if not name.endswith("_ms"):
            np.testing.assert_array_equal(found[name], wanted[name], name)


def _tensors(checkpoint):
    with tempfile.NamedTemporaryFile() as file:
        dcp_to_torch_save(checkpoint, file.name)
        return {
            key: value for key, value in torch.load(file.name, weights_only=False).items() if torch.is_tensor(value)
        }

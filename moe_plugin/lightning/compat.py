"""Every use of a private name of Lightning's, with its reason. Checked against 2.6."""

import subprocess
from collections.abc import Callable
from typing import Any

import torch
from lightning.fabric.utilities.init import _materialize_distributed_module
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ModelParallelStrategy


def replace_sigterm_handler(trainer: Trainer, handler: Callable[..., None]) -> None:
    """Lightning's handler starts a collective wherever the signal finds a rank, and no option turns it off."""
    trainer._signal_connector._sigterm_notifier_fn = handler  # type: ignore[method-assign]


def set_received_sigterm(trainer: Trainer, received: bool) -> None:
    """`Trainer.received_sigterm` makes the loops raise `SIGTERMException` after the batch, and has no setter."""
    trainer._signal_connector.received_sigterm = received


def launch_ranks(trainer: Trainer) -> list[subprocess.Popen]:
    """Starts this node's other ranks, unless a launcher has, and returns the list that Lightning's launcher watches.

    Lightning kills this process, without a word, as soon as one in that list leaves with a status other than 0.
    Emptying the list is the only way to stop that.
    """
    launcher: Any = trainer.strategy.launcher
    launcher.launch(lambda: None)
    return launcher.procs


def set_data_parallel_size(strategy: ModelParallelStrategy, size: int) -> None:
    """Its "auto" means the number of nodes, and the number of ranks is not known when the strategy is built."""
    strategy._data_parallel_size = size


def materialize(module: torch.nn.Module, device: torch.device) -> None:
    """What `ModelParallelStrategy.setup` does to a module on the meta device: allocate it, and reset its parameters."""
    _materialize_distributed_module(module, device)

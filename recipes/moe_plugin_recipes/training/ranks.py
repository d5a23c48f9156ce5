"""Starts a run's ranks and joins them, before the Trainer would: they must first agree on how to begin."""

import contextlib
import os
import subprocess
import threading
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.pytorch.strategies import DDPStrategy
from megatron.core import parallel_state

from moe_plugin import ConfigError
from moe_plugin.lightning.compat import launch_ranks
from moe_plugin_recipes.recipe import Parallel
from moe_plugin_recipes.training.lifeline import GRACE, Lifeline

_PARENT = "MOE_PLUGIN_PARENT_PID"  # Tells the ranks that this process starts which one it was.


def cluster_environment(parallel: Parallel) -> ClusterEnvironment:
    if TorchElasticEnvironment.detect():
        return TorchElasticEnvironment()
    if parallel.launched:
        return SLURMEnvironment(auto_requeue=False)
    if parallel.node_count > 1 and not {"MASTER_ADDR", "MASTER_PORT", "NODE_RANK"} <= os.environ.keys():
        raise ConfigError(
            f"parallel.nodes={parallel.node_count} needs a launcher; start the job with torchrun or srun."
        )
    return LightningEnvironment()  # This process starts the node's other ranks.


@contextlib.contextmanager
def joined(trainer: Trainer) -> Iterator[None]:
    """Inside, collectives work and the ranks stop together. A lone rank needs no process group for that."""
    joined_before = dist.is_initialized()
    children = _join(trainer) if trainer.world_size > 1 else []
    try:
        with Lifeline() if trainer.world_size > 1 else contextlib.nullcontext():
            yield
    finally:
        for child in children:
            try:
                child.wait(6 * GRACE)
            except subprocess.TimeoutExpired:
                child.kill()
    if dist.is_initialized() and not joined_before:
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()


def _join(trainer: Trainer) -> list[subprocess.Popen]:
    """Returns the processes that this one has started."""
    strategy: Any = trainer.strategy
    parent, met = os.environ.pop(_PARENT, None), threading.Event()
    if parent is not None:
        threading.Thread(target=_follow, args=(int(parent), met), daemon=True).start()
    os.environ[_PARENT] = str(os.getpid())
    watched = launch_ranks(trainer)
    del os.environ[_PARENT]
    strategy.accelerator.setup_device(strategy.root_device)
    DDPStrategy.setup_distributed(strategy)  # Megatron's groups depend on options that have yet to be compared.
    met.set()
    children = list(watched)
    watched.clear()  # From here on the lifeline reports a rank's end, with its cause.
    return children


def _follow(parent: int, met: threading.Event) -> None:
    """A rank whose parent has ended during start-up would wait half an hour to meet it."""
    while os.getppid() == parent:
        if met.wait(0.5):
            return
    os._exit(1)

"""The part of a Trainer that training and evaluation share: the devices, the strategy and the validation length."""

import logging
import os
import warnings
from typing import Any

import torch
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch import Trainer
from megatron.core.distributed import DistributedDataParallelConfig

from moe_plugin import ConfigError
from moe_plugin.lightning import MegatronStrategy
from moe_plugin_recipes.recipe import Parallel, Recipe
from moe_plugin_recipes.training.ranks import cluster_environment


def prepare_process(parallel: Parallel) -> bool:
    """Returns whether the ranks run on GPUs."""
    _quiet_lightning()
    on_gpu = _on_gpu(parallel)
    if not on_gpu and parallel.ranks_per_node > 1:
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # Gloo's threads spin less when ranks share cores.
    if on_gpu and parallel.tensor * parallel.context > 1:
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # Megatron's tensor collectives overlap only so.
    return on_gpu


def build_trainer(recipe: Recipe, on_gpu: bool, **options: Any) -> Trainer:
    train, parallel = recipe.train, recipe.parallel
    ddp = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        use_distributed_optimizer=parallel.distributed_optimizer,
        overlap_grad_reduce=parallel.overlap_grad_reduce,
        overlap_param_gather=parallel.overlap_param_gather,
    )
    return Trainer(
        strategy=MegatronStrategy(
            train.micro_batch, ddp=ddp, seed=train.seed, cluster_environment=cluster_environment(parallel)
        ),
        accelerator="cuda" if on_gpu else "cpu",
        devices=parallel.ranks_per_node,
        num_nodes=parallel.node_count,
        limit_val_batches=train.validation_batches,
        use_distributed_sampler=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        **options,
    )


def _on_gpu(parallel: Parallel) -> bool:
    found = torch.cuda.device_count() if parallel.accelerator != "cpu" and torch.cuda.is_available() else 0
    if parallel.accelerator == "gpu" and not found:
        raise ConfigError("parallel.accelerator=gpu, but PyTorch finds no CUDA device; set parallel.accelerator=auto.")
    if 0 < found < parallel.ranks_per_node:
        raise ConfigError(
            f"parallel.devices={parallel.ranks_per_node} exceeds this node's {found} visible GPUs; lower it, or set "
            "parallel.accelerator=cpu."
        )
    return found > 0


def _quiet_lightning() -> None:
    """Its advice concerns loaders and loops that the recipe does not use."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    # PyTorch's remarks on how Megatron 0.21 calls it would tell each resumed job that it is not distributed.
    warnings.filterwarnings("ignore", category=UserWarning, module=r"torch\.distributed\.checkpoint\.")

"""Writes a Megatron distributed checkpoint from the ranks' own processes, in stages that fail on all ranks or none.

Megatron's own save leaves the other ranks waiting when a write of rank 0's fails. In 0.16 it also starts helper
processes, which die of a SIGTERM to the job, and which outlive a killed rank with its files and locks still open.
"""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.core import CheckpointingConfig, save_config
from megatron.core.dist_checkpointing.strategies import torch as torch_dist
from typing_extensions import override

from moe_plugin.storage import os_error_behind, writing


def write_shards(shards: dict[str, Any], draft: Path, folder: Path, metadata: dict[str, Any]) -> None:
    """Collective. Messages name the `folder` that `draft` is to become."""
    checked = _Checked("torch_dist", 1)
    with writing(folder):
        try:
            dist_checkpointing.save(shards, str(draft), checked, async_sharded_save=True, content_metadata=metadata)
        except RuntimeError:
            # 0.16 writes this file through C++, which drops the system's reason. Writing on brings it back.
            with open(draft / "common.pt", "ab") as file:
                file.write(bytes(2**16))
            raise
    by_key, _, _ = torch_dist._replace_state_dict_keys_with_sharded_keys(checked.shards, checked.keep_only_main_replica)
    planner = torch_dist.MCoreSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    with writing(folder):
        try:
            dcp.save(torch_dist.mcore_to_pyt_state_dict(by_key, False), storage_writer=_Writer(draft), planner=planner)
        except dcp.CheckpointException as failed:  # PyTorch has told every rank.
            error, _ = next(iter(failed.failures.values()))
            raise error from failed
        if dist.get_rank() == 0:
            save_config(CheckpointingConfig(checked.backend, checked.version), str(draft))


class _Checked(torch_dist.TorchDistSaveShardedStrategy):
    """Keeps the shards that Megatron has checked and prepared, and writes nothing."""

    def async_save(self, sharded_state_dict: dict[str, Any], checkpoint_dir: Path, *_: Any) -> Any:
        """0.17 to 0.19 also pass the name of a writer."""
        self.shards = sharded_state_dict
        return SimpleNamespace(finalize_fns=[])


class _Writer(dcp.FileSystemWriter):
    @override
    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:  # An error travels to the other ranks without its context.
            raise os_error_behind(error) or error from None

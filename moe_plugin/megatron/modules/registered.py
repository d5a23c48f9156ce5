"""A third party's expert module behind Megatron's experts interface."""

from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from moe_plugin.config import MoEConfig
from moe_plugin.dispatch.protocol import Work
from moe_plugin.experts import build_experts, reset_experts
from moe_plugin.megatron.compat.devices import parameter_device
from moe_plugin.megatron.compat.versions import option, trainer_args
from moe_plugin.megatron.modules.experts import work_of

Offsets = tuple[tuple[int, int, int], ...]  # Megatron's (axis, this rank's part, parts)


class RegisteredExperts(nn.Module):
    """Everything in the module's state dict has the local experts on its first axis, which is how it is sharded."""

    def __init__(
        self,
        count: int,
        config: TransformerConfig,
        *,
        options: MoEConfig,
        pg_collection: ProcessGroupCollection,
        **_: Any,
    ) -> None:
        super().__init__()
        options.require(
            "experts",
            pg_collection.expt_tp.size() == 1,
            "is a registered module, whose width cannot be cut; set the expert-tensor parallel size to 1.",
        )
        options.require(
            "experts",
            option(trainer_args(), "optimizer") in (None, "adam", "lion", "sgd"),
            "is a registered module, whose stacked weights a matrix optimizer such as Muon would skip; use Adam.",
        )
        self.config = config
        self.expert_group, self.replica_group = pg_collection.ep, pg_collection.expt_dp
        first_expert = self.expert_group.rank() * count
        with torch.device(parameter_device(config)):
            self.registered = build_experts(options, count, first_expert).to(config.params_dtype)
        if config.perform_initialization:
            reset_experts(self.registered, first_expert)
        for parameter in self.parameters():
            set_tensor_model_parallel_attributes(parameter, True, 0, 1)
            vars(parameter)["allreduce"] = self.expert_group.size() == 1

    def forward(self, rows: Tensor, layout: Tensor | Work, weights: Tensor) -> tuple[Tensor, None]:
        return self.registered(work_of(rows, layout, weights, self.config)), None

    def backward_dw(self) -> None:
        """Weight gradients are never delayed here."""

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Offsets = (), metadata: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        outer = len(sharded_offsets)
        place = *sharded_offsets, (outer, self.expert_group.rank(), self.expert_group.size())
        return {
            key: ShardedTensor.from_rank_offsets(
                key, tensor, *place, replica_id=(0, 0, self.replica_group.rank()), prepend_axis_num=outer
            )
            for key, tensor in self.state_dict(prefix=prefix, keep_vars=True).items()
        }

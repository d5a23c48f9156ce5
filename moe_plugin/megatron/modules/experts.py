"""Our stacked experts behind Megatron's experts interface, with stock's checkpoint keys."""

import functools
import re
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.utils import make_sharded_object_for_checkpoint
from torch import Tensor

from moe_plugin.config import MoEConfig
from moe_plugin.dispatch.protocol import Pieces, Work
from moe_plugin.errors import ConfigError
from moe_plugin.experts import Experts
from moe_plugin.megatron.compat.parameter_gather import finish_parameter_gather
from moe_plugin.megatron.modules.router import parameter_device
from moe_plugin_kernels import SlotOrder

Offsets = tuple[tuple[int, int, int], ...]  # Megatron's (axis, this rank's part, parts)


class StackedExperts(Experts):
    """One rank's experts, each cut to this rank's part of its width."""

    def __init__(
        self,
        count: int,
        config: TransformerConfig,
        *,
        options: MoEConfig,
        pg_collection: ProcessGroupCollection,
        **_: Any,
    ) -> None:
        shards = pg_collection.expt_tp.size()
        options.require(
            "expert_width",
            options.expert_width % shards == 0,
            f"must be a multiple of the {shards} expert-tensor ranks.",
        )
        super().__init__(options, count, options.expert_width // shards, config.params_dtype, parameter_device(config))
        self.expert_group, self.width_group, self.replica_group = (
            pg_collection.ep,
            pg_collection.expt_tp,
            pg_collection.expt_dp,
        )
        self.first_expert = self.expert_group.rank() * count
        self.halves = 2 if options.gated else 1
        # Megatron reduces over the expert replicas, not the dense ones, where `allreduce` is False.
        for parameter, axis, stride in ((self.w1, 1, self.halves), (self.w2, 2, 1)):
            set_tensor_model_parallel_attributes(parameter, True, axis, stride)
            vars(parameter)["allreduce"] = self.expert_group.size() == 1
        self.config = config
        if config.perform_initialization and not self.w1.is_meta:
            self.reset_parameters()
        self.register_load_state_dict_pre_hook(_stack_stock_weights)

    def matrices(self) -> Pieces:
        finish_parameter_gather(self)
        return super().matrices()

    def forward(self, rows: Tensor, layout: Tensor | Work, weights: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        # Megatron's FSDP allocates `main_grad` late, and collects ordinary gradients itself.
        main_grad = all(hasattr(w, "main_grad") and not hasattr(w, "__fsdp_param__") for w in (self.w1, self.w2))
        return super().forward(work_of(rows, layout, weights), main_grad), None

    def backward_dw(self) -> None:
        """Weight gradients are never delayed here."""

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Each expert is drawn whole from a seed of its own, so it does not depend on how experts are spread."""
        device, (hidden, width) = self.w1.device, (self.options.hidden_size, self.options.expert_width)
        seed = int(torch.randint(2**62, (), device="cpu")) + self.first_expert
        generator = torch.cuda.default_generators[device.index] if self.w1.is_cuda else torch.default_generator
        shards, shard = self.width_group.size(), self.width_group.rank()
        with torch.random.fork_rng([device] if self.w1.is_cuda else []):
            for index in range(len(self.w1)):
                generator.manual_seed(seed + index)
                w1, w2 = (
                    torch.empty(self.halves * width, hidden, device=device),
                    torch.empty(hidden, width, device=device),
                )
                self.config.init_method(w1)
                self.config.output_layer_init_method(w2)
                self.w1[index] = w1.view(self.halves, shards, -1, hidden)[:, shard].flatten(0, 1)
                self.w2[index] = w2.view(hidden, shards, -1)[:, shard]

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Offsets = (), metadata: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        """The shards of stock's `linear_fc1 [N,2I,H]` and `linear_fc2 [N,H,I]`, expert by expert as stock cuts them."""
        singleton = bool((metadata or {}).get("singleton_local_shards"))
        replica = (0, 0, self.replica_group.rank())
        state: dict[str, Any] = {}
        for name, linear, halves, axis in (("w1", "linear_fc1", self.halves, 0), ("w2", "linear_fc2", 1, 1)):
            cut = functools.partial(self._shards, sharded_offsets, singleton, halves, axis)
            join = functools.partial(_joined, getattr(self, name).shape)
            # The factory gets the parameter itself: the optimizer finds its state by identity, and cuts it alike.
            state[prefix + name] = ShardedTensorFactory(
                f"{prefix}experts.{linear}.weight", getattr(self, name), cut, join, replica
            )
            for index in range(len(self.w1)):
                # Stock refuses a checkpoint that lacks these, though they are empty without FP8.
                key, offsets = self._place(f"{prefix}experts.{linear}._extra_state", sharded_offsets, singleton, index)
                extra = make_sharded_object_for_checkpoint(None, key, offsets, (0, self.width_group.rank(), replica[2]))
                state[f"{prefix}local_experts.{index}.{linear}._extra_state"] = extra
        return state

    def _place(self, key: str, outer: Offsets, singleton: bool, index: int) -> tuple[str, Offsets]:
        """Where a local expert goes: under a key of its own, or along one more axis."""
        expert = self.first_expert + index
        if singleton:
            head, _, tail = key.rpartition("experts.")
            return f"{head}experts.{expert}.{tail}", outer
        return key, (*outer, (len(outer), expert, self.options.num_experts))

    @torch.no_grad()
    def _shards(
        self,
        outer: Offsets,
        singleton: bool,
        halves: int,
        axis: int,
        key: str,
        stacked: Tensor,
        replica: Any,
        flat: Any,
    ) -> list[ShardedTensor]:
        if flat is not None:
            raise ConfigError(
                "Stacked experts cannot be saved as flattened ranges; use the fully_reshardable optimizer format."
            )
        shards, shard = self.width_group.size(), self.width_group.rank()
        pieces = []
        for index, weight in enumerate(stacked):
            expert_key, offsets = self._place(key, outer, singleton, index)
            for half, piece in enumerate(weight.chunk(halves)):
                apart = singleton and halves == 2  # Gate and up rows are then two tensors, and otherwise one.
                part = (shard, shards) if apart else (half * shards + shard, halves * shards)
                name = expert_key + (("_w", "_v")[half] if apart else "")
                place = (*offsets, (len(offsets) + axis, *part))
                pieces.append(
                    ShardedTensor.from_rank_offsets(
                        name, piece, *place, replica_id=replica, prepend_axis_num=len(offsets)
                    )
                )
        return pieces


def _joined(shape: torch.Size, pieces: list[Tensor]) -> Tensor:
    first, size = pieces[0], pieces[0].nbytes
    # A load writes into the views that `_shards` gave. They need no copy, which would double the experts' memory.
    one_storage = len({piece.untyped_storage().data_ptr() for piece in pieces}) == 1
    in_order = all(p.is_contiguous() and p.data_ptr() == first.data_ptr() + i * size for i, p in enumerate(pieces))
    if one_storage and in_order:
        return first.detach().as_strided((shape.numel(),), (1,)).view(shape)
    return torch.cat([piece.detach() for piece in pieces]).view(shape)


def work_of(rows: Tensor, layout: Tensor | Work, weights: Tensor) -> Work:
    """`layout` is our dispatchers' work, or a stock dispatcher's count of sorted rows for each expert."""
    if isinstance(layout, Tensor):
        weights = weights.reshape(-1, 1)
        layout = Work(rows, weights, _already_sorted(rows, layout))
    return Work(rows, weights.to(torch.promote_types(rows.dtype, torch.float32)), layout.slots, loan=layout.loan)


def _already_sorted(rows: Tensor, counts: Tensor) -> SlotOrder:
    offsets = F.pad(counts.to(rows.device, non_blocking=True).cumsum(0), (1, 0)).int()
    order = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
    return SlotOrder(order, order.masked_fill(order >= offsets[-1], -1)[:, None], offsets)


def _stack_stock_weights(experts: StackedExperts, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Accept the plain state dict of stock's sequential or grouped experts too."""
    for key in [key for key in state if re.fullmatch(re.escape(prefix) + r".*\._extra_state\d*", key)]:
        del state[key]
    for name, linear in (("w1", "linear_fc1"), ("w2", "linear_fc2")):
        for pattern in (f"local_experts.{{}}.{linear}.weight", f"{linear}.weight{{}}"):
            keys = [prefix + pattern.format(index) for index in range(len(experts.w1))]
            if all(key in state for key in keys):
                state[prefix + name] = torch.stack([state.pop(key) for key in keys])

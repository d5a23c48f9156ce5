"""Our kernels on Megatron's own expert modules.

Only the computation is replaced. Parameters, their names and initial values, optimizer state and checkpoints are
inherited, and so are exactly stock's.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.experts import SequentialMLP, TEGroupedMLP
from megatron.core.transformer.spec_utils import ModuleSpec
from torch import Tensor, nn

from moe_plugin.backend import choose_kernels, shape_of
from moe_plugin.compat import children_named, parameters_named
from moe_plugin.config import MoEConfig
from moe_plugin.dispatch.protocol import Work
from moe_plugin.errors import ConfigError
from moe_plugin.experts import compute_experts
from moe_plugin.megatron.compat.parameter_gather import finish_parameter_gather
from moe_plugin.megatron.compat.versions import graphed_modules, option
from moe_plugin.notices import warn_once
from moe_plugin_kernels import SlotOrder
from moe_plugin_kernels.main_grad import mark_accumulated
from moe_plugin_kernels.matrices import Matrices
from moe_plugin_kernels.tracing import Handle

# The name of local expert `index`'s matrix `number` (1 or 2) in a state dict.
_SEQUENTIAL, _GROUPED = "local_experts.{index}.linear_fc{number}.weight", "linear_fc{number}.weight{index}"


@dataclass(frozen=True)
class WorkWithAddend(Work):
    """Megatron's layer calls the experts, so this is how the shared expert's output `[S,H]` reaches their sum."""

    addend: Tensor | None = None


class PluginExperts(nn.Module):
    """Goes before one of Megatron's experts classes. The linear modules hold the matrices, and are never called."""

    config: TransformerConfig

    def __init__(self, count: int, config: TransformerConfig, *, options: MoEConfig, **stock: Any) -> None:
        shards = stock["pg_collection"].expt_tp.size()
        options.require(
            "expert_width",
            options.expert_width % shards == 0,
            f"must be a multiple of the {shards} expert-tensor ranks.",
        )
        super().__init__(count, config, **stock)
        self.options, self.handle = options, Handle(self)
        self._built, self._layout_checked = self._linears(), False
        self._descendants = list(self.modules())[1:]
        self._delayed: list[Callable[[], object]] = []
        self._after_delayed: list[Callable[[], None]] = []
        # Transformer Engine's mark, by which DDP waits for `backward_dw`. A replayed graph would not get that far.
        delays = config.delay_wgrad_compute or option(config, "overlap_dispatch_backward_with_experts_wgrad")
        self.delays_weight_gradients = bool(delays) and not {"moe", "full"} & set(graphed_modules(config))
        if delays:
            for parameter in self.parameters():
                vars(parameter)["skip_backward_post_hook"] = self.delays_weight_gradients

    def _linears(self) -> list[nn.Module]:
        raise NotImplementedError

    def _parameters_of(self, number: int, kind: str) -> list[Tensor]:
        """Each local expert's "weight" or "bias" in its first or its second linear module."""
        raise NotImplementedError

    @property
    def w1(self) -> list[Tensor]:
        """Each local expert's `[2I,H]`, or `[I,H]` without a gate. FSDP swaps parameters, so they are not cached."""
        return self._parameters_of(1, "weight")

    @property
    def w2(self) -> list[Tensor]:
        """Each local expert's `[H,I]`."""
        return self._parameters_of(2, "weight")

    def matrices(self) -> tuple[list[Tensor], list[Tensor]]:
        """`w1` and `w2`, ready to be read."""
        for linear, built in zip(self._linears(), self._built, strict=True):
            if linear is not built:
                raise ConfigError(
                    f"Our experts read their weights directly, and would skip the {type(linear).__name__} that has "
                    "replaced one of their linear modules, such as an adapter; set <section>experts=megatron."
                )
        finish_parameter_gather([self, *self._descendants])
        return self.w1, self.w2

    def forward(self, rows: Tensor, layout: Tensor | Work, weights: Tensor) -> tuple[Tensor, None]:
        w1, w2 = self.matrices()
        trained = [matrix for matrix in w1 + w2 if matrix.requires_grad]
        # Megatron's FSDP allocates `main_grad` late, and collects ordinary gradients itself.
        main_grad = all([hasattr(w, "main_grad") and not hasattr(w, "__fsdp_param__") for w in trained])  # noqa: C419
        if not (self._layout_checked or torch.compiler.is_compiling()):
            self._prepare_for_grouped_mm(w1, w2, main_grad)
        delay = self._delayed.append if self._after_delayed and not torch.compiler.is_compiling() else None
        work = work_of(rows, layout, weights, self.config)
        b1, b2 = (self._parameters_of(n, "bias") if self.config.add_bias_linear else None for n in (1, 2))
        addend = layout.addend if isinstance(layout, WorkWithAddend) else None
        y = compute_experts(
            self.options, work, w1, w2, main_grad=main_grad, owner=self.handle, addend=addend, delay=delay, b1=b1, b2=b2
        )
        return y, None

    def _prepare_for_grouped_mm(self, w1: list[Tensor], w2: list[Tensor], main_grad: bool) -> None:
        """`grouped_mm` reads matrices in place only if they lie evenly spaced in one storage."""
        self._layout_checked = True
        if len(w1) == 1 or self.options.capacity.overflow == "lend":  # Lending joins them with the borrowed ones.
            return
        shape = shape_of(self.options, len(w1), w2[0].shape[1], w1[0].dtype, "separate", main_grad)
        if "grouped_mm" not in choose_kernels(self.options, shape, w1[0].device)[0].values():
            return
        # Without the distributed optimizer, DDP leaves the parameters' memory alone. FSDP does not.
        if main_grad and all(hasattr(w, "main_grad") and w.untyped_storage().nbytes() == w.nbytes for w in w1 + w2):
            _move_into_one_storage(w1)
            _move_into_one_storage(w2)
        if any(Matrices(w).view() is None and Matrices(w[::-1]).view() is None for w in (w1, w2)):
            warn_once(
                "The experts' weights are not evenly spaced in memory, so grouped_mm copies them for each product. "
                "Set experts=triton, which reads them in place, or experts=megatron."
            )

    def register_wgrad_accumulation_and_reduce_hooks(self, hook: Callable[[], None]) -> None:
        """DDP gives us one for each parameter whose gradient it expects from `backward_dw`, and not from autograd."""
        self._after_delayed.append(hook)

    @torch.no_grad()
    def backward_dw(self) -> None:
        """Runs the weight gradients' products that backward has put off, and tells DDP that they are there."""
        if not self._after_delayed:
            return
        while self._delayed:
            self._delayed.pop(0)()
        for parameter in self.parameters():
            if parameter.requires_grad and parameter.grad is None:
                # A bias gets ordinary gradients, which DDP would ignore for the rest of the step once it is marked.
                parameter.grad = mark_accumulated(parameter) if parameter.dim() == 2 else torch.zeros_like(parameter)
        for hook in self._after_delayed:
            hook()


class PluginSequentialMLP(PluginExperts, SequentialMLP):
    local_experts: Any

    def _linears(self) -> list[nn.Module]:
        return children_named(self.local_experts, "linear_fc1") + children_named(self.local_experts, "linear_fc2")

    def _parameters_of(self, number: int, kind: str) -> list[Tensor]:
        return parameters_named([(linear, kind) for linear in children_named(self.local_experts, f"linear_fc{number}")])


class PluginGroupedMLP(PluginExperts, TEGroupedMLP):
    linear_fc1: nn.Module
    linear_fc2: nn.Module
    num_local_experts: int

    def _linears(self) -> list[nn.Module]:
        return [self.linear_fc1, self.linear_fc2]

    def _parameters_of(self, number: int, kind: str) -> list[Tensor]:
        linear = getattr(self, f"linear_fc{number}")
        return parameters_named([(linear, f"{kind}{index}") for index in range(self.num_local_experts)])


@torch.inference_mode(False)  # An evaluation may come first, and the optimizer must still change them.
def _move_into_one_storage(matrices: list[Tensor]) -> None:
    """The last expert goes first, as in DDP's buffer of their gradients."""
    stack = torch.stack([matrix.detach() for matrix in reversed(matrices)])
    for matrix, place in zip(reversed(matrices), stack, strict=True):
        matrix.data = place


def class_of(builder: Any) -> Any:
    """An experts builder is a class, a spec of one or a partial of one, depending on Megatron's version."""
    return getattr(builder, "module", getattr(builder, "func", builder))


def with_our_kernels(builder: Any, options: MoEConfig) -> ModuleSpec:
    """A builder of the same parameters as `builder` makes."""
    if (ours := {SequentialMLP: PluginSequentialMLP, TEGroupedMLP: PluginGroupedMLP}.get(class_of(builder))) is None:
        name = getattr(class_of(builder), "__name__", builder)
        warn_once(f"Our experts take the place of the spec's {name}, with SequentialMLP's parameters.")
        linears = MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear)
        return ModuleSpec(PluginSequentialMLP, {"options": options}, linears)
    if isinstance(builder, functools.partial):
        return ModuleSpec(ours, builder.keywords | {"options": options})
    return ModuleSpec(ours, builder.params | {"options": options}, builder.submodules)


def work_of(rows: Tensor, layout: Tensor | Work, weights: Tensor, config: TransformerConfig) -> Work:
    """`layout` is our dispatchers' work, or a stock dispatcher's count of sorted rows for each expert."""
    if isinstance(layout, Tensor):
        weights = weights.reshape(-1, 1)
        layout = Work(rows, weights, _already_sorted(rows, layout))
    if config.moe_apply_probs_on_input:
        if config.moe_router_topk != 1:
            raise ConfigError("moe_apply_probs_on_input needs moe_router_topk=1; change one of the two.")
        rows, weights = (rows * weights).to(rows.dtype), torch.ones_like(weights)
    return Work(rows, weights.to(torch.promote_types(rows.dtype, torch.float32)), layout.slots, loan=layout.loan)


def _already_sorted(rows: Tensor, counts: Tensor) -> SlotOrder:
    offsets = F.pad(counts.to(rows.device, non_blocking=True).cumsum(0), (1, 0)).int()
    order = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
    return SlotOrder(order, order.masked_fill(order >= offsets[-1], -1)[:, None], offsets)


def accept_other_names(experts: SequentialMLP | TEGroupedMLP, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook that loads a plain state dict of Megatron's other experts class, or of release 0.1's stacked experts."""
    own, other = (_SEQUENTIAL, _GROUPED) if isinstance(experts, SequentialMLP) else (_GROUPED, _SEQUENTIAL)
    if f"{prefix}w1" not in state and prefix + other.format(index=0, number=1) not in state:
        return
    for number in (1, 2):
        for index, matrix in enumerate(state.pop(f"{prefix}w{number}", ())):
            state[prefix + own.format(index=index, number=number)] = matrix
        for index in range(experts.num_local_experts):
            for kind in ("weight", "bias"):
                theirs, ours = (
                    name.format(index=index, number=number).replace("weight", kind) for name in (other, own)
                )
                if prefix + theirs in state:
                    state[prefix + ours] = state.pop(prefix + theirs)
    # Extra states hold FP8 scales, which do not carry over between the classes.
    for key in [key for key in state if key.startswith(prefix) and "_extra_state" in key]:
        del state[key]
    state |= {key: value for key, value in experts.state_dict(prefix=prefix).items() if "_extra_state" in key}

"""The routed experts, stacked, and the shared expert."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_plugin import registry
from moe_plugin.backend import kernels_for, row_backend, shape_of
from moe_plugin.config import MoEConfig
from moe_plugin.dispatch.protocol import Pieces, Work
from moe_plugin.initialization import fill_experts, fill_normal
from moe_plugin_kernels import routed_experts, shared_expert
from moe_plugin_kernels.experts import Delay
from moe_plugin_kernels.gradient_chain import GradientChain
from moe_plugin_kernels.matrices import Weights, count_experts, pieces_of
from moe_plugin_kernels.tracing import Handle, autocast_dtype, without_autocast


def compute_experts(
    options: MoEConfig,
    work: Work,
    w1: Weights,
    w2: Weights,
    *,
    main_grad: bool | Sequence[bool] = False,
    owner: Handle | None = None,
    addend: Tensor | None = None,
    delay: Delay | None = None,
    b1: Weights | None = None,
    b2: Weights | None = None,
    transposed: bool = False,
    interleaved: bool = False,
) -> Tensor:
    """Each row's weighted sum over its routes, `[S,H]`, on the kernels that `options` call for.

    The other arguments are those of `routed_experts`, and `interleaved` is that of its `Activation`. A bias may also
    be one vector an expert.
    """
    x, first, second = work.x, pieces_of(w1), pieces_of(w2)
    flags = [main_grad] * len(first) if isinstance(main_grad, bool) else main_grad
    count, width = count_experts(second), second[0].shape[-2 if transposed else -1]
    stored = {"transposed": transposed, "interleaved": interleaved}
    shape = shape_of(options, count, width, x.dtype, "stack" if len(first) == 1 else "separate", any(flags), **stored)
    kernels = kernels_for(options, shape, work.weights.shape[-1], x, work.loan is not None)
    if {piece.dtype for piece in first + second} != {x.dtype}:  # In autocast. A copy has no `main_grad`.
        flags = [flag and piece.dtype == x.dtype for flag, piece in zip(flags, first, strict=True)]
        first, second = ([piece.to(x.dtype) for piece in pieces] for pieces in (first, second))
    biases = [None if bias is None else _stacked(bias, x.dtype) for bias in (b1, b2)]
    if work.loan is not None:
        biases = [None if bias is None else work.loan.with_borrowed(bias, work) for bias in biases]

    def experts(w1: list[Tensor], w2: list[Tensor], main_grad: Sequence[bool]) -> Tensor:
        with without_autocast(x):
            return routed_experts(
                x,
                work.weights,
                w1,
                w2,
                work.slots,
                kernels=kernels,
                activation=shape.activation,
                main_grad=main_grad,
                owner=owner,
                addend=addend,
                delay=delay if work.loan is None else None,  # Borrowed gradients go back within backward.
                b1=biases[0],
                b2=biases[1],
                transposed=transposed,
            )

    if work.loan is None:
        return experts(first, second, flags)
    return work.loan.compute(experts, work, first, second, flags)


def _stacked(bias: Weights, dtype: torch.dtype) -> Tensor:
    return (bias if isinstance(bias, Tensor) else torch.stack(list(bias))).to(dtype)


class Experts(nn.Module):
    """`w1 [E,2I,L]` (gate rows, then up rows; `[E,I,L]` if not gated) and `w2 [E,L,I]`, maybe with `b1` and `b2`."""

    def __init__(
        self,
        config: MoEConfig,
        count: int,
        width: int,
        dtype: torch.dtype | None = None,
        device: torch.device | None = None,
        first_expert: int = 0,
    ) -> None:
        super().__init__()
        self.options, self.first_expert = config, first_expert
        rows = 2 * width if config.gated else width
        self.w1 = nn.Parameter(torch.empty(count, rows, config.row_width, dtype=dtype, device=device))
        self.w2 = nn.Parameter(torch.empty(count, config.row_width, width, dtype=dtype, device=device))
        if config.linear_bias:
            self.b1, self.b2 = (nn.Parameter(w.new_empty(w.shape[:2])) for w in (self.w1, self.w2))
        self.handle = Handle(self)

    def reset_parameters(self) -> None:
        """Normal weights. Ranks that share a seed get their slices of the same experts. The owner calls this."""
        fill_experts([self.w1, self.w2], self.first_expert)
        for bias in self._biases().values():
            nn.init.zeros_(bias)

    def _biases(self) -> dict[str, Any]:
        return {"b1": self.b1, "b2": self.b2} if self.options.linear_bias else {}

    def matrices(self) -> Pieces:
        """The weights, ready to be read. Lending sends them before this module's forward."""
        return [self.w1], [self.w2]

    def forward(self, work: Work, main_grad: bool = False, addend: Tensor | None = None) -> Tensor:
        """Each row's weighted sum over its routes, `[S,H]`. With `main_grad`, Megatron's buffers take dW."""
        return compute_experts(
            self.options,
            work,
            self.w1,
            self.w2,
            main_grad=main_grad,
            owner=self.handle,
            addend=addend,
            **self._biases(),
        )


def build_experts(config: MoEConfig, count: int, first_expert: int) -> nn.Module:
    """This rank's `count` experts: ours, or the module that is registered under the name `config.experts`."""
    if not config.registered_experts:
        return Experts(config, count, config.expert_width, first_expert=first_expert)
    module = registry.experts[config.experts](config, count, config.expert_width)
    config.require(
        "experts",
        isinstance(module, nn.Module) and hasattr(module, "reset_parameters"),
        "must build an nn.Module that has reset_parameters.",
    )
    for name, tensor in module.state_dict().items():
        fix = f"has {name} of shape {tuple(tensor.shape)}; give it the rank's {count} experts as its first axis."
        config.require("experts", tensor.shape[:1] == (count,), fix)
    return module


def reset_experts(module: Any, first_expert: int) -> None:
    """A registered module draws from the global generator, which ranks share. So each expert rank reseeds it."""
    if type(module) is Experts:
        module.reset_parameters()
        return
    seed, device = int(torch.randint(2**62, (), device="cpu")), next(module.parameters(), torch.empty(0)).device
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.no_grad():
        torch.default_generator.manual_seed(seed + first_expert)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed + first_expert)
        module.reset_parameters()


class SharedExpert(nn.Module):
    """All shared experts as one MLP of their total width, with an optional learned gate `[1,H]`."""

    def __init__(self, config: MoEConfig) -> None:
        super().__init__()
        self.options = config
        rows = 2 * config.shared_width if config.gated else config.shared_width
        self.w1 = nn.Parameter(torch.empty(rows, config.hidden_size))
        self.w2 = nn.Parameter(torch.empty(config.hidden_size, config.shared_width))
        self.gate = nn.Parameter(torch.empty(1, config.hidden_size)) if config.shared_gate else None

    def reset_parameters(self) -> None:
        for weight in self.parameters():
            fill_normal(weight)

    def forward(self, x: Tensor, chain: GradientChain | None = None) -> Tensor:
        options = self.options
        w1: Tensor = self.w1
        w2: Tensor = self.w2
        if dtype := autocast_dtype(x):
            x, w1, w2 = x.to(dtype), w1.to(dtype), w2.to(dtype)
        backend = "torch" if options.experts == "torch" else row_backend(options, x)
        y = shared_expert(x, w1, w2, activation=options.activation_text, backend=backend, chain=chain)
        return y if self.gate is None else y * F.linear(x, self.gate).sigmoid()

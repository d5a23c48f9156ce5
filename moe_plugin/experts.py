"""The routed experts, stacked, and the shared expert."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_plugin.backend import expert_backend
from moe_plugin.config import Activation, MoEConfig
from moe_plugin.dispatch.protocol import Work
from moe_plugin_kernels import activated_experts, swiglu_down, swiglu_experts
from moe_plugin_kernels.tracing import Handle


def _gated(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    def activate(hidden: Tensor) -> Tensor:
        gate, up = hidden.chunk(2, -1)
        return function(gate) * up

    return activate


ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "swiglu": _gated(F.silu),
    "geglu": _gated(F.gelu),
    "reglu": _gated(F.relu),
    "silu": F.silu,
    "gelu": F.gelu,
    "relu": F.relu,
    "squared_relu": lambda hidden: F.relu(hidden).square(),
}


class Experts(nn.Module):
    """`w1 [E,2I,H]` (gate rows, then up rows; `[E,I,H]` if not gated) and `w2 [E,H,I]`. The owner initialises them."""

    def __init__(
        self,
        config: MoEConfig,
        count: int,
        width: int,
        dtype: torch.dtype | None = None,
        device: torch.device | None = None,
    ) -> None:
        super().__init__()
        self.options = config
        rows = 2 * width if config.gated else width
        self.w1 = nn.Parameter(torch.empty(count, rows, config.hidden_size, dtype=dtype, device=device))
        self.w2 = nn.Parameter(torch.empty(count, config.hidden_size, width, dtype=dtype, device=device))
        self.handle = Handle(self)

    def forward(self, work: Work, main_grad: bool = False) -> Tensor:
        """Each row's weighted sum over its routes, `[S,H]`. With `main_grad`, Megatron's buffers take dW."""
        x, activation = work.x, self.options.activation
        w1, w2 = self.w1.to(x.dtype), self.w2.to(x.dtype)  # These are the parameters themselves, except in autocast.
        backend = expert_backend(self.options, x)
        with torch.autocast(x.device.type, enabled=False):
            if activation != "swiglu":
                return activated_experts(x, work.weights, w1, w2, work.slots, activation=ACTIVATIONS[activation])
            return swiglu_experts(
                x, work.weights, w1, w2, work.slots, backend=backend, main_grad=main_grad, owner=self.handle
            )


class SharedExpert(nn.Module):
    """All shared experts as one MLP of their total width, with an optional learned gate `[1,H]`."""

    def __init__(self, config: MoEConfig) -> None:
        super().__init__()
        self.options = config
        rows = 2 * config.shared_width if config.gated else config.shared_width
        self.w1 = nn.Parameter(torch.empty(rows, config.hidden_size))
        self.w2 = nn.Parameter(torch.empty(config.hidden_size, config.shared_width))
        self.gate = nn.Parameter(torch.empty(1, config.hidden_size)) if config.shared_gate else None

    def forward(self, x: Tensor) -> Tensor:
        pre = F.linear(x, self.w1)
        if self.options.activation == "swiglu":
            y = swiglu_down(pre, self.w2.to(pre.dtype), backend=expert_backend(self.options, pre))
        else:
            y = F.linear(ACTIVATIONS[self.options.activation](pre), self.w2)
        return y if self.gate is None else y * F.linear(x, self.gate).sigmoid()

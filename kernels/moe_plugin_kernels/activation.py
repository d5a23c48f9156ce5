"""The one definition of each activation and of its derivative.

`triton_ops/activation.py` compiles the functions below from this same source, with Triton's versions of the
elementwise names. So they may use only those names, arithmetic, and conditions on `kind`.
"""

import functools
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor, abs, clamp, relu, sigmoid, tanh, where
from torch.nn.functional import gelu, silu

silu_backward, gelu_backward = torch.ops.aten.silu_backward.default, torch.ops.aten.gelu_backward.default

# An activation's name → the function that it applies to the gate, or to its only input.
FUNCTIONS = {
    "swiglu": "silu",
    "geglu": "gelu",
    "reglu": "relu",
    "quick_geglu": "quick_gelu",
    "situ_glu": "situ",
    "silu": "silu",
    "gelu": "gelu",
    "relu": "relu",
    "squared_relu": "squared_relu",
}


@dataclass(frozen=True)
class Activation:
    """function(gate) · (up + offset), or function(x) if it is not gated. A bound of 0 is no bound.

    As text it is the name and the fields that are not 0, such as "swiglu clamp=10.0" or "swiglu interleaved".
    """

    name: str = "swiglu"
    clamp: float = 0.0  # The gate is cut off above this, and the up values at both ends.
    offset: float = 0.0
    gate_cap: float = 0.0  # The soft bound cap · tanh(x / cap) of SiTU's linear factor, or of an ungated input.
    up_cap: float = 0.0  # The same for the up values.
    interleaved: bool = False  # The pre-activations are gate, up, gate, up, …, and not all gates and then all ups.

    def __post_init__(self) -> None:
        if self.name not in FUNCTIONS:
            raise ValueError(f"the activation is {self.name!r}; choose from {', '.join(FUNCTIONS)}")
        if self.interleaved and not self.gated:
            raise ValueError(f"{self.name} has no gate, so it cannot be interleaved")

    @staticmethod
    @functools.cache
    def parse(text: str) -> "Activation":
        name, *settings = text.split()
        pairs = (setting.split("=") for setting in settings if setting != "interleaved")
        return Activation(name, **{key: float(value) for key, value in pairs}, interleaved="interleaved" in settings)

    def __str__(self) -> str:
        values = {field.name: getattr(self, field.name) for field in fields(self)[1:-1]}
        settings = [f"{key}={float(value)}" for key, value in values.items() if value]
        return " ".join([self.name, *settings, *["interleaved"] * self.interleaved])

    @property
    def function(self) -> str:
        return FUNCTIONS[self.name]

    @property
    def gated(self) -> bool:
        return self.name.endswith("glu")

    @property
    def halves(self) -> int:
        """How many pre-activations make one activation."""
        return 2 if self.gated else 1

    def split(self, pre: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the gate and the up values. Without a gate, both are `pre` and the second is not used."""
        if self.interleaved:
            return pre[..., ::2], pre[..., 1::2]
        parts = pre.chunk(self.halves, -1)
        return parts[0], parts[-1]

    def __call__(self, pre: Tensor) -> Tensor:
        """[...,2I] gates and ups, or [...,I] → [...,I], under ordinary autograd."""
        return forward(*self.split(pre), self)


def forward(gate: Tensor, up: Tensor, kind: Any) -> Tensor:
    value = _function(_bounded_gate(gate, kind), kind)
    if kind.gated:
        value = value * _linear(up, kind)
    return value


def backward(grad: Tensor, gate: Tensor, up: Tensor, kind: Any) -> tuple:
    """The activations, and the gradients of `gate` and `up`. Without a gate, the last means nothing."""
    bounded = _bounded_gate(gate, kind)
    value = _function(bounded, kind)
    grad_up = grad
    if kind.gated:
        linear = _linear(up, kind)
        grad_up = grad * value
        grad = grad * linear
        value = value * linear
        if kind.up_cap > 0:
            grad_up = grad_up * _cap_slope(up, kind.up_cap)
    grad = _function_backward(grad, bounded, kind)
    if kind.clamp > 0:
        grad = where(gate > kind.clamp, 0.0, grad)
        grad_up = where(abs(up) > kind.clamp, 0.0, grad_up)
    if kind.gate_cap > 0 and not kind.gated:
        grad = grad * _cap_slope(gate, kind.gate_cap)
    return value, grad, grad_up


def _function(x: Tensor, kind: Any) -> Tensor:
    if kind.function == "silu":
        y = silu(x)
    elif kind.function == "gelu":
        y = gelu(x)
    elif kind.function == "quick_gelu":
        y = x * sigmoid(1.702 * x)
    elif kind.function == "situ":
        y = _cap(x, kind.gate_cap) * sigmoid(x)
    elif kind.function == "squared_relu":
        y = relu(x) * x
    else:
        y = relu(x)
    return y


def _function_backward(grad: Tensor, x: Tensor, kind: Any) -> Tensor:
    if kind.function == "silu":
        grad = silu_backward(grad, x)
    elif kind.function == "gelu":
        grad = gelu_backward(grad, x)
    elif kind.function == "quick_gelu":
        grad = silu_backward(grad, 1.702 * x)
    elif kind.function == "situ":
        grad = grad * sigmoid(x) * (_cap_slope(x, kind.gate_cap) + _cap(x, kind.gate_cap) * (1.0 - sigmoid(x)))
    elif kind.function == "squared_relu":
        grad = grad * 2.0 * relu(x)
    else:
        grad = where(x <= 0, 0.0, grad)
    return grad


def _bounded_gate(gate: Tensor, kind: Any) -> Tensor:
    if kind.clamp > 0:
        gate = clamp(gate, None, kind.clamp)
    if kind.gate_cap > 0 and not kind.gated:
        gate = _cap(gate, kind.gate_cap)
    return gate


def _linear(up: Tensor, kind: Any) -> Tensor:
    if kind.clamp > 0:
        up = clamp(up, -kind.clamp, kind.clamp)
    if kind.up_cap > 0:
        up = _cap(up, kind.up_cap)
    if kind.offset != 0:
        up = up + kind.offset
    return up


def _cap(x: Tensor, cap: Any) -> Tensor:
    return cap * tanh(x * (1.0 / cap))


def _cap_slope(x: Tensor, cap: Any) -> Tensor:
    squashed = tanh(x * (1.0 / cap))
    return 1.0 - squashed * squashed

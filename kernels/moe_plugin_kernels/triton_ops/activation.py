"""The activations of `moe_plugin_kernels.activation`, compiled by Triton from the same source."""

import inspect
from types import FunctionType
from typing import Any

import triton
import triton.language as tl

from .. import activation as definitions


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return tl.sigmoid(x)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # Near zero 2·sigmoid(2x) − 1 cancels, and the series is exact to fp32.
    s = x * x
    series = x + x * s * (-1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * (62 / 2835))))
    return tl.where(s < 0.09, series, 2.0 * sigmoid(2.0 * x) - 1.0)


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * sigmoid(x)


@triton.jit
def silu_backward(grad: tl.tensor, x: tl.tensor) -> tl.tensor:
    s = sigmoid(x)
    return grad * (s + x * s * (1.0 - s))


@triton.jit
def _normal_cdf(x: tl.tensor) -> tl.tensor:
    return 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    return x * _normal_cdf(x)


@triton.jit
def gelu_backward(grad: tl.tensor, x: tl.tensor) -> tl.tensor:
    return grad * (_normal_cdf(x) + x * 0.3989422804014327 * tl.exp(-0.5 * x * x))


@triton.jit
def where(condition: tl.tensor, then: tl.tensor, otherwise: tl.tensor) -> tl.tensor:
    return tl.where(condition, then, otherwise)


@triton.jit
def abs(x: tl.tensor) -> tl.tensor:
    return tl.abs(x)


@triton.jit
def relu(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0.0, x)  # Unlike tl.maximum this keeps a NaN, as torch does.


@triton.jit
def clamp(x: tl.tensor, low: tl.constexpr, high: tl.constexpr) -> tl.tensor:
    if low is not None:
        x = tl.maximum(x, low, tl.PropagateNan.ALL)
    return tl.minimum(x, high, tl.PropagateNan.ALL)


@triton.jit
def _hardware_tanh(x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], dtype=tl.float32, is_pure=True, pack=1)


@triton.jit
def _hardware_sigmoid(x: tl.tensor) -> tl.tensor:
    return 0.5 * _hardware_tanh(0.5 * x) + 0.5


def _compile_definitions(**replacements: Any) -> dict[str, Any]:
    """Each function of `definitions`, bound to this module's elementwise functions in place of torch's."""
    names = globals() | {"Tensor": tl.tensor, "Any": tl.constexpr} | replacements
    shared = [f for _, f in inspect.getmembers(definitions, inspect.isfunction) if f.__module__ == definitions.__name__]
    for function in (silu.fn, silu_backward.fn, *shared):
        names[function.__name__] = triton.jit(FunctionType(function.__code__, names))
    return names


_exact, _fast = _compile_definitions(), _compile_definitions(sigmoid=_hardware_sigmoid, tanh=_hardware_tanh)
forward, backward = _exact["forward"], _exact["backward"]
# The GPU's tanh takes one instruction, where an exact sigmoid takes eleven. Its relative error of at most 2^-11 is
# an eighth of bf16's rounding, and too much for any other dtype.
fast_forward, fast_backward = _fast["forward"], _fast["backward"]

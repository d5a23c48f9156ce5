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
def relu(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0.0, x)  # Unlike tl.maximum this keeps a NaN, as torch does.


@triton.jit
def clamp(x: tl.tensor, low: tl.constexpr, high: tl.constexpr) -> tl.tensor:
    return tl.where(x < low, low, tl.where(x > high, high, x))


def _compile_definitions() -> dict[str, Any]:
    """Each function of `definitions`, bound to this module's elementwise functions in place of torch's."""
    names = globals() | {"Tensor": tl.tensor, "Any": tl.constexpr}
    for name, function in inspect.getmembers(definitions, inspect.isfunction):
        if function.__module__ == definitions.__name__:
            names[name] = triton.jit(FunctionType(function.__code__, names))
    return names


_compiled = _compile_definitions()
forward, backward = _compiled["forward"], _compiled["backward"]

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter

from moe_plugin_kernels.candidates import LIBRARY, Kernels
from moe_plugin_kernels.triton_ops import launch
from tests.kernels.oracle import DEVICE


@pytest.fixture(autouse=True)
def dirty_memory(monkeypatch):
    """Every `empty` tensor starts as NaN, or as the largest integer, as recycled memory might."""

    def poisoned(allocate):
        def allocate_and_poison(*arguments, **options):
            tensor = allocate(*arguments, **options)
            if tensor.dtype != torch.bool and not tensor.requires_grad:
                tensor.fill_(torch.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max)
            return tensor

        return allocate_and_poison

    # The interpreter aliases its arguments through new_empty(0), which has nothing to poison.
    for owner, name in ((torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")):
        monkeypatch.setattr(owner, name, poisoned(getattr(owner, name)))


@pytest.fixture(autouse=True)
def interpreted_bfloat16(monkeypatch):
    """Give Triton's interpreter the GPU's bf16 arithmetic; the kernels themselves run unchanged.

    It keeps bf16 as uint16, multiplies those integers in a dot, and truncates where a GPU rounds to nearest.
    """
    builder = interpreter.InterpreterBuilder
    create_dot, cast = builder.create_dot, builder.cast_impl

    def widen(value):
        if value.dtype.scalar != tl.bfloat16:
            return value
        return interpreter.TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def cast_bfloat16(self, value, to):
        if (value.dtype.scalar, to.scalar) == (tl.bfloat16, tl.float32):
            return widen(value)
        if (value.dtype.scalar, to.scalar) == (tl.float32, tl.bfloat16):
            return interpreter.TensorHandle(torch.tensor(value.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)
        return cast(self, value, to)

    monkeypatch.setattr(builder, "create_dot", lambda self, a, b, *rest: create_dot(self, widen(a), widen(b), *rest))
    monkeypatch.setattr(builder, "cast_impl", cast_bfloat16)


@pytest.fixture(autouse=True)
def interpreted_ptx(monkeypatch):
    """The two PTX instructions of Hopper's epilogues. The tanh is off by the most that the PTX manual allows."""

    def create_inline_asm(self, text, constraints, values, *_):
        (operand,) = values
        if text.startswith("prefetch"):
            result = interpreter.TensorHandle(np.zeros(operand.data.shape, np.int32), tl.int32)
        else:
            assert text.startswith("tanh.approx.f32")
            error = np.where(operand.data.view(np.uint32) >> 7 & 1, np.float32(2**-11), np.float32(-(2**-11)))
            result = interpreter.TensorHandle(np.tanh(operand.data) * (1 + error), tl.float32)
        return SimpleNamespace(get_result=lambda index: result)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_inline_asm", create_inline_asm)
    monkeypatch.setattr(launch, "INLINE_PTX", True)


@pytest.fixture(params=["torch", "triton"])
def backend(request):
    return request.param


@pytest.fixture(params=["torch", "grouped_mm", "portable", "hopper"])
def path(request, monkeypatch):
    """The kernels to pass: a library's, Triton's with pointers and small tiles, or with TMA and Hopper's tiles."""
    if request.param in LIBRARY:
        return Kernels.all(request.param, "torch" if request.param == "torch" else "triton")
    hopper = request.param == "hopper"
    if hopper and request.node.callspec.params.get("dtype") == torch.float32:
        pytest.skip("fp32 has one tiling for all GPUs")
    if hopper and DEVICE.type == "cuda" and not launch.hardware(DEVICE).hopper:
        pytest.skip("needs a Hopper GPU, or the interpreter")
    hardware = dataclasses.replace(launch.hardware(DEVICE), hopper=hopper)
    monkeypatch.setattr(launch, "hardware", lambda device: hardware)
    return Kernels.all("triton", "triton")

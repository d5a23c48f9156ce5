"""How kernels are launched. Blocks depend on the GPU, the dtype and the widths, and never on the load."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor
from triton.compiler import CompiledKernel
from triton.tools.tensor_descriptor import TensorDescriptor

# Triton 3.10 changes this default, and 3.9 warns about every kernel that relies on it.
OPTIONS: dict[str, Any] = {"enable_fp_fusion": True}


@dataclass(frozen=True)
class Hardware:
    hopper: bool
    multiprocessors: int


# Triton's interpreter cannot run inline PTX.
INLINE_PTX = not triton.knobs.runtime.interpret
# The most programs that route, and that sort. They are the same on every GPU, and so is the order of the sums.
ROUTING_PROGRAMS = 1024
SORTING_PROGRAMS = 512

_compiled: dict[tuple[Any, ...], tuple[CompiledKernel, list[Any]]] = {}  # each with its constants in order


@functools.cache
def hardware(device: torch.device) -> Hardware:
    if device.type != "cuda":
        return Hardware(hopper=False, multiprocessors=2)  # the interpreter
    properties = torch.cuda.get_device_properties(device)
    return Hardware(properties.major == 9 and torch.version.hip is None, properties.multi_processor_count)


def cdiv(size: int, step: int) -> int:
    """As `triton.cdiv`, which takes microseconds a call because it also serves inside kernels."""
    return -(-size // step)


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


def row_blocks(rows: int, width: int) -> tuple[tuple[int, int], dict[str, Any]]:
    """The grid and the block for kernels that only move rows. Narrow rows go many to a program."""
    columns = min(next_power_of_2(width), 512)
    height = min(2048 // columns, 256)
    return (cdiv(rows, height), cdiv(width, columns)), {"BR": height, "BC": columns, **OPTIONS}


def token_blocks(tokens: int, lanes: int, elements: int = 1024) -> tuple[int, dict[str, Any]]:
    """The number of blocks, and the block, for kernels that hold all `lanes` experts of each token in registers."""
    height = min(max(elements // lanes, 1), 128)
    warps = min(max(height * lanes // 256, 4), 16)
    return cdiv(tokens, height), {"BT": height, "num_warps": warps, **OPTIONS}


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *rest: Any, **constants: Any) -> None:
    """Run `kernel` on the device of its first argument. Pass its compile-time constants by name, and only those.

    Triton binds and classifies all arguments anew in each call. So only the first call of a kind goes that way, and
    later ones go straight to the compiled kernel that it returned.
    """
    device = first.get_device()
    if first.is_cuda and device != torch.cuda.current_device():
        with torch.cuda.device(device):  # Triton launches on the current device, wherever its arguments are.
            launch(kernel, grid, first, *rest, **constants)
        return
    # Most arguments are aligned tensors, for which a call would cost more than the answer.
    kinds = [a.dtype if type(a) is Tensor and a.data_ptr() % 16 == 0 else _kind(a) for a in (first, *rest)]
    key = kernel.fn, device, *constants, *constants.values(), *kinds
    if known := _compiled.get(key):
        compiled, values = known
        compiled[(*grid, 1, 1)[:3]](first, *rest, *values)
        return
    if first.is_cpu and not triton.knobs.runtime.interpret:
        raise RuntimeError("backend='triton' needs CUDA tensors, or TRITON_INTERPRET=1; use backend='torch' on a CPU")
    compiled = kernel[grid](first, *rest, **constants)
    # The interpreter compiles nothing, and on AMD's GPUs Triton also specialises on a tensor's size.
    if isinstance(compiled, CompiledKernel) and not torch.version.hip:
        _compiled[key] = compiled, [constants[name] for name in kernel.arg_names[1 + len(rest) :]]


def _kind(argument: Any) -> Any:
    """All that Triton may specialise a kernel on."""
    kind = type(argument)
    if kind is int:
        return argument == 1, argument % 16 == 0, argument >> 31
    if kind is TensorDescriptor:
        return argument.base.dtype, *argument.block_shape
    if argument is None or kind is float:
        return kind
    return argument.dtype, argument.data_ptr() % 16 == 0

"""How kernels are launched. Blocks depend on the GPU, the dtype and the widths, and never on the load."""

import functools
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor

# Triton 3.10 changes this default, and 3.9 warns about every kernel that relies on it.
OPTIONS: dict[str, Any] = {"enable_fp_fusion": True}


@dataclass(frozen=True)
class Hardware:
    hopper: bool
    multiprocessors: int


# Triton's interpreter cannot run inline PTX.
INLINE_PTX = not triton.knobs.runtime.interpret
_ALREADY = nullcontext()
# The most programs that route, and that sort. They are the same on every GPU, and so is the order of the sums.
ROUTING_PROGRAMS = 1024
SORTING_PROGRAMS = 512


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


def on_device_of(operand: Tensor) -> AbstractContextManager[Any]:
    """Triton launches on the current device's current stream, wherever its arguments are."""
    if operand.is_cuda:
        return _ALREADY if operand.get_device() == torch.cuda.current_device() else torch.cuda.device_of(operand)
    if operand.is_cpu and not triton.knobs.runtime.interpret:
        raise RuntimeError("backend='triton' needs CUDA tensors, or TRITON_INTERPRET=1; use backend='torch' on a CPU")
    return _ALREADY


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *arguments: Any, **constants: Any) -> None:
    """Run `kernel` on the device of its first argument."""
    with on_device_of(first):
        kernel[grid](first, *arguments, **constants)

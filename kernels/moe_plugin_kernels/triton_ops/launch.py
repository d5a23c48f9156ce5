"""Every launch choice. They depend on the GPU, the dtype, the widths and the alignment, and never on the load.

The Hopper choices come from reading the sm_90 compile, not from timing.
"""

import functools
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal

import torch
import triton
from torch import Tensor

Product = Literal["gate_up", "project", "down_backward", "weight_grad"]

# Triton 3.10 changes this default, and 3.9 warns about every kernel that relies on it.
OPTIONS: dict[str, Any] = {"enable_fp_fusion": True}


@dataclass(frozen=True)
class Hardware:
    hopper: bool
    multiprocessors: int


@dataclass(frozen=True)
class Tiling:
    """A program computes an m × n tile of the result, k terms at a time."""

    m: int
    n: int
    k: int
    warps: int
    stages: int  # k-steps in flight
    parts: int = 1  # the epilogue takes the tile's columns in 1, 2 or 4 parts, to spare registers and shared memory
    resident: int = 1  # programs that fit on a multiprocessor together
    tma: bool = False

    def arguments(self, dtype: torch.dtype) -> dict[str, Any]:
        # Unlike allow_tf32, fp32_precision can be read whichever of torch's two interfaces set it.
        tf32 = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
        return {
            "BM": self.m,
            "BN": self.n,
            "BK": self.k,
            "PARTS": self.parts,
            "TMA": self.tma,
            "PRECISION": "tf32" if tf32 else "ieee",
            "num_warps": self.warps,
            "num_stages": self.stages,
            **OPTIONS,
        }


# 128 × 256 needs the fewest loads for each product, but fills a multiprocessor, whose tensor cores then idle during
# the epilogue. Where the epilogue itself waits for memory, two smaller programs take turns instead.
HOPPER: dict[Product, Tiling] = {
    "gate_up": Tiling(128, 256, 64, warps=8, stages=4, tma=True),
    "project": Tiling(128, 256, 64, warps=8, stages=4, parts=2, tma=True),
    "down_backward": Tiling(128, 128, 64, warps=4, stages=3, parts=4, resident=2, tma=True),
    "weight_grad": Tiling(128, 128, 64, warps=4, stages=3, parts=4, resident=2, tma=True),
}
# These need under 64 KiB of shared memory, and leave registers for the addresses of unaligned loads.
PORTABLE = Tiling(64, 128, 32, warps=8, stages=3, parts=2, resident=2)
PORTABLE_FP32 = Tiling(64, 64, 16, warps=4, stages=3, parts=2, resident=2)
# The most programs that route, and that sort. They are the same on every GPU, and so is the order of the sums.
ROUTING_PROGRAMS = 1024
SORTING_PROGRAMS = 512


@functools.cache
def hardware(device: torch.device) -> Hardware:
    if device.type != "cuda":
        return Hardware(hopper=False, multiprocessors=2)  # the interpreter
    properties = torch.cuda.get_device_properties(device)
    return Hardware(properties.major == 9 and torch.version.hip is None, properties.multi_processor_count)


def choose_tiling(product: Product, *operands: Tensor) -> Tiling:
    """`operands` are all the tensors that the product would address through TMA."""
    dtype = operands[0].dtype
    if dtype == torch.float32:
        return PORTABLE_FP32
    if dtype not in (torch.bfloat16, torch.float16):
        raise TypeError(f"the Triton experts take bfloat16, float16 or float32, not {dtype}; use backend='torch'")
    if hardware(operands[0].device).hopper and all(map(_suits_tma, operands)):
        return HOPPER[product]
    return PORTABLE


def _suits_tma(operand: Tensor) -> bool:
    aligned = operand.data_ptr() % 16 == 0 and operand.shape[-1] * operand.element_size() % 16 == 0
    return aligned and operand.shape[0] <= 2**30  # the limit of a ragged descriptor


def persistent_grid(tiles: int, tiling: Tiling, device: torch.device) -> tuple[int]:
    """As many programs as run at once, given a bound on the number of tiles."""
    return (min(tiles, hardware(device).multiprocessors * tiling.resident),)


def row_blocks(rows: int, width: int) -> tuple[tuple[int, int], dict[str, Any]]:
    """The grid and the block for kernels that only move rows. Narrow rows go many to a program."""
    columns = min(triton.next_power_of_2(width), 512)
    height = min(2048 // columns, 256)
    return (triton.cdiv(rows, height), triton.cdiv(width, columns)), {"BR": height, "BC": columns, **OPTIONS}


def token_blocks(tokens: int, lanes: int, elements: int = 1024) -> tuple[int, dict[str, Any]]:
    """The number of blocks, and the block, for kernels that hold all `lanes` experts of each token in registers."""
    height = min(max(elements // lanes, 1), 128)
    warps = min(max(height * lanes // 256, 4), 16)
    return triton.cdiv(tokens, height), {"BT": height, "num_warps": warps, **OPTIONS}


def on_device_of(operand: Tensor) -> AbstractContextManager[Any]:
    """Triton launches on the current device's current stream, wherever its arguments are."""
    if operand.is_cpu and not triton.knobs.runtime.interpret:
        raise RuntimeError("backend='triton' needs CUDA tensors, or TRITON_INTERPRET=1; use backend='torch' on a CPU")
    return torch.cuda.device_of(operand)

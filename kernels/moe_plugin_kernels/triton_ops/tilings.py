"""The Triton candidates of each operation. They come from reading the compiled code, and the tuner times them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import launch


class Tiling(NamedTuple):
    """A program computes an m × n tile of the result, k terms at a time."""

    m: int
    n: int
    k: int
    warps: int
    stages: int  # k-steps in flight
    parts: int = 1  # the epilogue takes the tile's columns in so many parts, to spare registers and shared memory
    resident: int = 1  # programs that fit on a multiprocessor together
    tma: bool = False
    # A persistent program takes every n-th tile. Otherwise each tile has a program, and the GPU deals those out to
    # whichever multiprocessors are free, so that one which NCCL holds delays nothing.
    persistent: bool = False
    tf32: bool = False
    registers: int | None = None  # the most that a thread may use; None leaves it to ptxas

    @property
    def name(self) -> str:
        return f"triton_{self.m}x{self.n}x{self.k}{'_tma' * self.tma}{'_persistent' * self.persistent}"

    def uses_ptx(self, dtype: torch.dtype) -> bool:
        """Whether an epilogue takes Hopper's own instructions for tanh and for prefetching."""
        return self.tma and dtype == torch.bfloat16 and launch.INLINE_PTX

    def grid(self, tiles: int, device: torch.device) -> tuple[int]:
        """`tiles` is a bound on their number."""
        return (min(tiles, launch.hardware(device).multiprocessors * self.resident) if self.persistent else tiles,)

    def constants(self) -> dict[str, Any]:
        return {
            "BM": self.m,
            "BN": self.n,
            "BK": self.k,
            "PARTS": self.parts,
            "TMA": self.tma,
            "PRECISION": "tf32" if self.tf32 else "ieee",
            "num_warps": self.warps,
            "num_stages": self.stages,
            **launch.register_limit(self.registers),
        }


def _named(*tilings: Tiling, persistent: bool = True) -> dict[str, Tiling]:
    variants = [tiling._replace(persistent=flag) for tiling in tilings for flag in {persistent, False}]
    return {tiling.name: tiling for tiling in variants}


# 128 × 256 needs the fewest loads for each product, but fills a multiprocessor, whose tensor cores then idle during
# the epilogue. Two programs of 128 × 128 take turns instead.
_WIDE = Tiling(128, 256, 64, warps=8, stages=4, parts=2, tma=True)
_PAIRED = Tiling(128, 128, 64, warps=4, stages=3, parts=4, resident=2, tma=True)
# These need under 64 KiB of shared memory, and leave registers for the addresses of unaligned loads.
PORTABLE = Tiling(64, 128, 32, warps=8, stages=3, parts=2, resident=2)
PORTABLE_FP32 = Tiling(64, 64, 16, warps=4, stages=3, parts=2, resident=2)
_LARGE = Tiling(128, 128, 32, warps=8, stages=4, parts=2)
# On Blackwell, ptxas spills in `gate_up` and `project` to stay at 64 registers, though two programs have room for 128.
_ROOMY = PORTABLE._replace(registers=128)
# With interleaved gates and ups, an epilogue on Hopper spills if it takes more activations of a row at a time.
INTERLEAVED_PART = 16

TILINGS = {
    "gate_up": _named(_WIDE._replace(parts=1), _PAIRED._replace(parts=2), _LARGE, _ROOMY),
    "project": _named(_WIDE, _PAIRED, _LARGE, _ROOMY),
    "down_backward": _named(_WIDE._replace(parts=8), _PAIRED._replace(parts=8), _LARGE, PORTABLE),
    "weight_grad": _named(_WIDE._replace(parts=4), _PAIRED, _LARGE, PORTABLE, persistent=False),
}
# What the candidate "triton" means on Hopper.
HOPPER = {
    "gate_up": TILINGS["gate_up"]["triton_128x256x64_tma_persistent"],
    "project": TILINGS["project"]["triton_128x256x64_tma_persistent"],
    "down_backward": TILINGS["down_backward"]["triton_128x128x64_tma_persistent"],
    "weight_grad": TILINGS["weight_grad"]["triton_128x256x64_tma"],
}
# What stands in for a tiling with TMA on other GPUs.
_WITHOUT_TMA = {operation: tilings[PORTABLE.name] for operation, tilings in TILINGS.items()}


def suitable_tilings(operation: str, dtype: str, widths: tuple[int, int], device: torch.device) -> list[str]:
    if dtype == "float32" or any(width % 8 for width in widths):
        return ["triton"]
    return [name for name, tiling in TILINGS[operation].items() if tiling.tma == launch.hardware(device).hopper]


def choose_tiling(operation: str, candidate: str, *operands: Tensor, unit: int = 8) -> Tiling:
    """The candidate's tiling, or the portable one where the GPU or the operands' alignment rules that out.

    `operands` are all the tensors that the product would address through TMA, and `unit` is that of its matrices.
    """
    dtype = operands[0].dtype
    if dtype == torch.float32:
        # Unlike allow_tf32, fp32_precision can be read whichever of torch's two interfaces set it.
        return PORTABLE_FP32._replace(tf32=torch.backends.cuda.matmul.fp32_precision == "tf32")
    if dtype not in (torch.bfloat16, torch.float16):
        raise TypeError(f"the Triton experts take bfloat16, float16 or float32, not {dtype}; use backend='torch'")
    tiling = HOPPER[operation] if candidate == "triton" else TILINGS[operation][candidate]
    if unit != 8:
        return PORTABLE
    for operand in operands:
        shape = operand.shape
        if operand.data_ptr() % 16 or shape[-1] % 8 or shape[0] > 2**30:  # a ragged descriptor's limit
            return PORTABLE
    if tiling.tma and not launch.hardware(operands[0].device).hopper:
        return _WITHOUT_TMA[operation]
    return tiling

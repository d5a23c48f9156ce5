"""The six matrix products of the routed experts, and the named ways to compute each."""

from typing import Literal, NamedTuple

import torch

from .backend import Backend

PRODUCTS = ("gate_up", "down", "down_backward", "w2_grad", "w1_grad", "x_grad")
# The operation that computes each product.
OPERATIONS = dict(
    zip(PRODUCTS, ("gate_up", "project", "down_backward", "weight_grad", "weight_grad", "project"), strict=True)
)
LIBRARY = ("torch", "grouped_mm")  # a loop over the experts, and PyTorch's grouped product
MOST_GROUPS = 1023  # that grouped_mm takes on a GPU


class Shape(NamedTuple):
    """What a choice of kernels depends on. The number of tokens is no part of it, since that may change in a run."""

    hidden: int
    width: int  # of an expert, on this rank
    experts: int  # on this rank
    activation: str = "swiglu"  # as `Activation.parse` reads it
    dtype: str = "bfloat16"
    layout: Literal["stack", "separate"] = "stack"
    main_grad: bool = False
    transposed: bool = False  # as in `routed_experts`


class Kernels(NamedTuple):
    """A candidate's name for each product. "triton" is the default tiling for the GPU."""

    gate_up: str
    down: str
    down_backward: str
    w2_grad: str
    w1_grad: str
    x_grad: str
    rows: Backend  # moves the rows, and applies the activation between library products

    @staticmethod
    def all(candidate: str, rows: Backend) -> "Kernels":
        return Kernels(candidate, candidate, candidate, candidate, candidate, candidate, rows)


def candidates(product: str, shape: Shape, device: torch.device, triton: bool = True) -> list[str]:
    """The candidates that are worth timing for `product`."""
    names = ["torch"] + ["grouped_mm"] * (against_grouped_mm(shape, device) is None)
    if triton and against_triton(device, getattr(torch, shape.dtype)) is None:
        from .triton_ops.tilings import suitable_tilings

        names += suitable_tilings(OPERATIONS[product], shape.dtype, (shape.hidden, shape.width), device)
    return names


def triton_candidates(product: str) -> list[str]:
    """The names of all Triton candidates for `product`, on any GPU."""
    from .triton_ops.tilings import TILINGS

    return ["triton", *TILINGS[OPERATIONS[product]]]


def is_persistent(candidate: str) -> bool:
    """Whether it deals its tiles out in advance, and so takes up to twice as long while NCCL holds multiprocessors."""
    return candidate.endswith("_persistent")


def against_triton(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cuda":
        return "the model is not on a GPU"
    if dtype == torch.float64:
        return "the model is in float64"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "the GPU is older than Ampere"
    return None


def against_grouped_mm(shape: Shape, device: torch.device) -> str | None:
    if shape.dtype == "float64":
        return "the model is in float64"
    if device.type == "cuda" and shape.experts > MOST_GROUPS:
        return f"a rank has more than {MOST_GROUPS} experts"
    return None


def grouped_mm_is_fast(shape: Shape, device: torch.device) -> bool:
    """Elsewhere PyTorch copies the offsets to the host, and loops over the groups."""
    usable = device.type == "cuda" and shape.dtype == "bfloat16" and against_grouped_mm(shape, device) is None
    return usable and torch.cuda.get_device_capability(device)[0] in (9, 10)

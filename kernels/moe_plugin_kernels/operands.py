"""What both kinds of expert require of their operands. Kernels trust these shapes, so they are checked here."""

import torch
from torch import Tensor

from .slots import SlotOrder


def check_operands(x: Tensor, weights: Tensor, w1: Tensor, w2: Tensor, slots: SlotOrder, *, swiglu: bool) -> None:
    if w1.dim() != 3 or w2.dim() != 3 or 0 in w2.shape:
        raise ValueError(f"w1 and w2 must be 3-D and not empty, not {tuple(w1.shape)} and {tuple(w2.shape)}")
    experts, hidden, width = w2.shape
    for name, value, shape in (
        ("x", x, (slots.position.shape[0], hidden)),
        ("weights", weights, tuple(slots.position.shape)),
        ("w1", w1, (experts, 2 * width if swiglu else w1.shape[1], hidden)),
        ("slots.offsets", slots.offsets, (experts + 1,)),
    ):
        if value.shape != shape:
            raise ValueError(f"{name} has shape {tuple(value.shape)}, but w2 and the slots call for {shape}")
        if value.device != w2.device:
            raise ValueError(f"{name} is on {value.device}, but w2 is on {w2.device}")
    if not (x.is_floating_point() and x.dtype == w1.dtype == w2.dtype):
        raise TypeError(f"x, w1 and w2 must share a floating dtype, not {x.dtype}, {w1.dtype} and {w2.dtype}")
    wide = torch.promote_types(x.dtype, torch.float32)
    if weights.dtype != wide:
        raise TypeError(f"weights must be {wide} when x is {x.dtype}, not {weights.dtype}")

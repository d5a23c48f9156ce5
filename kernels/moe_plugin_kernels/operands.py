"""What both kinds of expert require of their operands. Kernels trust these shapes, so they are checked here."""

from collections.abc import Iterable
from operator import attrgetter

import torch
from torch import Tensor

from .matrices import count_experts
from .slots import SlotOrder

_kind = attrgetter("shape", "dtype", "device")


def check_operands(
    x: Tensor,
    weights: Tensor,
    w1: list[Tensor],
    w2: list[Tensor],
    slots: SlotOrder,
    *,
    halves: int | None,
    transposed: bool = False,
) -> None:
    """A matrix of `w1` has `halves` rows for each column of `w2`, or any number if that is None."""
    if transposed:
        w1, w2 = ([piece.mT if piece.dim() > 1 else piece for piece in pieces] for pieces in (w1, w2))
    if not w2 or len(w1) != len(w2):
        raise ValueError(f"w1 and w2 must come in the same pieces, not in {len(w1)} and {len(w2)}")
    if w1[0].dim() not in (2, 3) or w2[0].dim() not in (2, 3):
        raise ValueError(f"w1 and w2 must be 2-D or 3-D, not {tuple(w1[0].shape)} and {tuple(w2[0].shape)}")
    (hidden, width), device = w2[0].shape[-2:], w2[0].device
    height = w1[0].shape[-2] if halves is None else halves * width
    expected = [("x", x, (slots.position.shape[0], hidden)), ("weights", weights, tuple(slots.position.shape))]
    for first, second in _distinct(w1, w2):
        stack = second.shape[:1] if second.dim() == 3 else ()
        expected += [("w2", second, (*stack, hidden, width)), ("w1", first, (*stack, height, hidden))]
        if second.numel() == 0:
            raise ValueError(f"w2 must not be empty, and has a piece of shape {tuple(second.shape)}")
        if not (x.is_floating_point() and x.dtype == first.dtype == second.dtype):
            raise TypeError(
                f"x, w1 and w2 must share a floating dtype, not {x.dtype}, {first.dtype} and {second.dtype}"
            )
    expected.append(("slots.offsets", slots.offsets, (count_experts(w2) + 1,)))
    for name, value, shape in expected:
        if value.shape != shape:
            raise ValueError(f"{name} has shape {tuple(value.shape)}, but w2 and the slots call for {shape}")
        if value.device != device:
            raise ValueError(f"{name} is on {value.device}, but w2 is on {device}")
    wide = torch.promote_types(x.dtype, torch.float32)
    if weights.dtype != wide:
        raise TypeError(f"weights must be {wide} when x is {x.dtype}, not {weights.dtype}")


def _distinct(w1: list[Tensor], w2: list[Tensor]) -> Iterable[tuple[Tensor, Tensor]]:
    """One pair of pieces for each kind of pair. Megatron has a pair for each expert, and they are all alike."""
    pairs = zip(w1, w2, strict=True)
    if len(w1) == 1 or torch.compiler.is_compiling():
        return pairs
    return dict(zip(zip(map(_kind, w1), map(_kind, w2), strict=True), pairs, strict=True)).values()

"""Counting and sorting slots by expert, with static shapes and without waiting for the device."""

from torch import Tensor

from . import library
from .backend import Backend
from .slots import SlotOrder


def count_slots(experts: Tensor, num_experts: int, *, backend: Backend = "torch") -> Tensor:
    """The int64 histogram `[E]` of `experts`, less those that are -1."""
    return library.count_slots(experts, num_experts, backend)


def sort_slots(experts: Tensor, num_experts: int, rows: int | None = None, *, backend: Backend = "torch") -> SlotOrder:
    """Sort the slots of `experts` [S,J] (-1 where unused) by expert, stably.

    `rows` is R, by default S·J. The caller guarantees that no more than R slots are used.
    """
    count = experts.numel()
    rows = count if rows is None else rows
    if experts.dim() != 2 or experts.is_floating_point():
        raise ValueError(f"experts must be [S,J] integers, not {experts.dtype} of shape {tuple(experts.shape)}")
    return SlotOrder(*library.sort_slots(experts, num_experts, rows, backend))

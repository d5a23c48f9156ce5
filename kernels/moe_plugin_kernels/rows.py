"""Differentiable movement between the rows of x and the sorted rows."""

from typing import Any

import torch
from torch import Tensor

from . import library
from .backend import Backend
from .slots import SlotOrder


def gather_rows(x: Tensor, slots: SlotOrder, *, backend: Backend) -> Tensor:
    """[S,W] → [R,W]: sorted row r is row order[r] // J of x. Spare rows are undefined."""
    _check_rows("x", x, slots.position.shape[0])
    return _GatherRows.apply(x, slots, backend)


def sum_rows(rows: Tensor, slots: SlotOrder, *, backend: Backend) -> Tensor:
    """[R,W] → [S,W]: each row sums its used slots in order, in at least fp32. Spare rows may hold anything."""
    _check_rows("rows", rows, slots.order.shape[0])
    return _SumRows.apply(rows, slots, backend)


def _check_rows(name: str, value: Tensor, expected: int) -> None:
    if value.dim() != 2 or value.shape[0] != expected:
        raise ValueError(f"{name} has shape {tuple(value.shape)}, but the slots call for [{expected}, width]")


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, slots: SlotOrder, backend: Backend) -> Tensor:
        ctx.save_for_backward(slots.order, slots.position, slots.offsets)
        ctx.backend = backend
        return library.gather_rows(x, slots.tensors, backend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return sum_rows(grad, SlotOrder(*ctx.saved_tensors), backend=ctx.backend), None, None


class _SumRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, slots: SlotOrder, backend: Backend) -> Tensor:
        ctx.save_for_backward(slots.order, slots.position, slots.offsets)
        ctx.backend = backend
        return library.sum_rows(rows, None, slots.tensors, backend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return gather_rows(grad, SlotOrder(*ctx.saved_tensors), backend=ctx.backend), None, None

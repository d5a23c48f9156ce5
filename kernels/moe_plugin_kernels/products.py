"""Runs a named candidate: one fused Triton kernel, or a library product with the row operations around it."""

from typing import Any

import torch
from torch import Tensor

from .activation import Activation
from .backend import operations
from .candidates import LIBRARY
from .matrices import Matrices, experts_in
from .slots import SlotOrder
from .torch_ops.grouped import grouped_weight_grad, looped_weight_grad, multiply


class Products:
    """The products for one routing. Operands are contiguous, and the spare rows of a result are undefined.

    `slots` are a `SlotOrder`'s tensors, and then the schedule if the candidate is Triton's. `rows` is the module of
    operations that moves and activates rows for a library candidate.
    """

    def __init__(self, slots: list[Tensor], candidate: str, rows: Any) -> None:
        self.slots, self.schedule = SlotOrder.unchecked(*slots[:3]), slots[-1]
        self.candidate, self.rows = candidate, rows
        self.fused: Any = None if candidate in LIBRARY else operations("triton")

    def gate_up(
        self,
        x: Tensor,
        weights: Tensor,
        w1: Matrices,
        kind: Activation,
        keep: bool,
        transposed: bool,
        b1: Tensor | None = None,
    ) -> tuple[Tensor | None, Tensor]:
        """The pre-activations, if `keep`, and the weighted activations [R,I]."""
        if self.fused:
            return self.fused.gate_up(
                x, weights, w1, b1, self.slots, self.schedule, kind, keep, transposed, self.candidate
            )
        pre = self._multiply(self.rows.gather_rows(x, self.slots), w1, transpose=not transposed)
        if b1 is not None:
            pre += b1[self.slots.experts_of(torch.arange(len(pre), dtype=torch.int32, device=pre.device))]
        return pre if keep else None, self.rows.activate(pre, kind, weights, self.slots)

    def project(self, rows: Tensor, w: Matrices, transpose: bool, addend: Tensor | None = None) -> Tensor:
        """[R,K] → [S,N]: multiply each sorted row by its expert's matrix, and sum each row's slots and `addend`."""
        if self.fused:
            return self.fused.project(rows, w, self.slots, self.schedule, transpose, addend, self.candidate)
        return self.rows.sum_rows(self._multiply(rows, w, transpose), self.slots, addend)

    def down_backward(
        self, grad_rows: Tensor, pre: Tensor, weights: Tensor, w2: Matrices, kind: Activation, transposed: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """From the sorted upstream gradient: that of `pre`, the weighted activations, and the gradient of `weights`."""
        if self.fused:
            return self.fused.down_backward(
                grad_rows, pre, weights, w2, self.slots, self.schedule, kind, transposed, self.candidate
            )
        hidden = self._multiply(grad_rows, w2, transposed)  # Their gradient, until the activations replace it.
        grad_pre, grad_weights = self.rows.activate_backward(hidden, pre, kind, hidden, weights, self.slots)
        return grad_pre, hidden, grad_weights

    def weight_grad(self, grad: Tensor, rows: Tensor, first: int, count: int) -> Tensor:
        """[R,M] and [R,N] → [count,M,N]: grad[rows of e].T @ rows[rows of e], for the experts from `first` on."""
        if self.candidate == "grouped_mm":
            return grouped_weight_grad(grad, rows, self.slots.offsets, first, count)
        out = grad.new_empty(count, grad.shape[1], rows.shape[1])
        self._weight_grad_into(grad, rows, first, Matrices([out]), add=False)
        return out

    def add_weight_grad(self, grad: Tensor, rows: Tensor, first: int, out: Matrices) -> None:
        """Add the same to `out`, of any dtype. Only `grouped_mm` rounds it to the operands' dtype first."""
        if self.candidate == "grouped_mm":
            view = out.view()
            targets = out.pieces if view is None else [view]
            parts = self.weight_grad(grad, rows, first, out.count).split([experts_in(target) for target in targets])
            for target, part in zip(targets, parts, strict=True):
                target.add_(part.view(target.shape))
        else:
            self._weight_grad_into(grad, rows, first, out, add=True)

    def _weight_grad_into(self, grad: Tensor, rows: Tensor, first: int, out: Matrices, add: bool) -> None:
        if self.fused:
            self.fused.weight_grad(grad, rows, self.slots, self.schedule, first, out, add, self.candidate)
        else:
            looped_weight_grad(grad, rows, self.slots.offsets, first, out, add)

    def _multiply(self, rows: Tensor, w: Matrices, transpose: bool) -> Tensor:
        return multiply(rows, w, self.slots.offsets, transpose=transpose, grouped=self.candidate == "grouped_mm")

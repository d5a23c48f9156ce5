"""Both backends' operations as `torch.library` operators, which take flat arguments and have no autograd of their own.

`slots` are a `SlotOrder`'s tensors. Operands may have any strides, and results are contiguous.
"""

from typing import Any, cast

import torch
from torch import Tensor

from .backend import Backend, operations
from .main_grad import main_grad_of, mark_accumulated
from .rule import Rule
from .slots import SlotOrder
from .tracing import Handle, operator


def _ops(backend: str) -> Any:
    return operations(cast(Backend, backend))


def _dense(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def _routed(logits: Tensor, bias: Any, padding: Any, forced: Any, top_k: int, *_: Any) -> tuple[Tensor, ...]:
    tokens, size = logits.shape
    return (
        logits.new_empty(tokens, top_k, dtype=torch.int64),
        logits.new_empty(tokens, top_k),
        logits.new_empty(size + 1, dtype=torch.int64),
        logits.new_empty(size + 2, dtype=torch.float64),
    )


@operator(_routed)
def route(
    logits: Tensor,
    bias: Tensor,
    padding: Tensor | None,
    forced: Tensor | None,
    top_k: int,
    score: str,
    normalize: bool,
    scale: float,
    num_groups: int,
    group_top_k: int,
    group_score_k: int,
    mass: bool,
    z: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rule = Rule(top_k, score, normalize, scale, num_groups, group_top_k, group_score_k, mass, z)
    return _ops(backend).route(*_dense(logits, bias, padding, forced), rule)


@operator(lambda logits, *_: logits.new_empty(logits.shape))
def route_backward(
    logits: Tensor,
    experts: Tensor,
    by_weights: Tensor,
    by_scores: Tensor | None,
    by_z: Tensor | None,
    score: str,
    normalize: bool,
    scale: float,
    backend: str,
) -> Tensor:
    rule = Rule(experts.shape[1], score, normalize, scale)
    return _ops(backend).route_backward(*_dense(logits, experts, by_weights, by_scores, by_z), rule)


@operator(lambda experts, num_experts, _: experts.new_empty(num_experts, dtype=torch.int64))
def count_slots(experts: Tensor, num_experts: int, backend: str) -> Tensor:
    return _ops(backend).count_slots(experts.contiguous(), num_experts)


def _sorted(experts: Tensor, num_experts: int, rows: int, _: str) -> tuple[Tensor, ...]:
    return tuple(experts.new_empty(shape, dtype=torch.int32) for shape in ((rows,), experts.shape, (num_experts + 1,)))


@operator(_sorted)
def sort_slots(experts: Tensor, num_experts: int, rows: int, backend: str) -> tuple[Tensor, Tensor, Tensor]:
    if not 0 <= rows < 2**31 or experts.numel() >= 2**31:
        raise ValueError(f"{experts.numel()} slots and {rows} rows must both lie in [0, 2^31)")
    slots = _ops(backend).sort_slots(experts.contiguous(), num_experts, rows)
    if rows < experts.numel():
        # The products would write out of bounds. A device reports this at its next synchronisation.
        torch._assert_async(slots.offsets[-1] <= rows, "sort_slots: more slots are used than `rows` reserves")
    return slots.order, slots.position, slots.offsets


@operator(lambda x, slots, _: x.new_empty(slots[0].shape[0], x.shape[1]))
def gather_rows(x: Tensor, slots: list[Tensor], backend: str) -> Tensor:
    return _ops(backend).gather_rows(x.contiguous(), SlotOrder(*slots))


@operator(lambda rows, slots, _: rows.new_empty(slots[1].shape[0], rows.shape[1]))
def sum_rows(rows: Tensor, slots: list[Tensor], backend: str) -> Tensor:
    return _ops(backend).sum_rows(rows.contiguous(), SlotOrder(*slots))


def _activated(x: Tensor, weights: Any, w1: Tensor, slots: list[Tensor], keep: bool, _: str) -> tuple[Tensor, Tensor]:
    rows = slots[0].shape[0]
    return x.new_empty(rows if keep else 0, w1.shape[1]), x.new_empty(rows, w1.shape[1] // 2)


@operator(_activated)
def gate_up(
    x: Tensor, weights: Tensor, w1: Tensor, slots: list[Tensor], keep: bool, backend: str
) -> tuple[Tensor, Tensor]:
    """Without `keep`, the pre-activations have no rows."""
    pre, hidden = _ops(backend).gate_up(*_dense(x, weights, w1), SlotOrder(*slots), keep=keep)
    return x.new_empty(0, w1.shape[1]) if pre is None else pre, hidden


@operator(lambda rows, w, slots, transpose, _: rows.new_empty(slots[1].shape[0], w.shape[1 if transpose else 2]))
def project(rows: Tensor, w: Tensor, slots: list[Tensor], transpose: bool, backend: str) -> Tensor:
    return _ops(backend).project(*_dense(rows, w), SlotOrder(*slots), transpose=transpose)


def _carried_back(grad_rows: Any, pre: Tensor, weights: Tensor, w2: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return pre.new_empty(pre.shape), pre.new_empty(pre.shape[0], w2.shape[2]), weights.new_empty(weights.shape)


@operator(_carried_back)
def down_backward(
    grad_rows: Tensor, pre: Tensor, weights: Tensor, w2: Tensor, slots: list[Tensor], backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    return _ops(backend).down_backward(*_dense(grad_rows, pre, weights, w2), SlotOrder(*slots))


def _weight_shaped(grad: Tensor, rows: Tensor, slots: list[Tensor], *_: Any) -> Tensor:
    return grad.new_empty(slots[2].shape[0] - 1, grad.shape[1], rows.shape[1])


@operator(_weight_shaped)
def weight_grad(grad: Tensor, rows: Tensor, slots: list[Tensor], backend: str) -> Tensor:
    out = _weight_shaped(grad, rows, slots)
    _ops(backend).weight_grad(*_dense(grad, rows), SlotOrder(*slots), out, accumulate=False)
    return out


def accumulate(weight: Tensor, grad: Tensor, rows: Tensor, slots: list[Tensor], backend: str) -> Tensor:
    """Add the weight gradient to `weight.main_grad`, and return the placeholder that autograd is to get."""
    _ops(backend).weight_grad(*_dense(grad, rows), SlotOrder(*slots), main_grad_of(weight), accumulate=True)
    return mark_accumulated(weight)


@operator(lambda key, *_: torch.empty_like(key), stateful=True)
def add_to_main_grad(key: Tensor, name: str, grad: Tensor, rows: Tensor, slots: list[Tensor], backend: str) -> Tensor:
    """`accumulate` for the weight `name` of a `Handle`'s owner. Returns `key` again, for the next operator to use.

    Were the buffer a declared argument, the compiler would be free to copy it, and would refuse a second microbatch
    in flight. A graph cannot return a sparse gradient either, so the placeholder is set directly.
    """
    weight = getattr(Handle.owner(key), name)
    placeholder = accumulate(weight, grad, rows, slots, backend)
    if weight.grad is None:
        weight.grad = placeholder
    return key.clone()


@operator(lambda pre, _: pre.new_empty(pre.shape[0], pre.shape[1] // 2))
def activate(pre: Tensor, backend: str) -> Tensor:
    return _ops(backend).activate(pre.contiguous())


@operator(lambda grad, pre, _: (pre.new_empty(pre.shape), pre.new_empty(grad.shape)))
def activate_backward(grad: Tensor, pre: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    return _ops(backend).activate_backward(*_dense(grad, pre))

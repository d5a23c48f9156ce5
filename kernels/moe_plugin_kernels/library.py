"""Both backends' operations as `torch.library` operators, which take flat arguments and have no autograd of their own.

`slots` are a `SlotOrder`'s tensors, and for a Triton product the schedule after them. Operands may have any strides,
and results are contiguous.
"""

import itertools
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from .activation import Activation
from .backend import operations
from .main_grad import main_grad_of, mark_accumulated, wait_before_hooks
from .matrices import Matrices, pieces_of
from .products import Products
from .rule import Rule
from .slots import SlotOrder, schedule_shape
from .tracing import Handle, operator

_ops: Callable[[str], Any] = operations


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _matrices(pieces: list[Tensor]) -> Matrices:
    return Matrices([*map(Tensor.contiguous, pieces)])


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
    return _ops(backend).route(logits.contiguous(), bias.contiguous(), _dense(padding), _dense(forced), rule)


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
    operands = logits.contiguous(), experts.contiguous(), by_weights.contiguous(), _dense(by_scores), by_z
    return _ops(backend).route_backward(*operands, rule)


@operator(lambda logits, bias, experts, score, bins, _: logits.new_empty(logits.shape[1], bins, dtype=torch.int64))
def count_needed_biases(logits: Tensor, bias: Tensor, experts: Tensor, score: str, bins: int, backend: str) -> Tensor:
    return _ops(backend).count_needed_biases(logits.contiguous(), bias.contiguous(), experts.contiguous(), score, bins)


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
    return _ops(backend).gather_rows(x.contiguous(), SlotOrder.unchecked(*slots))


@operator(lambda rows, addend, slots, _: rows.new_empty(slots[1].shape[0], rows.shape[1]))
def sum_rows(rows: Tensor, addend: Tensor | None, slots: list[Tensor], backend: str) -> Tensor:
    return _ops(backend).sum_rows(rows.contiguous(), SlotOrder.unchecked(*slots), _dense(addend))


@operator(lambda slots: slots[2].new_empty(schedule_shape(slots[0].shape[0], slots[2].shape[0] - 1)))
def schedule_tiles(slots: list[Tensor]) -> Tensor:
    return _ops("triton").schedule_tiles(SlotOrder.unchecked(*slots))


def _activated(
    x: Tensor,
    weights: Any,
    w1: list[Tensor],
    b1: Any,
    slots: list[Tensor],
    kind: str,
    keep: bool,
    transposed: bool,
    *_: Any,
) -> Any:
    rows, height = slots[0].shape[0], w1[0].shape[-1 if transposed else -2]
    return x.new_empty(rows if keep else 0, height), x.new_empty(rows, height // Activation.parse(kind).halves)


@operator(_activated)
def gate_up(
    x: Tensor,
    weights: Tensor,
    w1: list[Tensor],
    b1: Tensor | None,
    slots: list[Tensor],
    activation: str,
    keep: bool,
    transposed: bool,
    candidate: str,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """Without `keep`, the pre-activations have no rows."""
    product, kind = Products(slots, candidate, _ops(backend)), Activation.parse(activation)
    pre, hidden = product.gate_up(
        x.contiguous(), weights.contiguous(), _matrices(w1), kind, keep, transposed, _dense(b1)
    )
    return x.new_empty(0, kind.halves * hidden.shape[1]) if pre is None else pre, hidden


def _projected(rows: Tensor, w: list[Tensor], addend: Any, slots: list[Tensor], transpose: bool, *_: Any) -> Tensor:
    return rows.new_empty(slots[1].shape[0], w[0].shape[-2 if transpose else -1])


@operator(_projected)
def project(
    rows: Tensor,
    w: list[Tensor],
    addend: Tensor | None,
    slots: list[Tensor],
    transpose: bool,
    candidate: str,
    backend: str,
) -> Tensor:
    product = Products(slots, candidate, _ops(backend))
    return product.project(rows.contiguous(), _matrices(w), transpose, _dense(addend))


def _carried_back(
    grad_rows: Any, pre: Tensor, weights: Tensor, w2: Any, slots: Any, kind: str, *_: Any
) -> tuple[Tensor, ...]:
    hidden = pre.new_empty(pre.shape[0], pre.shape[1] // Activation.parse(kind).halves)
    return pre.new_empty(pre.shape), hidden, weights.new_empty(weights.shape)


@operator(_carried_back)
def down_backward(
    grad_rows: Tensor,
    pre: Tensor,
    weights: Tensor,
    w2: list[Tensor],
    slots: list[Tensor],
    activation: str,
    transposed: bool,
    candidate: str,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    operands = grad_rows.contiguous(), pre.contiguous(), weights.contiguous(), _matrices(w2)
    return Products(slots, candidate, _ops(backend)).down_backward(*operands, Activation.parse(activation), transposed)


@operator(lambda grad, rows, slots, first, count, *_: grad.new_empty(count, grad.shape[1], rows.shape[1]))
def weight_grad(
    grad: Tensor, rows: Tensor, slots: list[Tensor], first: int, count: int, candidate: str, backend: str
) -> Tensor:
    """The gradients of `count` experts, from `first` on."""
    return Products(slots, candidate, _ops(backend)).weight_grad(grad.contiguous(), rows.contiguous(), first, count)


def accumulate(
    pieces: list[Tensor], grad: Tensor, rows: Tensor, slots: list[Tensor], first: int, candidate: str, backend: str
) -> list[Tensor]:
    """Add the gradients of experts from `first` on to each piece's `main_grad`, and return autograd's placeholders."""
    product = Products(slots, candidate, _ops(backend))
    for _, alike in itertools.groupby(map(main_grad_of, pieces), attrgetter("dtype")):
        buffers = Matrices(list(alike))
        product.add_weight_grad(grad.contiguous(), rows.contiguous(), first, buffers)
        first += buffers.count
    return [mark_accumulated(piece) for piece in pieces]


@operator(lambda key, *_: torch.empty_like(key), stateful=True)
def add_to_main_grad(
    key: Tensor,
    name: str,
    start: int,
    stop: int,
    grad: Tensor,
    rows: Tensor,
    slots: list[Tensor],
    first: int,
    candidate: str,
    backend: str,
) -> Tensor:
    """`accumulate` for pieces `start:stop` of the weight `name` of a `Handle`'s owner. Returns `key` again, to chain.

    Were the buffer a declared argument, the compiler would be free to copy it, and would refuse a second microbatch
    in flight. A graph cannot return a sparse gradient either, so the placeholder is set directly.
    """
    pieces = pieces_of(getattr(Handle.owner(key), name))[start:stop]
    for piece, placeholder in zip(
        pieces, accumulate(pieces, grad, rows, slots, first, candidate, backend), strict=True
    ):
        wait_before_hooks(piece)
        if piece.grad is None:
            piece.grad = placeholder
    return key.clone()


@operator(lambda pre, kind, _: pre.new_empty(pre.shape[0], pre.shape[1] // Activation.parse(kind).halves))
def activate(pre: Tensor, activation: str, backend: str) -> Tensor:
    return _ops(backend).activate(pre.contiguous(), Activation.parse(activation))


@operator(lambda grad, pre, *_: (pre.new_empty(pre.shape), pre.new_empty(grad.shape)))
def activate_backward(grad: Tensor, pre: Tensor, activation: str, backend: str) -> tuple[Tensor, Tensor]:
    """The gradient of `pre`, and the activations rebuilt."""
    hidden, kind = pre.new_empty(*grad.shape), Activation.parse(activation)
    return _ops(backend).activate_backward(grad.contiguous(), pre.contiguous(), kind, hidden)[0], hidden

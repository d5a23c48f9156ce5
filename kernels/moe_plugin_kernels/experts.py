"""The routed experts as one autograd function over any choice of kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import library
from .activated import activated_experts
from .activation import Activation
from .backend import Backend
from .candidates import LIBRARY, Kernels
from .matrices import Weights, count_experts, experts_in, lie_in_reverse, pieces_of
from .operands import check_operands
from .second_derivative import differentiable_gradients, refuse_second_derivative
from .shared import halves_of
from .slots import SlotOrder
from .tracing import Handle

Delay = Callable[[Callable[[], object]], None]


def routed_experts(
    x: Tensor,
    weights: Tensor,
    w1: Weights,
    w2: Weights,
    slots: SlotOrder,
    *,
    kernels: Kernels,
    activation: str = "swiglu",
    main_grad: bool | Sequence[bool] = False,
    owner: Handle | None = None,
    addend: Tensor | None = None,
    delay: Delay | None = None,
    b1: Tensor | None = None,
    b2: Tensor | None = None,
    transposed: bool = False,
) -> Tensor:
    """out[s] = Σ_j weights[s,j] · expert(x[s]) over the used slots of row s; zeros for a row with none.

    Args:
        x: [S,H]. Rows that no used slot refers to may hold anything, as may their upstream gradient.
        weights: [S,J] fp32, or fp64 when x is. An unused slot's weight may hold anything, and its gradient is zero.
        w1: [E,2I,H] gate and up rows in the activation's order, or [E,I,H] without a gate, in the dtype of x. It may
            also be a sequence of pieces in expert order, each a matrix or a stack, which may lie anywhere.
        w2: [E,H,I], in the same pieces.
        activation: as `Activation.parse` reads it.
        main_grad: for all pieces or for each, whether its gradient is added to its `main_grad`, as Megatron's DDP
            expects. Pass the parameters themselves, not views of them.
        owner: the handle of an object with these `w1` and `w2`, which `main_grad` needs under `torch.compile`.
        addend: [S,H] in the dtype of x, added to the result in the pass that sums the slots.
        delay: backward hands it each product that adds to `main_grad`, to run later, and gives autograd nothing for
            those pieces. Not under `torch.compile`.
        b1, b2: the biases [E,2I] and [E,H] of the two products, in the dtype of x. They get ordinary gradients.
        transposed: w1 is [E,H,2I] and w2 is [E,I,H]. Every product reads them as they lie.
    """
    first, second = pieces_of(w1), pieces_of(w2)
    check_operands(x, weights, first, second, slots, halves=halves_of(activation), transposed=transposed)
    for name, value, shape in (
        ("addend", addend, tuple(x.shape)),
        ("b1", b1, (slots.experts, first[0].shape[-1 if transposed else -2])),
        ("b2", b2, (slots.experts, x.shape[1])),
    ):
        if value is not None and (value.shape != shape or value.dtype != x.dtype or value.device != x.device):
            raise ValueError(f"{name} must be {x.dtype} of shape {shape} on {x.device}")
    if b2 is not None:
        biases = _weighted_biases(weights, b2, slots)
        addend = biases if addend is None else addend + biases
    flags = (main_grad,) * len(first) if isinstance(main_grad, bool) else tuple(main_grad)
    if len(flags) != len(first):
        raise ValueError(f"main_grad has {len(flags)} entries for {len(first)} pieces")
    if "grouped_mm" in kernels and not torch.compiler.is_compiling() and lie_in_reverse(first):
        # So do Megatron's in DDP's buffer. Taken from the last expert to the first, they are a stack without a copy.
        first, second, flags, slots = first[::-1], second[::-1], flags[::-1], slots.reversed()
        b1 = None if b1 is None else b1.flip(0)
    # Inside an autograd function, grad mode is always off and needs_input_grad ignores it.
    trained = any(piece.requires_grad for piece in first + second)
    keep = torch.is_grad_enabled() and (trained or any(t is not None and t.requires_grad for t in (x, weights, b1)))
    anchor = None
    if trained and any(flags) and torch.compiler.is_compiling():
        if owner is None:
            raise ValueError("main_grad=True needs `owner` under torch.compile")
        anchor = owner.anchor
    settings = _Settings(kernels, activation, flags, keep, transposed, delay)
    return _RoutedExperts.apply(settings, slots, anchor, addend, x, weights, b1, *first, *second)


def _weighted_biases(weights: Tensor, b2: Tensor, slots: SlotOrder) -> Tensor:
    """[S,H]: Σ_j weights[s,j] · b2[expert of the slot], as one small dense product."""
    used = slots.position >= 0
    experts = slots.experts_of(slots.position)
    mix = weights.new_zeros(weights.shape[0], b2.shape[0]).scatter_add(1, experts, weights.where(used, 0))
    # The upstream gradient of a row without a used slot may hold anything, and must not reach b2.
    return (mix.to(b2.dtype) @ b2).where(used.any(1, keepdim=True), 0)


def swiglu_experts(
    x: Tensor, weights: Tensor, w1: Weights, w2: Weights, slots: SlotOrder, *, backend: Backend, **options: Any
) -> Tensor:
    """`routed_experts` on the default kernels of `backend`."""
    return routed_experts(x, weights, w1, w2, slots, kernels=Kernels.all(backend, backend), **options)


class _Settings(NamedTuple):
    kernels: Kernels
    activation: str
    main_grad: tuple[bool, ...]  # for each piece
    keep: bool  # whether a backward may need the pre-activations
    transposed: bool
    delay: Delay | None


class _RoutedExperts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: _Settings, order: SlotOrder, *tensors: Any) -> Tensor:
        # Not named in the signature: Dynamo drops `ctx` if `apply` gets as many arguments as there are parameters.
        anchor, addend, x, weights, b1, *pieces = tensors
        kernels, activation, flags, keep, transposed, _ = settings
        w1, w2, slots = list(pieces[: len(flags)]), list(pieces[len(flags) :]), order.tensors
        if any(candidate not in LIBRARY for candidate in kernels[:-1]):
            slots.append(library.schedule_tiles(order.tensors))
        pre, hidden = library.gate_up(
            x, weights, w1, b1, slots, activation, keep, transposed, kernels.gate_up, kernels.rows
        )
        ctx.save_for_backward(pre, anchor, x, weights, b1, *pieces, *slots)
        ctx.settings = settings
        # Saved-tensor hooks, and so checkpointing, hand back tensors that lack the parameters' attributes.
        ctx.parameters = {"w1": w1, "w2": w2} if any(flags) and anchor is None else None
        return library.project(hidden, w2, addend, slots, not transposed, kernels.down, kernels.rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        settings, count = ctx.settings, len(ctx.settings.main_grad)
        head = None, None, None, grad if ctx.needs_input_grad[3] else None
        if not settings.keep:
            return *head, *[None] * (3 + 2 * count)
        saved = list(ctx.saved_tensors)
        if not torch.is_grad_enabled():
            key, *grads = _first_order(ctx, grad, saved)
            return None, None, key, head[-1], *grads
        inputs, slots = saved[2 : 5 + 2 * count], saved[5 + 2 * count :]
        if not any(settings.main_grad):
            return *head, *_second_order(settings, slots, grad, *inputs)
        # DDP discards the `.grad` of a weight whose `main_grad` we add to, and the second-order part would lie there.
        with torch.no_grad():
            grads = _first_order(ctx, grad, saved)[1:]
        return *head, *refuse_second_derivative(grads[:3], [grad, *inputs]), *grads[3:]


def _first_order(ctx: Any, grad: Tensor, saved: list[Any]) -> list[Tensor | None]:
    """The gradients of the anchor, x, the route weights, b1 and the pieces. It empties `saved`, to free `pre` early."""
    kernels, activation, flags, _, transposed, _ = ctx.settings
    count, (need_x, need_weights, need_b1, *needs) = len(flags), ctx.needs_input_grad[4:]
    pre, key, x, weights, _, *rest = saved
    w1, w2, slots, rows = rest[:count], rest[count : 2 * count], rest[2 * count :], kernels.rows
    if not torch.compiler.is_compiling():
        saved.clear()
        ctx.maybe_clear_saved_tensors()  # Unless the graph is retained.

    # A weight gradient reduces over rows, where a gather would halve the depth of its load pipeline. So both read
    # sorted copies, and the order below keeps only one [R,H] tensor alive at a time.
    # The gather also gives autograd's thread the CUDA context that Triton needs to encode a TMA descriptor.
    grad_rows = library.gather_rows(grad, slots[:3], rows)
    grad_pre, hidden, grad_weights = library.down_backward(
        grad_rows, pre, weights, w2, slots, activation, transposed, kernels.down_backward, rows
    )
    del pre
    grad_w2, key = _weight_grads(ctx, key, "w2", w2, needs[count:], grad_rows, hidden, slots, kernels.w2_grad)
    del grad_rows, hidden
    grad_w1: list[Tensor | None] = [None] * count
    if any(needs[:count]):
        x_rows = library.gather_rows(x, slots[:3], rows)
        grad_w1, key = _weight_grads(ctx, key, "w1", w1, needs[:count], grad_pre, x_rows, slots, kernels.w1_grad)
        del x_rows
    grad_x = library.project(grad_pre, w1, None, slots, transposed, kernels.x_grad, rows) if need_x else None
    grad_b1 = None
    if need_b1:  # A bias is a weight whose input is 1. Eight columns keep the rows aligned.
        ones, experts = grad_pre.new_ones(grad_pre.shape[0], 8), slots[2].shape[0] - 1
        grad_b1 = library.weight_grad(grad_pre, ones, slots, 0, experts, kernels.w1_grad, rows)[:, :, 0]
    return [key, grad_x, grad_weights if need_weights else None, grad_b1, *grad_w1, *grad_w2]


def _weight_grads(
    ctx: Any,
    key: Tensor | None,
    name: str,
    pieces: list[Tensor],
    needs: Sequence[bool],
    grad: Tensor,
    rows: Tensor,
    slots: list[Tensor],
    candidate: str,
) -> tuple[list[Tensor | None], Tensor | None]:
    """What autograd gets for each piece, and for the anchor. Neighbours that are treated alike share a launch."""
    settings = ctx.settings
    if settings.transposed:
        grad, rows = rows, grad
    kinds, backend = list(zip(needs, settings.main_grad, strict=True)), settings.kernels.rows
    stops = [index for index in range(1, len(kinds)) if kinds[index] != kinds[index - 1]]
    grads: list[Tensor | None] = []
    for stop in [*stops, len(kinds)]:
        start = len(grads)
        (needed, main_grad), alike, first = kinds[start], pieces[start:stop], count_experts(pieces[:start])
        if not needed:
            grads += [None] * len(alike)
        elif not main_grad:
            grads += _as_pieces(
                library.weight_grad(grad, rows, slots, first, count_experts(alike), candidate, backend), alike
            )
        elif settings.delay is not None:
            parameters = ctx.parameters[name][start:stop]
            settings.delay(
                functools.partial(library.accumulate, parameters, grad, rows, slots, first, candidate, backend)
            )
            grads += [None] * len(alike)
        elif key is None:
            grads += library.accumulate(ctx.parameters[name][start:stop], grad, rows, slots, first, candidate, backend)
        else:
            key = library.add_to_main_grad(key, name, start, stop, grad, rows, slots, first, candidate, backend)
            grads += [None] * len(alike)
    return grads, key


def _as_pieces(stack: Tensor, like: list[Tensor]) -> list[Tensor]:
    parts = stack.split([experts_in(piece) for piece in like]) if len(like) > 1 else [stack]
    return [part if piece.dim() == 3 else part[0] for part, piece in zip(parts, like, strict=True)]


def _second_order(settings: _Settings, slots: list[Tensor], grad: Tensor, *inputs: Tensor) -> list[Tensor | None]:
    """Gradients that can be differentiated again."""
    count, kind, order = len(settings.main_grad), Activation.parse(settings.activation), SlotOrder(*slots[:3])

    def plain(x: Tensor, weights: Tensor, b1: Tensor | None, *pieces: Tensor) -> Tensor:
        matrices = [piece.mT if settings.transposed else piece for piece in pieces]
        return activated_experts(x, weights, matrices[:count], matrices[count:], order, activation=kind, b1=b1)

    return differentiable_gradients(plain, inputs, grad)

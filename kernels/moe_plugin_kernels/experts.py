"""The routed experts as one autograd function over any choice of kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import library
from .activated import activated_experts
from .activation import Activation
from .backend import Backend, operations
from .candidates import LIBRARY, Kernels
from .matrices import Weights, experts_in, pieces_of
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
) -> Tensor:
    """out[s] = Σ_j weights[s,j] · expert(x[s]) over the used slots of row s; zeros for a row with none.

    Args:
        x: [S,H]. Rows that no used slot refers to may hold anything, as may their upstream gradient.
        weights: [S,J] fp32, or fp64 when x is. An unused slot's weight may hold anything, and its gradient is zero.
        w1: [E,2I,H] gate rows, then up rows, or [E,I,H] without a gate, in the dtype of x. It may also be a sequence
            of pieces in expert order, each a matrix or a stack, which may lie anywhere.
        w2: [E,H,I], in the same pieces.
        activation: as `Activation.parse` reads it.
        main_grad: for all pieces or for each, whether its gradient is added to its `main_grad`, as Megatron's DDP
            expects. Pass the parameters themselves, not views of them.
        owner: the handle of an object with these `w1` and `w2`, which `main_grad` needs under `torch.compile`.
        addend: [S,H] in the dtype of x, added to the result in the pass that sums the slots.
        delay: backward hands it each product that adds to `main_grad`, to run later, and gives autograd nothing for
            those pieces. Not under `torch.compile`.
    """
    first, second = pieces_of(w1), pieces_of(w2)
    check_operands(x, weights, first, second, slots, halves=halves_of(activation))
    if addend is not None and (addend.shape, addend.dtype, addend.device) != (x.shape, x.dtype, x.device):
        raise ValueError(f"addend is {addend.dtype} {tuple(addend.shape)} on {addend.device}; it must be like x")
    flags = (main_grad,) * len(first) if isinstance(main_grad, bool) else tuple(main_grad)
    if len(flags) != len(first):
        raise ValueError(f"main_grad has {len(flags)} entries for {len(first)} pieces")
    # Inside an autograd function, grad mode is always off and needs_input_grad ignores it.
    trained = any(piece.requires_grad for piece in first + second)
    keep = torch.is_grad_enabled() and any((trained, x.requires_grad, weights.requires_grad))
    anchor = None
    if trained and any(flags) and torch.compiler.is_compiling():
        if owner is None:
            raise ValueError("main_grad=True needs `owner` under torch.compile")
        anchor = owner.anchor
    settings = _Settings(kernels, activation, flags, keep, delay)
    return _RoutedExperts.apply(settings, slots, anchor, addend, x, weights, *first, *second)


def swiglu_experts(
    x: Tensor, weights: Tensor, w1: Weights, w2: Weights, slots: SlotOrder, *, backend: Backend, **options: Any
) -> Tensor:
    """`routed_experts` on the default kernels of `backend`."""
    operations(backend)
    return routed_experts(x, weights, w1, w2, slots, kernels=Kernels.all(backend, backend), **options)


class _Settings(NamedTuple):
    kernels: Kernels
    activation: str
    main_grad: tuple[bool, ...]  # for each piece
    keep: bool  # whether a backward may need the pre-activations
    delay: Delay | None


class _RoutedExperts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: _Settings, order: SlotOrder, *tensors: Any) -> Tensor:
        # Not named in the signature: Dynamo drops `ctx` if `apply` gets as many arguments as there are parameters.
        anchor, addend, x, weights, *pieces = tensors
        kernels, activation, flags, keep, _ = settings
        w1, w2, slots = list(pieces[: len(flags)]), list(pieces[len(flags) :]), order.tensors
        if any(candidate not in LIBRARY for candidate in kernels[:-1]):
            slots.append(library.schedule_tiles(order.tensors))
        pre, hidden = library.gate_up(x, weights, w1, slots, activation, keep, kernels.gate_up, kernels.rows)
        ctx.save_for_backward(pre, anchor, x, weights, *pieces, *slots)
        ctx.settings = settings
        # Saved-tensor hooks, and so checkpointing, hand back tensors that lack the parameters' attributes.
        ctx.parameters = {"w1": w1, "w2": w2} if any(flags) and anchor is None else None
        return library.project(hidden, w2, addend, slots, True, kernels.down, kernels.rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        settings, count = ctx.settings, len(ctx.settings.main_grad)
        head = None, None, None, grad if ctx.needs_input_grad[3] else None
        if not settings.keep:
            return *head, *[None] * (2 + 2 * count)
        saved = list(ctx.saved_tensors)
        if not torch.is_grad_enabled():
            key, *grads = _first_order(ctx, grad, saved)
            return None, None, key, head[-1], *grads
        inputs, slots = saved[2 : 4 + 2 * count], saved[4 + 2 * count :]
        if not any(settings.main_grad):
            return *head, *_second_order(settings, slots, grad, *inputs)
        # DDP discards the `.grad` of a weight whose `main_grad` we add to, and the second-order part would lie there.
        with torch.no_grad():
            grads = _first_order(ctx, grad, saved)[1:]
        return *head, *refuse_second_derivative(grads[:2], [grad, *inputs]), *grads[2:]


def _first_order(ctx: Any, grad: Tensor, saved: list[Any]) -> list[Tensor | None]:
    """The gradients of the anchor, x, the route weights and the pieces. It empties `saved`, to free `pre` early."""
    kernels, activation, flags, *_ = ctx.settings
    count, (need_x, need_weights, *needs) = len(flags), ctx.needs_input_grad[4:]
    pre, key, x, weights, *rest = saved
    w1, w2, slots, rows = rest[:count], rest[count : 2 * count], rest[2 * count :], kernels.rows
    if not torch.compiler.is_compiling():
        saved.clear()
        ctx.maybe_clear_saved_tensors()  # Unless the graph is retained.

    # A weight gradient reduces over rows, where a gather would halve the depth of its load pipeline. So both read
    # sorted copies, and the order below keeps only one [R,H] tensor alive at a time.
    # The gather also gives autograd's thread the CUDA context that Triton needs to encode a TMA descriptor.
    grad_rows = library.gather_rows(grad, slots[:3], rows)
    grad_pre, hidden, grad_weights = library.down_backward(
        grad_rows, pre, weights, w2, slots, activation, kernels.down_backward, rows
    )
    del pre
    grad_w2, key = _weight_grads(ctx, key, "w2", w2, needs[count:], grad_rows, hidden, slots, kernels.w2_grad)
    del grad_rows, hidden
    grad_w1: list[Tensor | None] = [None] * count
    if any(needs[:count]):
        x_rows = library.gather_rows(x, slots[:3], rows)
        grad_w1, key = _weight_grads(ctx, key, "w1", w1, needs[:count], grad_pre, x_rows, slots, kernels.w1_grad)
        del x_rows
    grad_x = library.project(grad_pre, w1, None, slots, False, kernels.x_grad, rows) if need_x else None
    return [key, grad_x, grad_weights if need_weights else None, *grad_w1, *grad_w2]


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
    kinds = list(zip(needs, ctx.settings.main_grad, strict=True))
    starts = [index for index in range(len(kinds)) if index == 0 or kinds[index] != kinds[index - 1]]
    grads: list[Tensor | None] = []
    first, backend = 0, ctx.settings.kernels.rows
    for start, stop in zip(starts, [*starts[1:], len(kinds)], strict=True):
        (needed, main_grad), sizes = kinds[start], [experts_in(piece) for piece in pieces[start:stop]]
        if not needed:
            grads += [None] * len(sizes)
        elif not main_grad:
            stack = library.weight_grad(grad, rows, slots, first, sum(sizes), candidate, backend)
            parts = stack.split(sizes) if len(sizes) > 1 else [stack]
            grads += [
                part if like.dim() == 3 else part[0] for part, like in zip(parts, pieces[start:stop], strict=True)
            ]
        elif ctx.settings.delay is not None:
            parameters = ctx.parameters[name][start:stop]
            product = functools.partial(library.accumulate, parameters, grad, rows, slots, first, candidate, backend)
            ctx.settings.delay(product)
            grads += [None] * len(sizes)
        elif key is None:
            grads += library.accumulate(ctx.parameters[name][start:stop], grad, rows, slots, first, candidate, backend)
        else:
            key = library.add_to_main_grad(key, name, start, stop, grad, rows, slots, first, candidate, backend)
            grads += [None] * len(sizes)
        first += sum(sizes)
    return grads, key


def _second_order(settings: _Settings, slots: list[Tensor], grad: Tensor, *inputs: Tensor) -> list[Tensor | None]:
    """Gradients that can be differentiated again."""
    count, kind, order = len(settings.main_grad), Activation.parse(settings.activation), SlotOrder(*slots[:3])

    def plain(x: Tensor, weights: Tensor, *pieces: Tensor) -> Tensor:
        return activated_experts(x, weights, pieces[:count], pieces[count:], order, activation=kind)

    return differentiable_gradients(plain, inputs, grad)

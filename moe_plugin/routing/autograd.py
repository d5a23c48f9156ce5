"""The autograd functions through which a router's backward reaches its `Balancer`.

Whatever touches a balancer is an operator that `torch.compile` does not look into, and that runs as ordinary Python
each time. So a compiled layer knows nothing of steps, schedules or process groups, and none of them recompiles it.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from moe_plugin.balancing.balancer import Balancer, Gradients, Phase
from moe_plugin.balancing.calls import Admitted, Call
from moe_plugin.balancing.scopes import Documents, Microbatch
from moe_plugin_kernels import Backend, count_slots, library
from moe_plugin_kernels.rule import Rule
from moe_plugin_kernels.second_derivative import refuse_second_derivative
from moe_plugin_kernels.torch_ops.scores import scores_of
from moe_plugin_kernels.tracing import Handle, operator

# What the router's kernel returns, and then the call's ticket: see `torch_ops/route.py` and `Call`.
Selection = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


def anchor_for(balancer: Balancer, training: bool, differentiable: bool) -> Tensor | None:
    """A tensor that requires a gradient, if a call that no gradient reaches must have a backward all the same."""
    needed = training and not differentiable and torch.is_grad_enabled() and balancer.counts_without_gradient
    return balancer.handle.anchor if needed else None


class FusedRoute(torch.autograd.Function):
    """Logits → experts, weights, the ticket and the counts. One kernel does the forward, and one the whole backward."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        anchor: Tensor | None,
        documents: Documents | None,
        select: Callable[[Tensor], Selection],
        rule: Rule,
        backend: Backend,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        experts, weights, counts, sums, ticket = select(logits)
        ctx.save_for_backward(ticket, logits, experts, weights, counts, sums, documents.index if documents else None)
        ctx.documents = documents.count if documents else 0
        ctx.options = rule.score, rule.normalize, rule.scale, backend
        ctx.mark_non_differentiable(ticket)
        ctx.set_materialize_grads(False)
        _keep_call(ctx, ticket)
        return experts, weights, ticket, counts

    @staticmethod
    def backward(ctx: Any, _: Any, grad_weights: Tensor | None, *__: Any) -> tuple[Tensor | None, ...]:
        ticket, logits, experts, weights, counts, sums, index = ctx.saved_tensors
        needs_logits, needs_anchor = ctx.needs_input_grad[:2]
        grad_weights = torch.zeros_like(weights) if grad_weights is None else grad_weights
        flags = ctx.documents, needs_logits, torch.compiler.is_compiling()
        with torch.no_grad():
            grad_logits, grad_anchor = _fused_backward(
                ticket, grad_weights, logits, experts, weights, counts, sums, index, *flags, *ctx.options
            )
        (guarded,) = refuse_second_derivative([grad_logits], [grad_weights, logits])
        return guarded if needs_logits else None, grad_anchor if needs_anchor else None, None, None, None, None


class Balanced(torch.autograd.Function):
    """Passes any router's `weights` on. In backward, it gives the losses' gradients to `scores [T,N]` and `z [T]`."""

    @staticmethod
    def forward(
        ctx: Any,
        weights: Tensor,
        scores: Tensor,
        z: Tensor | None,
        anchor: Tensor | None,
        ticket: Tensor,
        experts: Tensor,
        route_weights: Tensor,
        for_selection: Tensor | None,
        documents: Documents | None,
    ) -> Tensor:
        index = documents.index if documents else None
        ctx.save_for_backward(ticket, scores, z, experts, route_weights, for_selection, index)
        ctx.documents = documents.count if documents else 0
        _keep_call(ctx, ticket)
        return pass_weights(ticket, weights)

    @staticmethod
    def backward(ctx: Any, grad_weights: Tensor) -> tuple[Tensor | None, ...]:
        ticket, scores, z, experts, weights, for_selection, index = ctx.saved_tensors
        _, needs_scores, needs_z, needs_anchor = ctx.needs_input_grad[:4]
        with torch.no_grad():
            flags = ctx.documents, needs_scores, torch.compiler.is_compiling()
            grad_scores, grad_z, grad_anchor = _balanced_backward(
                ticket, scores, z, experts, weights, for_selection, index, *flags
            )
        needed = [grad_scores if needs_scores else None, grad_z if needs_z else None]
        gradients = refuse_second_derivative(needed, [grad_weights, scores])
        return grad_weights, *gradients, grad_anchor if needs_anchor else None, None, None, None, None, None


class _Scores:
    """Computes the scores when they are first asked for."""

    def __init__(self, logits: Tensor, score: str) -> None:
        self._logits, self._score = logits, score
        self._scores: Tensor | None = None

    def __call__(self) -> Tensor:
        if self._scores is None:
            self._scores = scores_of(self._logits, self._score)
        return self._scores


def _keep_call(ctx: Any, ticket: Tensor) -> None:
    """A hook that offloads saved tensors may replace the ticket by a copy. A compiled graph holds the call itself."""
    if not torch.compiler.is_compiling():
        ctx.call = Call.of(ticket)


def _backward(ticket: Tensor, microbatch: Microbatch, differentiable: bool) -> Gradients:
    call = Call.of(ticket)
    if call is None:
        raise RuntimeError("An MoE router's backward has lost its forward. Please report how the model is wrapped.")
    return call.balancer.backward(call, microbatch, differentiable)


@operator(lambda ticket, grad, logits, *_: (logits.new_empty(logits.shape), torch.empty_like(ticket)), stateful=True)
def _fused_backward(
    ticket: Tensor,
    grad_weights: Tensor,
    logits: Tensor,
    experts: Tensor,
    weights: Tensor,
    counts: Tensor,
    sums: Tensor,
    document_index: Tensor | None,
    document_count: int,
    differentiable: bool,
    compiled: bool,
    score: str,
    normalize: bool,
    scale: float,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """The whole objective's gradient with respect to the logits, and a dummy gradient for the anchor."""
    experts, weights, counts, sums = _owned(compiled, experts, weights, counts, sums)
    microbatch = Microbatch(
        experts=experts,
        weights=weights,
        requested=counts[:-1],
        non_finite=counts[-1],
        score_sums=sums[:-2],
        z_sum=sums[-2],
        tokens=sums[-1],
        documents=None if document_index is None else Documents(document_index, document_count),
        scores=_Scores(logits, score),
        selected_on=(logits, score),
        backend=cast(Backend, backend),
    )
    grad_scores, grad_z = _backward(ticket, microbatch, differentiable)
    options = score, normalize, scale, backend
    return library.route_backward(logits, experts, grad_weights, grad_scores, grad_z, *options), ticket.clone()


def _balanced_shapes(ticket: Tensor, scores: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return scores.new_empty(scores.shape), scores.new_empty(len(scores)), torch.empty_like(ticket)


@operator(_balanced_shapes, stateful=True)
def _balanced_backward(
    ticket: Tensor,
    scores: Tensor,
    z: Tensor | None,
    experts: Tensor,
    weights: Tensor,
    for_selection: Tensor | None,
    document_index: Tensor | None,
    document_count: int,
    differentiable: bool,
    compiled: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    valid = experts[:, :1] >= 0
    experts, weights, scores = *_owned(compiled, experts, weights), scores.where(valid, 0)
    microbatch = Microbatch(
        experts=experts,
        weights=weights.to(scores.dtype),
        requested=count_slots(experts, scores.shape[1]),
        non_finite=(~scores.sum(1).isfinite()).sum(),
        score_sums=scores.sum(0).double(),
        z_sum=scores.new_zeros((), dtype=torch.float64) if z is None else z.where(valid[:, 0], 0).sum().double(),
        tokens=valid.sum(dtype=torch.float64),
        documents=None if document_index is None else Documents(document_index, document_count),
        scores=lambda: scores,
        selected_on=(scores if for_selection is None else for_selection, "topk_softmax"),
    )
    grad_scores, grad_z = _backward(ticket, microbatch, differentiable)
    grad_scores = torch.zeros_like(scores) if grad_scores is None else grad_scores.where(valid, 0)
    return grad_scores, scores.new_zeros(len(scores)) if grad_z is None else grad_z * valid[:, 0], ticket.clone()


@operator(lambda ticket, weights: torch.empty_like(weights), stateful=True)
def pass_weights(ticket: Tensor, weights: Tensor) -> Tensor:
    """A copy of `weights`, or in a recompute of the first forward's."""
    call = Call.of(ticket)
    return (weights if call is None else call.first_weights(weights)).clone()


def add_to_prepass(balancer: Balancer, weights: Tensor, experts: Tensor, scores: Tensor) -> Tensor:
    """Count a forward of the routing prepass, for a router that goes through `Balanced`. Returns `weights`."""
    assert balancer.phase is Phase.PREPASS
    score_sums = scores.where(experts[:, :1] >= 0, 0).sum(0)
    return _add_to_prepass(balancer.handle.key, weights, count_slots(experts, scores.shape[1]), score_sums)


@operator(lambda key, weights, *_: torch.empty_like(weights), stateful=True)
def _add_to_prepass(key: Tensor, weights: Tensor, requested: Tensor, score_sums: Tensor) -> Tensor:
    Handle.owner(key).add_to_prepass(requested, score_sums.double())
    return weights.clone()


def report_admission(ticket: Tensor, routes: Tensor, admitted: Admitted) -> Tensor:
    """Tell a call what capacity did with its routes, for its backward to count.

    Returns `routes`, an integer or boolean tensor. Use the result, or the compiler will remove the report.
    """
    tensors = admitted.dropped, admitted.lost, admitted.requested, admitted.kept, admitted.held
    return _report_admission(ticket, routes, list(admitted.shape), *tensors, torch.compiler.is_compiling())


@operator(lambda ticket, routes, *_: torch.empty_like(routes), stateful=True)
def _report_admission(
    ticket: Tensor,
    routes: Tensor,
    shape: list[int],
    dropped: Tensor | None,
    lost: Tensor | None,
    requested: Tensor | None,
    kept: Tensor | None,
    held: Tensor | None,
    compiled: bool,
) -> Tensor:
    routes, *tensors = _owned(compiled, routes, dropped, lost, requested, kept, held)
    if call := Call.of(ticket):
        call.admitted = Admitted(tuple(shape), *tensors)
    return routes


def _owned(compiled: bool, *tensors: Any) -> list[Any]:
    """Tensors that may be kept beyond the operator. A compiled graph reuses the memory of its own."""
    return [tensor.clone() if compiled and tensor is not None else tensor for tensor in tensors]

"""Routing under autograd, with a balancer's counting hung on its backward.

Whatever touches a balancer is an operator that `torch.compile` does not look into, and that runs as ordinary Python
each time. So a compiled layer knows nothing of steps, schedules or process groups, and none of them recompiles it.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moe_plugin.balancing.balancer import Balancer, Routed
from moe_plugin.balancing.losses import Documents
from moe_plugin.routing.scores import scores_of
from moe_plugin_kernels import Backend, library
from moe_plugin_kernels.rule import Rule
from moe_plugin_kernels.tracing import Handle, operator


def route_and_count(
    balancer: Balancer,
    rule: Rule,
    logits: Tensor,
    padding: Tensor | None,
    forced: Tensor | None,
    documents: Documents | None,
    backend: Backend,
) -> tuple[Tensor, Tensor]:
    """The experts and the weights `[T,K]` for `logits [T,N]`. In training, their backward counts and balances."""
    handle, key = balancer.handle, None
    if balancer.in_prepass:
        experts, weights, counts, _ = library.route(logits.detach(), balancer.bias, padding, forced, *rule, backend)
        return experts, _note_prepass(handle.key, weights, counts)
    if balancer.training and torch.is_grad_enabled():
        # A frozen router's routes still steer the bias.
        frozen = not logits.requires_grad and (balancer.control.moves or balancer.observer is not None)
        key = handle.anchor if frozen else handle.key
    return _Route.apply(logits, key, padding, forced, documents, balancer, rule, backend)


def counting_drops(balancer: Balancer, weights: Tensor, dropped: Tensor) -> Tensor:
    """`weights`, whose backward adds `dropped [N]` to the step's counters."""
    return _CountDrops.apply(weights, dropped, balancer) if balancer.training and weights.requires_grad else weights


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        key: Tensor | None,
        padding: Tensor | None,
        forced: Tensor | None,
        documents: Documents | None,
        balancer: Balancer,
        rule: Rule,
        backend: Backend,
    ) -> tuple[Tensor, Tensor]:
        experts, weights, counts, sums = library.route(logits, balancer.bias, padding, forced, *rule, backend)
        ctx.save_for_backward(key, logits, experts, weights, counts, sums, documents.index if documents else None)
        ctx.balancer = balancer  # Its handle does not keep it alive.
        ctx.documents = documents.count if documents else 0
        ctx.options = rule.score, rule.normalize, rule.scale, backend
        ctx.set_materialize_grads(False)
        return experts, weights

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Any, by_weights: Tensor) -> tuple[Tensor | None, ...]:
        key, logits, experts, weights, counts, sums, index = ctx.saved_tensors
        by_key, by_weights = None, torch.zeros_like(weights) if by_weights is None else by_weights
        if key is None:
            by_logits = library.route_backward(logits, experts, by_weights, None, None, *ctx.options)
        else:
            seen = logits, experts, weights, counts, sums, index, ctx.documents
            by_logits, by_key = _count(key, by_weights, *seen, torch.compiler.is_compiling(), *ctx.options)
        need_logits, need_key = ctx.needs_input_grad[:2]
        return by_logits if need_logits else None, by_key if need_key else None, None, None, None, None, None, None


class _CountDrops(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, dropped: Tensor, balancer: Balancer) -> Tensor:
        ctx.save_for_backward(balancer.handle.key, dropped)
        ctx.balancer = balancer
        return weights.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, by_weights: Tensor) -> tuple[Tensor, None, None]:
        key, dropped = ctx.saved_tensors
        return _count_drops(key, by_weights, dropped), None, None


@operator(lambda key, by_weights, logits, *_: (logits.new_empty(logits.shape), torch.empty_like(key)), stateful=True)
def _count(
    key: Tensor,
    by_weights: Tensor,
    logits: Tensor,
    experts: Tensor,
    weights: Tensor,
    counts: Tensor,
    sums: Tensor,
    document_index: Tensor | None,
    document_count: int,
    borrowed: bool,
    score: str,
    normalize: bool,
    scale: float,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """The whole objective's gradient by the logits, and one for the anchor."""
    balancer = Handle.owner(key)
    if borrowed and balancer.observer:  # It keeps them for later, and a compiled graph reuses their memory.
        experts, weights, counts = experts.clone(), weights.clone(), counts.clone()
    documents = None if document_index is None else Documents(document_index, document_count)
    scores = functools.partial(scores_of, logits, score)
    by_scores, by_z = balancer.count_routed(Routed(experts, weights, counts, sums), scores, documents)
    by_logits = library.route_backward(logits, experts, by_weights, by_scores, by_z, score, normalize, scale, backend)
    return by_logits, key.clone()


@operator(lambda key, by_weights, dropped: torch.empty_like(by_weights), stateful=True)
def _count_drops(key: Tensor, by_weights: Tensor, dropped: Tensor) -> Tensor:
    Handle.owner(key).count_drops(dropped)
    return by_weights.clone()


@operator(lambda key, weights, counts: torch.empty_like(weights), stateful=True)
def _note_prepass(key: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    Handle.owner(key).prepass.append(counts[:-1].clone())
    return weights.clone()

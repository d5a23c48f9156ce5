"""Load-balancing losses. Each is a function of one balance batch's load and mean scores."""

from collections.abc import Callable

import torch
from torch import Tensor

from moe_plugin.balancing.scopes import BalanceBatches, Microbatch, Pool
from moe_plugin.compat import autograd_enabled
from moe_plugin.errors import ConfigError
from moe_plugin_kernels import count_slots
from moe_plugin_kernels.backend import operations
from moe_plugin_kernels.torch_ops.add_loss import relative_load

# (load [..., N], mean scores [..., N]) → loss [...]
BalanceLossFunction = Callable[[Tensor, Tensor], Tensor]


def switch(load: Tensor, scores: Tensor) -> Tensor:
    """The Switch Transformer's loss, N·Σᵢ fᵢ·Pᵢ, for each expert's share f of the routes and mean score P."""
    return (load * scores).sum(-1)


def balance_loss(scores: Tensor, experts: Tensor) -> Tensor:
    """The load-balancing loss N·Σᵢ fᵢ·pᵢ of one batch, without a coefficient. It is 1 when the load is even.

    Args:
        scores: `[T,N]`, each row summing to one.
        experts: `[T,K]`, the experts that each token requested.
    """
    if scores.dim() != 2 or experts.dim() != 2 or len(scores) != len(experts):
        shapes = f"{tuple(scores.shape)} and {tuple(experts.shape)}"
        raise ConfigError(f"scores and experts have shapes {shapes}; give [T,N] and [T,K].")
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    load = relative_load(count_slots(experts, scores.shape[1]), scores.dtype)
    return switch(load, scores.sum(0)) / max(len(scores), 1)


def add_linear_loss(total: Tensor, sums: Tensor, pool: Pool, factor: Tensor, microbatch: Microbatch) -> Tensor:
    """The Switch loss of this rank's score `sums`, or the z-loss, in one kernel; see `torch_ops/add_loss.py`."""
    batch = pool.requested, pool.earlier, factor, pool.routes_each
    return operations(microbatch.backend).add_loss(total, sums, microbatch.tokens, *batch, microbatch.weights.dtype)


def loss_and_gradient(
    function: BalanceLossFunction, batches: BalanceBatches, microbatch: Microbatch
) -> tuple[Tensor, Tensor]:
    """This rank's part of a loss.

    Returns:
        `[2]`: the loss summed over this rank's tokens with their weights, and the sum of those weights.
        `[N]` or `[T,N]`: the gradient with respect to a valid token's scores, apart from its weight.
    """
    dtype, index, weights = microbatch.weights.dtype, batches.token_batch, batches.token_weights
    load = relative_load(batches.requested, dtype)
    if function is switch:
        # It is linear in the scores, so a rank's own scores give its part, and none have to be summed over ranks.
        if index is None:
            return torch.stack([switch(load, microbatch.score_sums), microbatch.tokens]) * weights, load
        gradient = load[index]
        values = switch(gradient, microbatch.scores())
    else:
        assert batches.score_sums is not None
        values, gradient = _differentiate(function, load, batches.score_sums)
        if index is None:
            return torch.stack([values * microbatch.tokens, microbatch.tokens]) * weights, gradient
        values, gradient = values[index], gradient[index]
    return (torch.stack([values, torch.ones_like(values)], 1) * weights).sum(0), gradient


def _differentiate(function: BalanceLossFunction, load: Tensor, score_sums: Tensor) -> tuple[Tensor, Tensor]:
    """Each batch's loss, and its gradient with respect to the mean scores. Both are zero for an empty batch."""
    tokens = score_sums.sum(-1, keepdim=True)  # Each token's scores sum to one.
    with autograd_enabled():
        scores = (score_sums / tokens).to(load.dtype).requires_grad_()
        losses = function(load, scores)
        if losses.shape != load.shape[:-1] or not losses.requires_grad:
            raise ConfigError(
                f"gave shape {tuple(losses.shape)} for scores of shape {tuple(scores.shape)}; it must "
                "reduce the last axis only, and be differentiable in the scores.",
                "balance.loss",
            )
        (gradient,) = torch.autograd.grad(losses.sum(), scores)
    return losses.detach().where(tokens[..., 0] != 0, 0), gradient.where(tokens != 0, 0)

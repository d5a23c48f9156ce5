"""Balancing and monitoring for any router that can give its scores and its chosen experts."""

from typing import Any

import torch
from torch import Tensor, nn

from moe_plugin import compat
from moe_plugin.balancing.balancer import Balancer, Phase
from moe_plugin.balancing.bias import BiasController
from moe_plugin.balancing.calls import Checkpoints
from moe_plugin.balancing.host import Host
from moe_plugin.balancing.scopes import Documents
from moe_plugin.config import MoEConfig
from moe_plugin.errors import ConfigError
from moe_plugin.routing.autograd import Balanced, add_to_prepass, anchor_for, pass_weights
from moe_plugin.routing.scores import Scores
from moe_plugin_kernels.tracing import Handle, operator


def balanced(
    balancer: Balancer,
    ticket: Tensor,
    weights: Tensor,
    experts: Tensor,
    scores: Scores,
    documents: Documents | None,
    *,
    training: bool,
    route_weights: Tensor | None = None,
) -> Tensor:
    """`weights`, whose backward now also counts the call and adds the gradients of the balance losses.

    Args:
        ticket: of the call, which the router has begun.
        weights: the router's output that the rest of the model differentiates, of any shape.
        experts: `[T,K]` int64, as requested; -1 at padding.
        scores: they must be finite at padding.
        documents: needed if the instance scope is on.
        route_weights: `[T,K]`, zero at padding, if `weights` are not that.
    """
    if balancer.phase is Phase.PREPASS:
        return add_to_prepass(balancer, weights, experts, scores.normalised())
    if not torch.is_grad_enabled():
        return pass_weights(ticket, weights)  # A reentrant checkpoint may yet recompute it.
    z = None
    if "z" in balancer.options.loss_terms:
        if scores.logits is None:
            raise ConfigError("needs logits, and this router gives only scores; leave it out.", "z_loss_coeff")
        z = scores.logits.logsumexp(1).square()
    controller, normalised = balancer.controller, scores.normalised()
    asks = isinstance(controller, BiasController) and 0 not in controller.statistic_shape
    for_selection = scores.for_selection().detach() if asks else None
    anchor = anchor_for(balancer, training, weights.requires_grad or normalised.requires_grad)
    route_weights = (weights if route_weights is None else route_weights).detach()
    return Balanced.apply(weights, normalised, z, anchor, ticket, experts, route_weights, for_selection, documents)


class AttachedBalancer(Balancer):
    """Balances or watches a router of another library. It adds no parameter, and no key to the state dict.

    In each forward of the router, call `begin`, and then pass its results through `balanced`. A `Step` finds it if it
    is a child of the router, and otherwise has to be given it.

    Args:
        router: has the `weight` whose `requires_grad` tells whether it is frozen.
        bias: the name of the router's own selection bias, if it has one.
        watch_only: the host applies the losses and moves the bias, and `options` only describe them. Pass `balanced`
            detached scores.
    """

    def __init__(
        self, options: MoEConfig, router: nn.Module, host: Host, *, bias: str | None = None, watch_only: bool = False
    ) -> None:
        # The router is not a child. Nor is it called `router`, by which people look for a model's MoE layers.
        vars(self).update(attached_to=router, _bias_name=bias, watch_only=watch_only)
        super().__init__(options, host)

    def _create_bias(self) -> None:
        self._zeros = torch.zeros(self.options.num_experts, dtype=torch.float32, device="cpu")

    @property
    def bias(self) -> Tensor:  # type: ignore[override]
        router: Any = self.attached_to
        own = getattr(router, str(self._bias_name), None)
        if own is None:
            if self._zeros.device != router.weight.device:  # Made anew, since one on the meta device cannot move.
                self._zeros = torch.zeros_like(self._zeros, device=router.weight.device)
            own = self._zeros
        return own

    def begin(self, tokens: Tensor) -> Tensor:
        """The ticket of a new call, or of the one that this forward recomputes. `tokens` is any tensor of the call."""
        return _begin_call(self.handle.key, tokens.detach(), *call_context(self.attached_to))


def call_context(router: Any) -> tuple[bool, bool, bool]:
    """What a router's operator cannot see for itself: whether the call may be trained on, is nested, is compiled."""
    compiled = torch.compiler.is_compiling()
    nested = compiled or compat.inside_autograd_function()
    return router.training or torch.is_grad_enabled(), nested, compiled


@operator(lambda key, *_: torch.empty_like(key), stateful=True)
def _begin_call(key: Tensor, tokens: Tensor, may_train: bool, nested: bool, compiled: bool) -> Tensor:
    balancer = Handle.owner(key)
    return balancer.begin_call(balancer.attached_to, Checkpoints(nested, compiled), may_train).ticket()

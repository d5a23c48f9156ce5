"""Balances, watches and replays a transformers router, which still computes its own logits, selection and weights."""

import contextlib
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moe_plugin.balancing.balancer import Phase, applicable
from moe_plugin.balancing.calls import Admitted, Call, Checkpoints
from moe_plugin.balancing.host import Host
from moe_plugin.compat import without_dispatch_modes
from moe_plugin.config import Balance, MoEConfig
from moe_plugin.errors import ConfigError
from moe_plugin.notices import warn_once
from moe_plugin.routing.attach import AttachedBalancer, balanced, call_context
from moe_plugin.routing.recording import Recording, Replay
from moe_plugin.routing.scores import Scores, score_function
from moe_plugin.transformers import compat
from moe_plugin.transformers.recognition import Block, RouterRule, matrix_of
from moe_plugin.transformers.selection import Selection
from moe_plugin.transformers.tokens import Tokens, current_tokens


@dataclass(frozen=True)
class Routed:
    """What our experts need of a router's call. It travels on the tensor of expert ids, through the model's code."""

    ticket: Tensor
    tokens: Tokens

    @staticmethod
    def of(experts: Tensor) -> "Routed | None":
        return vars(experts).get("moe_plugin_routed")


@dataclass(frozen=True)
class _BiasOnLogits(Scores):
    def for_selection(self) -> Tensor:
        assert self.logits is not None
        return self.logits


class RouterBalancer(AttachedBalancer):
    """A child of the router, and what the router's `forward` calls.

    Args:
        own_coeff: the model's own coefficient, converted to ours. It is the default when a loss is asked for.
        depth: the index of the router's decoder layer, and the number of those, if they are known.
    """

    attached_to: Any
    _bias_place: Any  # as `Block.bias`

    def __init__(
        self, block: Block, rule: RouterRule, options: MoEConfig, own_coeff: float, depth: tuple[int, int] | None
    ) -> None:
        vars(self).update(_bias_place=block.bias)
        super().__init__(options, block.router, Host())
        self.rule, self.own_coeff, self.depth = rule, own_coeff, depth
        self.recording: Recording | Replay | None = None
        self._inner: Any = None
        self.train(block.router.training)
        self.configure()

    def install(self) -> None:
        self.attached_to.add_module("balancer", self)
        self._inner = compat.replace_method(self.attached_to, "forward", self)
        if self._bias_place:
            compat.replace_apply(self._bias_place[0], self._apply_around_bias)

    def remove(self) -> None:
        compat.replace_method(self.attached_to, "forward", self._inner)
        if self._bias_place:
            compat.replace_apply(self._bias_place[0], None)
        del self.attached_to.balancer

    @property
    def weight(self) -> Tensor:
        return matrix_of(self.attached_to, self.options.num_experts)

    @property
    def stored_bias(self) -> Tensor | None:
        """The model's own buffer or frozen parameter."""
        return self._bias_place and getattr(*self._bias_place)

    @property
    def bias(self) -> Tensor:  # type: ignore[override]
        if self.stored_bias is not None:
            return self.stored_bias.detach().view(-1)
        if self._zeros.device != self.weight.device:
            self._zeros = torch.zeros(self.options.num_experts, dtype=torch.float32, device=self.weight.device)
        return self._zeros

    def balance_with(self, changes: Mapping[str, Any]) -> Balance:
        """A balance loss that is asked for without a coefficient gets the model's own."""
        balance = super().balance_with(changes)
        if self.rule.by_token_id or "coeff" in changes or balance.losses or (not changes and self.options.loss_terms):
            return balance
        if not self.own_coeff:
            if changes:
                raise ConfigError("has no default, since the model has no balance loss; set it.", "balance.coeff")
            return balance
        warn_once(f"balance.coeff={self.own_coeff:.6g}: the model's own coefficient × top_k / its MoE layers.")
        return dataclasses.replace(balance, coeff=self.own_coeff)

    def configure(self, **changes: Any) -> None:
        options = applicable(dataclasses.replace(self.options, **changes))
        if options.bias.moves and self.stored_bias is None:
            raise ConfigError(
                f"needs a selection bias, and a {type(self.attached_to).__name__} has none that its checkpoints would "
                "keep; use a balance loss.",
                "bias.rate",
            )
        if "z" in options.loss_terms and not self.rule.gives_logits:
            raise ConfigError("needs logits, and this router gives only scores; leave it out.", "z_loss_coeff")
        super().configure(**changes)
        self._widen_bias()

    def begin_step(self, microbatches: int, loss_scale: Tensor | float) -> None:
        self._widen_bias()
        super().begin_step(microbatches, loss_scale)

    def _widen_bias(self) -> None:
        """bf16 cannot hold steps of 0.001."""
        bias = self.stored_bias
        if self.options.bias.moves and bias is not None and bias.itemsize < 4:
            bias.data = bias.data.float()

    def _apply_around_bias(self, *args: Any, **kwargs: Any) -> Any:
        """Casting the model leaves the bias in fp32, as `from_pretrained(dtype=...)` does."""
        owner, name = self._bias_place
        before = getattr(owner, name).detach()
        compat.own_apply(owner, *args, **kwargs)
        if (after := getattr(owner, name)).itemsize < before.itemsize == 4:
            after.data = before.to(after.device)
        return owner

    @torch.compiler.disable
    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        may_train, nested, compiled = call_context(self)
        checkpoints, size, top_k = Checkpoints(nested, compiled), self.options.num_experts, self.options.top_k
        with without_dispatch_modes():  # A recompute does other work here than its forward.
            call = self.begin_call(self, checkpoints, may_train)
            tokens = self._tokens(call, x)
            ticket, forced = call.ticket(), self._forced(call, tokens, x.device, checkpoints.recomputing)
        may_repeat = bool(checkpoints.regions) or checkpoints.recomputing
        selection = Selection(size, top_k, forced, tokens.padding if call.experts is None else None)
        with selection if self.rule.uses_topk and (may_repeat or forced is not None) else contextlib.nullcontext():
            inner = self._inner or type(self.attached_to).forward.__get__(self.attached_to)
            logits, weights, experts, *rest = inner(x, *args, **kwargs)
        if may_repeat and self.rule.uses_topk:
            call.experts = experts
        if isinstance(self.recording, Recording) and not (self.phase is Phase.PREPASS or checkpoints.recomputing):
            with without_dispatch_modes():
                self.recording.add(experts)
        with torch.autocast(x.device.type, enabled=False):
            weights = self._balanced(ticket, tokens, logits, weights, experts)
        experts = experts.view_as(experts)  # The call holds the tensor, so that one must not hold the call's ticket.
        vars(experts)["moe_plugin_routed"] = Routed(ticket, tokens)
        return logits, weights, experts, *rest

    def _tokens(self, call: Call, x: Tensor) -> Tokens:
        """The call keeps them, since a recompute runs outside the model's forward."""
        if "tokens" not in vars(call):
            tokens = current_tokens(x.shape[:-1].numel())
            if tokens.padding is not None:
                tokens = dataclasses.replace(tokens, padding=tokens.padding.to(x.device))
            vars(call)["tokens"], call.admitted = tokens, Admitted(tokens.shape)
        return vars(call)["tokens"]

    def _forced(self, call: Call, tokens: Tokens, device: torch.device, recomputing: bool) -> Tensor | None:
        if call.experts is not None or not isinstance(self.recording, Replay) or self.rule.by_token_id:
            return call.experts
        if not self.rule.uses_topk:
            raise ConfigError(
                f"A {type(self.attached_to).__name__} does not select by topk, so it cannot replay routes."
            )
        if recomputing:
            raise ConfigError("A router cannot tell which replayed forward it repeats; checkpoint whole layers.")
        shape = tokens.shape[0] * tokens.shape[1], self.options.top_k
        return self.recording.take(shape, tokens.padding, device, self.phase is Phase.PREPASS)

    def _balanced(self, ticket: Tensor, tokens: Tokens, logits: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
        route_weights = weights.detach()
        if tokens.padding is not None:
            padding = tokens.padding[:, None]
            logits, experts = logits.masked_fill(padding, 1), experts.masked_fill(padding, -1)
            route_weights = route_weights.masked_fill(padding, 0)
        scores = Scores.of(logits, score_function(self.rule.score))
        if not self.rule.gives_logits:
            scores = Scores(None, affinities=scores.logits)
        elif self.rule.selects_on_logits:
            scores = _BiasOnLogits(**vars(scores))
        documents = tokens.documents(logits.device) if "instance" in self.options.loss_terms else None
        seen = experts, scores, documents
        return balanced(self, ticket, weights, *seen, training=self.training, route_weights=route_weights)

"""Tokens → requested routes with their merge coefficients."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from moe_plugin.agreement import require_same
from moe_plugin.backend import row_backend
from moe_plugin.balancing.balancer import Balancer
from moe_plugin.balancing.losses import Documents
from moe_plugin.config import MoEConfig
from moe_plugin.groups import Group, group_size
from moe_plugin.routing.autograd import route_and_count
from moe_plugin.routing.recording import Track, refuse_late_recompute
from moe_plugin_kernels.rule import Rule


@dataclass(frozen=True)
class RequestedRoutes:
    experts: Tensor  # [T,K] int64; -1 at padding
    weights: Tensor  # [T,K] Eq. 80's rᵢ, at least fp32; 0 at padding


class Router(nn.Module):
    """Score and select. The owner initialises `weight [N,H]`."""

    def __init__(self, config: MoEConfig, balancer: Balancer) -> None:
        super().__init__()
        self.options = config
        self.routed_scale = config.scales.routed
        self.weight = nn.Parameter(torch.empty(config.num_experts, config.hidden_size))
        self.balancer = balancer
        self.label: str | None = None  # The layer's name in reports, if not its path in the model.
        self.track: Track | None = None  # Set while routes are recorded or replayed.
        self.replayed: list[Tensor] = []  # The marks of a replay that has just ended.
        self._agreed = 1  # The size of the largest group that has compared its options.

    def require_agreement(self, group: Group) -> None:
        """Collective. Only the first call communicates, and refuses options that differ among the group's ranks.

        A compiled forward leaves this to `Step.begin`.
        """
        if not torch.compiler.is_compiling() and group_size(group) > self._agreed:
            current = {"balance": self.balancer.balance, "bias": self.balancer.control}  # A callback may replace them.
            require_same(vars(self.options) | current, group)
            self._agreed = group_size(group)

    def forward(
        self, x: Tensor, padding: Tensor | None = None, documents: Documents | None = None, *, zeroed: bool = False
    ) -> Any:
        """`x [T,H]`; `padding [T]` is True at tokens that request nothing, and which may already be `zeroed`."""
        if padding is not None and not zeroed:
            x = x.masked_fill(padding[:, None], 0)  # Whatever lies there must not reach the weight's gradient.
        with torch.autocast(x.device.type, enabled=False):
            return self._request(self.logits(x), padding, documents)

    def logits(self, x: Tensor) -> Tensor:
        return _WideLinear.apply(x, self.weight)

    def _request(self, logits: Tensor, padding: Tensor | None, documents: Documents | None) -> RequestedRoutes:
        config, in_prepass, forced = self.options, self.balancer.in_prepass, None
        if self.track is not None and self.track.replaying:
            forced = self.track.read(logits, config.top_k, in_prepass)
        elif self.replayed:
            refuse_late_recompute(self.replayed, logits)
        backend = row_backend(config, logits) if logits.dtype == torch.float32 else "torch"
        experts, weights = route_and_count(self.balancer, self._rule(), logits, padding, forced, documents, backend)
        if self.track is not None and forced is None:
            # Padding gets the first experts, so that a recording can be replayed under any mask.
            self.track.write(experts.where(experts >= 0, torch.arange(config.top_k, device=experts.device)), in_prepass)
        return RequestedRoutes(experts, weights)

    def _rule(self) -> Rule:
        config, terms = self.options, self.balancer.coefficients
        groups = config.num_groups, config.group_top_k, config.group_score_k or config.top_k // config.group_top_k
        pooled = any(term not in ("instance", "z") for term in terms)
        return Rule(config.top_k, config.score, config.normalize, self.routed_scale, *groups, pooled, "z" in terms)


def routers_in(model: nn.Module | Sequence[nn.Module]) -> dict[str, Router]:
    """Layer name → router, for a model or a list of model chunks."""
    root = model if isinstance(model, nn.Module) else nn.ModuleList(model)
    routers: dict[str, Router] = {}
    for path, module in root.named_modules():
        if isinstance(module, Router):
            routers[module.label if module.label and module.label not in routers else path.rpartition(".")[0]] = module
    return routers


class _WideLinear(torch.autograd.Function):
    """x·Wᵀ in at least fp32, without holding an fp32 copy of `x` for backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        if x.is_cuda and x.dtype == weight.dtype and x.itemsize == 2:
            return torch.mm(x, weight.T, out_dtype=torch.float32)
        wide = torch.promote_types(torch.promote_types(x.dtype, weight.dtype), torch.float32)
        return x.to(wide) @ weight.to(wide).T

    @staticmethod
    def backward(ctx: Any, by_logits: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        # On a GPU, 16-bit operands keep the products on tensor cores; they still accumulate in fp32.
        dtype = x.dtype if x.is_cuda and x.dtype == weight.dtype else by_logits.dtype
        by_logits = by_logits.to(dtype)
        with torch.autocast(x.device.type, enabled=False):
            by_x = (by_logits @ weight.to(dtype)).to(x.dtype) if ctx.needs_input_grad[0] else None
            by_weight = (by_logits.T @ x.to(dtype)).to(weight.dtype) if ctx.needs_input_grad[1] else None
        return by_x, by_weight

"""Admit and dispatch: the way from a router's requests to the experts' work."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from moe_plugin.backend import require_lending_kernels, row_backend
from moe_plugin.balancing.calls import Admitted
from moe_plugin.compat import has_users_hooks, runs
from moe_plugin.config import MoEConfig
from moe_plugin.dispatch.admission import Admission, KeptRoutes, check_tokens, common_tokens
from moe_plugin.dispatch.allgather import Gather
from moe_plugin.dispatch.choice import BUILT_IN, build_dispatcher, check_dispatcher
from moe_plugin.dispatch.exchange import linear_map
from moe_plugin.dispatch.lending.loan import LendingTransfer
from moe_plugin.dispatch.placement import nodes_of
from moe_plugin.dispatch.protocol import Dispatcher, DispatchSetup, Transfer, Work
from moe_plugin.errors import ConfigError
from moe_plugin.groups import Group, gathered, group_rank, group_size, padded
from moe_plugin.routing.autograd import report_admission
from moe_plugin.routing.router import RequestedRoutes
from moe_plugin_kernels import count_slots
from moe_plugin_kernels.tracing import eager


class Transport(nn.Module):
    """Experts are spread over `expert_group`, and each one's width over `width_group` (expert-tensor parallelism).

    The ranks of a width group first pool their tokens, and so act as one source with one set of kept routes.
    """

    def __init__(self, config: MoEConfig, expert_group: Group = None, width_group: Group = None) -> None:
        super().__init__()
        if config.num_experts % group_size(expert_group):
            raise ConfigError(
                f"must be a multiple of the {group_size(expert_group)} expert ranks.",
                "num_experts",
                config.num_experts,
                quoted=False,
            )
        check_dispatcher(config.dispatcher, expert_group)
        self.options, self.expert_group, self.width_group = config, expert_group, width_group
        max_tokens = config.capacity.max_tokens
        self.admission = Admission(config, expert_group, max_tokens and max_tokens * group_size(width_group))
        self._dispatchers: dict[tuple[torch.device, torch.dtype, int | None], Dispatcher] = {}

    @property
    def built_in(self) -> bool:
        return self.options.dispatcher == "auto" or self.options.dispatcher in BUILT_IN

    def fuses_sums(self, experts: nn.Module, our_forward: Callable[..., Any]) -> bool:
        """Whether the routed sums may take in the shared expert's result, and the dense parts' gradients of the tokens.

        Our transfers then take an addend and an alias. On one rank the experts do those sums, so they must be ours
        alone: a user's code would see the shared expert's result, and could hand back a gradient that it still holds.
        """
        if not self.built_in or self.options.latent_size or group_size(self.width_group) > 1:
            return False
        return group_size(self.expert_group) > 1 or (runs(experts, our_forward) and not has_users_hooks(experts))

    def start(
        self, x: Tensor, routes: RequestedRoutes, shape: torch.Size | None = None, experts: Any = None
    ) -> Transfer:
        """Begin to move the tokens `x [T,H]`.

        Args:
            shape: of the tokens before they were flattened. It tells a monitor their positions.
            experts: the module whose `matrices()` are lent under capacity.overflow=lend.
        """
        pool, mine, own = None, slice(0, len(x)), routes
        if group_size(self.width_group) > 1:
            pool = self._pool(x)
            mine = slice(group_rank(pool.group) * pool.tokens, (group_rank(pool.group) + 1) * pool.tokens)
            x, weights = linear_map(pool.send, pool.fetch, x, routes.weights)
            routes = RequestedRoutes(gathered(padded(routes.experts, pool.tokens, -1), pool.group), weights)
        backend = row_backend(self.options, x)
        kept: KeptRoutes = self.admission(routes, backend=backend)
        dropped = lost = None
        if self.admission.policy is not None:
            lost = kept.lost[mine][: len(own.experts)]
            if pool is None:
                dropped = (kept.requested - kept.kept)[group_rank(self.expert_group)]
            else:
                refused = routes.experts[mine].where(kept.lost[mine], -1)
                dropped = count_slots(refused, self.options.num_experts, backend=backend)
        if own.ticket is not None:
            held = None if kept.loans is None else kept.loans.held
            admitted = Admitted(shape or own.experts.shape[:1], dropped, lost, kept.requested, kept.kept, held)
            if (reported := report_admission(own.ticket, kept.experts, admitted)) is not kept.experts:  # in a graph
                kept = replace(kept, experts=reported)
        transfer = self._dispatcher(x).start(x, kept) if kept.loans is None else self._lend(x, kept, experts)
        return transfer if pool is None else _Pooled(transfer, pool)

    @eager
    def _lend(self, x: Tensor, kept: KeptRoutes, experts: Any) -> Transfer:
        backend = row_backend(self.options, x)
        if backend == "triton":
            require_lending_kernels(ranks := group_size(self.expert_group), self.options.num_experts // ranks, x)
        return LendingTransfer(self._dispatcher(x), x, kept, experts.matrices(), self.expert_group, backend)

    def _pool(self, x: Tensor) -> Gather:
        max_tokens = self.options.capacity.max_tokens
        tokens = gathered(torch.full((1,), len(x), device=x.device), self.width_group)
        # The other width groups must stop too, or they would wait for this one in the next collective.
        tokens = gathered(tokens[None], self.expert_group)
        check_tokens(tokens.flatten(), len(x), max_tokens)
        return Gather(self.width_group, x, common_tokens(tokens, len(x), max_tokens))

    def _dispatcher(self, x: Tensor) -> Dispatcher:
        if torch.compiler.is_compiling() and self.built_in:
            return self._build(x)  # A graph that filled the cache would be compiled again for the second call.
        # A module learns its device only when it is called.
        key = x.device, x.dtype, self.admission.rows
        if key not in self._dispatchers:
            self._dispatchers[key] = self._build(x)
        return self._dispatchers[key]

    def _build(self, x: Tensor) -> Dispatcher:
        config, lending = self.options, self.admission.lends_above is not None
        setup = DispatchSetup(
            group=self.expert_group,
            num_experts=config.num_experts * (2 if lending else 1),
            top_k=config.top_k,
            max_tokens=self.admission.max_tokens,
            budget=self.admission.rows,
            backend=row_backend(config, x),
            nodes=nodes_of(self.expert_group),
            lending=lending,
        )
        return build_dispatcher(config.dispatcher, setup, x.device)


@dataclass(frozen=True)
class _Pooled:
    """Sums the partial results of a width group, and hands each rank its own tokens."""

    transfer: Transfer
    pool: Gather

    def wait(self) -> Work:
        return self.transfer.wait()

    def combine(self, y: Tensor) -> Tensor:
        return linear_map(self.pool.fetch, self.pool.send, self.transfer.combine(y))[0]

"""Our capacity policies in front of Megatron's own dispatchers: dropped routes are taken out of the routing map."""

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from moe_plugin.backend import row_backend
from moe_plugin.balancing.calls import Admitted
from moe_plugin.config import MoEConfig
from moe_plugin.dispatch.admission import Admission, check_tokens
from moe_plugin.groups import gathered, group_rank, group_size, padded
from moe_plugin.megatron.compat.dispatchers import needs_indices
from moe_plugin.routing.autograd import report_admission
from moe_plugin.routing.router import RequestedRoutes
from moe_plugin_kernels import count_slots


class MapCapacity(nn.Module):
    """It keeps the same routes as our own dispatchers would: the expert-tensor ranks count as one source."""

    def __init__(self, options: MoEConfig, config: TransformerConfig, groups: ProcessGroupCollection) -> None:
        super().__init__()
        self.options, self.width_group, self._as_indices = options, groups.expt_tp, needs_indices(config)
        max_tokens = options.capacity.max_tokens
        self.admission = Admission(options, groups.ep, max_tokens and max_tokens * group_size(self.width_group))

    def forward(
        self, routes: RequestedRoutes, probs: Tensor, map_dtype: torch.dtype, shape: torch.Size
    ) -> tuple[Tensor, Tensor]:
        """`probs [T,N]` and the routing map, without dropped routes or padding.

        The map is `[T,N]` if `map_dtype` is bool, and otherwise holds the experts `[T,K]`, with -1 for no route.
        """
        assert routes.ticket is not None
        size, admitted = self.options.num_experts, self._admit(routes, shape)
        assert admitted.lost is not None
        kept = report_admission(routes.ticket, routes.experts.masked_fill(admitted.lost, -1), admitted)
        # Missing routes are scattered into one spare column.
        mask = probs.new_zeros(len(kept), size + 1, dtype=torch.bool).scatter_(1, kept.where(kept >= 0, size), True)
        mask = mask[:, :size].contiguous()
        if map_dtype == torch.bool:
            return probs.where(mask, 0), kept if self._as_indices else mask
        return probs.where(mask, 0), kept.to(map_dtype)

    def _admit(self, routes: RequestedRoutes, shape: torch.Size) -> Admitted:
        experts, weights, first = routes.experts, routes.weights.detach(), 0
        tokens, limit = len(experts), self.options.capacity.max_tokens
        assert limit is not None
        if group_size(self.width_group) > 1:
            check_tokens(experts.new_full((1,), tokens), tokens, limit)
            first = group_rank(self.width_group) * limit
            experts = gathered(padded(experts, limit, -1), self.width_group)
            weights = gathered(padded(weights, limit, 0), self.width_group)
        backend = row_backend(self.options, weights) if weights.dtype == torch.float32 else "torch"
        kept = self.admission(RequestedRoutes(experts, weights), backend=backend)
        lost = kept.lost[first : first + tokens]
        dropped = count_slots(routes.experts.where(lost, -1), self.options.num_experts, backend=backend)
        return Admitted(shape, dropped, lost, kept.requested, kept.kept)

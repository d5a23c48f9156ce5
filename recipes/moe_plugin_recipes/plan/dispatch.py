"""The budget, and each dispatcher's buffers and bytes, from the layer's own policies and rules."""

import collections
import math
from dataclasses import dataclass

from moe_plugin import ConfigError, registry
from moe_plugin.dispatch.capacity import Budget
from moe_plugin.dispatch.choice import COMMUNICATING, choose_dispatcher
from moe_plugin.dispatch.protocol import DispatchSetup
from moe_plugin.dispatch.rowwise import scratch_regions
from moe_plugin_recipes.plan.job import Job

WEIGHT_BYTES = 4


@dataclass(frozen=True)
class PlannedSetup(DispatchSetup):
    ranks: int = 1  # There is no process group to ask.


@dataclass(frozen=True)
class Load:
    """What one layer hands a rank's experts in one forward."""

    received: int  # S
    sorted: int  # R
    sent: int  # the rows of a send buffer


class Dispatch:
    """One expert group. A width group counts as one source, with all its ranks' tokens."""

    def __init__(self, job: Job) -> None:
        moe, parallel = job.recipe.moe, job.recipe.parallel
        self.job, self.ranks, self.top_k = job, parallel.expert, moe.top_k
        self.row_bytes = job.element_bytes * moe.hidden_size
        self.tokens = job.recipe.tokens_per_rank * parallel.expert_tensor
        self.max_tokens = (moe.capacity.max_tokens or job.recipe.tokens_per_rank) * parallel.expert_tensor
        self.budget: int | None = None
        if moe.capacity.policy != "dropless":
            fair, local = moe.capacity.order == "fair", moe.num_experts // self.ranks
            budget = Budget(moe.capacity.factor, moe.top_k * self.max_tokens, self.ranks, local, fair)
            self.budget = registry.capacity_policies[moe.capacity.policy](budget).rows
        self.setup = PlannedSetup(None, moe.num_experts, moe.top_k, self.max_tokens, self.budget, "torch", self.ranks)
        self.balanced_rows = min(self.top_k * self.tokens, self.budget or self.top_k * self.tokens)
        self.remote_peers = _remote_peers(job)

    @property
    def names(self) -> tuple[str, ...]:
        return ("local",) if self.ranks == 1 else COMMUNICATING

    def choice(self) -> tuple[str, str]:
        """The dispatcher that the job would run, and why. A node's GPUs are taken to address each other."""
        name = self.job.recipe.moe.dispatcher
        if name == "auto":
            return choose_dispatcher(self.setup, self.job.on_gpu, peer_access=not self.remote_peers)
        if name in COMMUNICATING and self.ranks == 1:
            return "local", f"{name} has no rows to move with one expert rank"
        if name == "rowwise" and self.remote_peers:
            raise ConfigError("dispatcher=rowwise needs the expert group on one node; set moe.dispatcher=alltoall.")
        return name, "the recipe names it"

    def load(self, name: str, collapsed: bool) -> Load:
        """Under balanced routing, or on the rank that all routes `collapsed` onto."""
        if name == "local":
            return Load(self.tokens, self.setup.reserved_rows(self.tokens), 0)
        reserved = self.setup.reserved_rows(self.max_tokens)
        if name == "allgather":
            return Load(self.ranks * self.max_tokens, reserved, 0)
        if name == "rowwise":
            return Load(reserved, reserved, 0)
        rows = self.setup.reserved_rows(self.tokens) if collapsed else self.balanced_rows
        return Load(rows, rows, self.balanced_rows)

    def peer_memory(self, name: str) -> int:
        if name != "rowwise":
            return 0
        return scratch_regions(self.setup, self.max_tokens, self.row_bytes, WEIGHT_BYTES)[-1]

    def link_bytes(self, name: str, routes: float) -> tuple[float, float]:
        """Forward and backward, from one rank to one other, if each keeps `routes` routes for the other's experts."""
        if name == "local":
            return 0, 0
        counts = 8 * (self.setup.num_experts + 1)
        if name == "allgather":
            rows = self.max_tokens * (2 * self.row_bytes + self.top_k * WEIGHT_BYTES)
            return rows + 4 * self.top_k * self.max_tokens + counts, rows  # Expert ids travel as int32.
        rows_and_weights = routes * (2 * self.row_bytes + WEIGHT_BYTES)
        slots = 4 * routes if name == "rowwise" else 0
        return rows_and_weights + slots + counts, rows_and_weights

    def figures(self, name: str) -> dict[str, object]:
        job, parallel = self.job, self.job.recipe.parallel
        forward, backward = self.link_bytes(name, self.balanced_rows / self.ranks)
        one_source = self.tokens * min(self.top_k, self.setup.local_experts)
        hottest = sum(self.link_bytes(name, min(one_source, self.budget or one_source)))
        layers = max(
            sum(job.is_moe(layer) for chunk in job.chunks(stage) for layer in chunk)
            for stage in range(parallel.pipeline)
        )
        step = layers * job.microbatches * (_forwards(job) * forward + backward)
        balanced, worst = (self.load(name, collapsed).received for collapsed in (False, True))
        return {
            "dispatcher": name,
            "usable": not (name == "rowwise" and self.remote_peers),
            "buffer_bytes": balanced * self.row_bytes * (name != "local"),
            "worst_buffer_bytes": worst * self.row_bytes * (name != "local"),
            "peer_memory_bytes": self.peer_memory(name),
            "link_bytes": round(forward + backward),
            "worst_link_bytes": round(hottest),
            "rank_step_bytes": round(step * (self.ranks - 1)),
            "off_node_step_bytes": round(step * self.remote_peers),
        }


def _forwards(job: Job) -> int:
    """How often each microbatch passes through a MoE layer."""
    exact = any(loss.scope == "exact_global" for loss in job.recipe.moe.balance.losses)
    return 1 + (job.recipe.model.recompute != "none") + (exact and job.microbatches > 1)


def _remote_peers(job: Job) -> int:
    """The most peers that any rank has on other nodes. Megatron numbers ranks by width shard first, then by expert."""
    parallel = job.recipe.parallel
    node, shards, span = parallel.ranks_per_node, parallel.expert_tensor, parallel.expert * parallel.expert_tensor
    starts = range(0, min(job.ranks, math.lcm(span, node)), span)
    groups = (range(start + shard, start + span, shards) for start in starts for shard in range(shards))
    return max(len(group) - min(collections.Counter(rank // node for rank in group).values()) for group in groups)

"""The budget, and each dispatcher's buffers and bytes, from the layer's own policies and rules."""

import collections
import math
from dataclasses import dataclass

import torch

from moe_plugin import ConfigError, registry
from moe_plugin.dispatch.capacity import Budget
from moe_plugin.dispatch.choice import COMMUNICATING, choose_dispatcher
from moe_plugin.dispatch.destinations import reach
from moe_plugin.dispatch.lending.slots import Layout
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
        self.row_bytes = job.element_bytes * moe.row_width
        self.tokens = job.recipe.tokens_per_rank * parallel.expert_tensor
        self.max_tokens = (moe.capacity.max_tokens or job.recipe.tokens_per_rank) * parallel.expert_tensor
        self.budget: int | None = None
        if moe.capacity.policy != "dropless":
            fair, local = moe.capacity.order == "fair", moe.num_experts // self.ranks
            budget = Budget(moe.capacity.factor, moe.top_k * self.max_tokens, self.ranks, local, fair)
            self.budget = registry.capacity_policies[moe.capacity.policy](budget).rows
        self.nodes = _nodes(job)
        lending = moe.capacity.overflow == "lend" and self.ranks > 1
        slots = moe.num_experts * (2 if lending else 1)
        self.setup = PlannedSetup(
            None, slots, moe.top_k, self.max_tokens, self.budget, "torch", self.nodes, lending, self.ranks
        )
        self.balanced_rows = min(self.top_k * self.tokens, self.budget or self.top_k * self.tokens)
        self.remote_peers = _remote_peers(self.nodes)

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
            return Load(self.setup.received_rows(self.max_tokens), reserved, 0)
        sent = round(self.ranks * self.rows_for(1))
        if collapsed:
            return Load(self.setup.received_rows(self.tokens), self.setup.reserved_rows(self.tokens), sent)
        return Load(sent, self.balanced_rows, sent)

    def rows_for(self, ranks: float) -> float:
        """How many of one source's tokens need any of so many `ranks`, under uniform routing."""
        experts = self.job.recipe.moe.num_experts
        kept = self.balanced_rows * ranks / self.ranks
        return min(self.tokens * reach(round(experts * ranks / self.ranks), experts, self.top_k), kept)

    def peer_memory(self, name: str) -> int:
        if name != "rowwise":
            return 0
        return scratch_regions(self.setup, self.max_tokens, self.row_bytes, WEIGHT_BYTES)[-1]

    def spare_slots(self) -> int:
        """The bytes of the slots for borrowed experts, and of their gradients."""
        if not self.setup.lending:
            return 0
        moe = self.job.recipe.moe
        count, width = moe.num_experts // self.ranks, moe.expert_width // self.job.recipe.parallel.expert_tensor
        w1, w2 = (count, width * (2 if moe.gated else 1), moe.row_width), (count, moe.row_width, width)
        return Layout(w1, w2, torch.float32 if self.job.element_bytes == 4 else torch.bfloat16).starts[-1]

    def link_bytes(self, name: str, rows: float) -> tuple[float, float]:
        """Forward and backward, from one rank to one other, if each has `rows` tokens for the other."""
        if name == "local":
            return 0, 0
        counts = 8 * (self.job.recipe.moe.num_experts + 1)
        if name == "allgather":
            rows = self.max_tokens
        else:
            counts += 8 * self.ranks * (1 + self.setup.relays)
        backward = rows * (2 * self.row_bytes + self.top_k * WEIGHT_BYTES)
        return backward + 4 * rows * (self.top_k + (name == "rowwise")) + counts, backward  # with the experts' ids

    def _mean_rows(self) -> tuple[float, float]:
        """The rows that a rank sends to each peer, as the mean over all peers and over those on other nodes."""
        if not self.setup.relays:
            return self.rows_for(1), self.rows_for(1)
        nodes = len(set(self.nodes))
        remote = (nodes - 1) * self.rows_for(self.ranks / nodes)
        near = (self.ranks - nodes) * self.rows_for(1)  # It passes on the tokens of one source from each node.
        return (remote + near) / (self.ranks - 1), remote / self.remote_peers

    def figures(self, name: str) -> dict[str, object]:
        job, parallel = self.job, self.job.recipe.parallel
        mean, remote = (self.link_bytes(name, rows) for rows in self._mean_rows())
        one_link = self.tokens * (len(set(self.nodes)) if self.setup.relays else 1)
        hottest = sum(self.link_bytes(name, min(one_link, self.budget or one_link)))
        layers = max(
            sum(job.is_moe(layer) for chunk in job.chunks(stage) for layer in chunk)
            for stage in range(parallel.pipeline)
        )
        step, remote_step = (layers * job.microbatches * (_forwards(job) * f + b) for f, b in (mean, remote))
        balanced, worst = (self.load(name, collapsed).received for collapsed in (False, True))
        return {
            "dispatcher": name,
            "usable": not (name == "rowwise" and self.remote_peers),
            "buffer_bytes": balanced * self.row_bytes * (name != "local"),
            "worst_buffer_bytes": worst * self.row_bytes * (name != "local"),
            "peer_memory_bytes": self.peer_memory(name),
            "link_bytes": round(sum(mean)),
            "worst_link_bytes": round(hottest),
            "rank_step_bytes": round(step * (self.ranks - 1)),
            "off_node_step_bytes": round(remote_step * self.remote_peers),
        }


def _forwards(job: Job) -> int:
    """How often each microbatch passes through a MoE layer."""
    exact = any(loss.scope == "exact_global" for loss in job.recipe.moe.balance.losses)
    return 1 + (job.recipe.model.recompute != "none") + (exact and job.microbatches > 1)


def _nodes(job: Job) -> tuple[int, ...]:
    """Each rank's node, in the expert group that is most spread out. Megatron numbers ranks by width shard first."""
    parallel = job.recipe.parallel
    node, shards, span = parallel.ranks_per_node, parallel.expert_tensor, parallel.expert * parallel.expert_tensor
    starts = range(0, min(job.ranks, math.lcm(span, node)), span)
    groups = (range(start + shard, start + span, shards) for start in starts for shard in range(shards))
    return max((tuple(rank // node - group[0] // node for rank in group) for group in groups), key=_remote_peers)


def _remote_peers(nodes: tuple[int, ...]) -> int:
    """The most peers that any rank has on other nodes."""
    return len(nodes) - min(collections.Counter(nodes).values())

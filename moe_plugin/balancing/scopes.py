"""Which tokens have to use the experts evenly together: the balance batches of each scope.

Each scope also weighs this rank's tokens. The weights are chosen so that summing the loss over a sequence's shards,
and averaging it over data replicas and microbatches, gives the mean over the balance batches. That is how DDP and
Megatron combine gradients, so a loss has the same strength in every parallel layout.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_plugin.balancing.counters import StepInputs
from moe_plugin.balancing.host import Host
from moe_plugin.config import Scope
from moe_plugin.groups import Group, TokenGroups, summed
from moe_plugin_kernels import Backend, count_slots


@dataclass(frozen=True)
class Documents:
    """Each token's document, numbered alike on all ranks that share the microbatch. Some may be empty."""

    index: Tensor  # [T] int64, below `count`
    count: int

    @staticmethod
    def of_sequences(sequence: Tensor, count: int, ids: Tensor | None = None) -> "Documents":
        """Each of `count` sequences is a document, or has one for each of its distinct `ids [count, length]`.

        `sequence` gives each token's sequence, in the shape and order in which the tokens are laid out.
        """
        if ids is None:
            return Documents(sequence.flatten(), count)
        # A document's number is its first place among the sorted ids. Most numbers go unused, but nothing waits.
        ids, length = ids.long().contiguous(), ids.shape[1]
        return Documents((sequence * length + torch.searchsorted(ids.sort(1).values, ids)).flatten(), count * length)


@dataclass(frozen=True)
class Microbatch:
    """What a router made of this rank's tokens in one call. The sums leave padding out."""

    experts: Tensor  # [T,K] int64; -1 at padding
    weights: Tensor  # [T,K], in the dtype of the router's arithmetic
    requested: Tensor  # [N] int64: the histogram of `experts`
    non_finite: Tensor  # [] int64: tokens with an infinite or NaN logit
    score_sums: Tensor  # [N] fp64
    z_sum: Tensor  # [] fp64: the sum of the squared log-sum-exps of the logits
    tokens: Tensor  # [] fp64
    documents: Documents | None  # given if the instance scope is on
    scores: Callable[[], Tensor]  # [T,N], computed only if something asks for them; each row sums to one
    selected_on: tuple[Tensor, str]  # [T,N], and the built-in score that makes of them what the bias is added to
    backend: Backend = "torch"  # the router's


class Pool(NamedTuple):
    """One balance batch that holds all of this rank's tokens."""

    requested: Tensor  # [N], over all ranks that hold the batch
    score_sums: Tensor | None  # likewise, if they were asked for
    routes_each: float | None  # A token weighs this much over the requested routes, or else 1.
    earlier: Tensor | None = None  # [N]: more routes, which count only in the load


@dataclass(frozen=True)
class BalanceBatches:
    """The balance batches that this rank's tokens belong to: one for all of them, or B documents."""

    requested: Tensor  # [N] or [B,N], over all ranks that hold the batch
    score_sums: Tensor | None  # likewise, if they were asked for
    token_weights: Tensor | float  # [], or [T,1] with zeros at padding
    token_batch: Tensor | None = None  # [T], if there are B batches


_Sums = tuple[Tensor, Tensor | None]  # requested routes, and scores if they were asked for


class Scopes:
    """Forms one microbatch's balance batches. Scopes that pool over the same ranks share one all-reduce.

    Args:
        pool_scores: also sum the scores over each batch. They travel in the same all-reduce as the counts.
        prepass: whether the step had a routing prepass, or None to let the device decide, as in a CUDA graph.
    """

    def __init__(
        self, microbatch: Microbatch, host: Host, step: StepInputs, pool_scores: bool, prepass: bool | None
    ) -> None:
        self.microbatch, self.groups = microbatch, host.groups
        self._per_token, self._step, self._pool_scores, self._prepass = host.per_token_loss, step, pool_scores, prepass

    def pool(self, scope: Scope) -> Pool | None:
        """None if the scope has a batch for each document, or takes the step's prepass."""
        microbatch, earlier = self.microbatch, None
        if scope == "instance" or (scope == "exact_global" and self._prepass is not False):
            return None
        if scope == "local":
            return self.local
        if scope == "microbatch":
            (requested, scores), parts = self._over_shards, 1
            if microbatch.documents:
                requested, scores = requested.sum(0), None if scores is None else scores.sum(0)
        else:  # In a step of one microbatch, exact_global is the same as synchronized.
            (requested, scores), parts = self.over_all_ranks, self.groups.replicas
            earlier = self._step.requested_so_far if scope == "online_global" else None
        return Pool(requested, scores, self._routes_each(parts), earlier)

    def batches(self, scope: Scope) -> BalanceBatches:
        if (pool := self.pool(scope)) is None:
            return self._documents() if scope == "instance" else self._whole_step()
        requested = pool.requested if pool.earlier is None else pool.requested + pool.earlier
        return BalanceBatches(requested, pool.score_sums, self._weights(pool.requested.sum(), pool.routes_each))

    @property
    def local(self) -> Pool:
        """This rank's own tokens."""
        return Pool(self.microbatch.requested, self.microbatch.score_sums, self._routes_each(1 / self.groups.shards))

    @cached_property
    def over_all_ranks(self) -> _Sums:
        return self._summed(self.microbatch.requested, self.microbatch.score_sums, self.groups.batch)

    @cached_property
    def _over_shards(self) -> _Sums:
        """Over the ranks that share this microbatch's sequences: by document if there are documents."""
        microbatch, documents = self.microbatch, self.microbatch.documents
        requested, scores = microbatch.requested, microbatch.score_sums
        if documents:
            experts, size = microbatch.experts, len(requested)
            bins = torch.where(experts < 0, -1, documents.index[:, None] * size + experts)
            requested = count_slots(bins, documents.count * size).view(-1, size)
            if self._pool_scores:
                valid = microbatch.scores().where(experts[:, :1] >= 0, 0)
                scores = valid.new_zeros(requested.shape).index_add_(0, documents.index, valid)
        return self._summed(requested, scores, self.groups.sequence)

    def _summed(self, requested: Tensor, scores: Tensor, group: Group) -> _Sums:
        if not self._pool_scores:
            return summed(requested, group), None
        both = summed(torch.stack([requested.double(), scores.double()]), group)
        return both[0].long(), both[1]

    def _documents(self) -> BalanceBatches:
        microbatch, (requested, scores) = self.microbatch, self._over_shards
        assert microbatch.documents is not None
        routes, index = requested.sum(1, keepdim=True), microbatch.documents.index
        valid = (microbatch.experts[:, :1] >= 0).to(microbatch.weights.dtype)
        weights = self._weights(routes[index] * (routes > 0).sum(), self._routes_each(1))
        return BalanceBatches(requested, scores, valid * weights, index)

    def _whole_step(self) -> BalanceBatches:
        step = self._step
        requested, scores, forwards = step.prepass_requested.long(), step.prepass_score_sums, step.prepass_forwards
        if self._prepass is None:
            own_requested, own_scores = self.over_all_ranks
            requested = requested.where(forwards > 0, own_requested)
            scores = scores if own_scores is None else scores.where(forwards > 0, own_scores)
        parts = self.groups.replicas * forwards.long().clamp(min=1)
        return BalanceBatches(requested, scores, self._weights(requested.sum(), self._routes_each(parts)))

    def _routes_each(self, averaged_over: Any) -> Any:
        """A token's K routes, times the number of parts that the loop will average over. None if the loop sums."""
        return None if self._per_token else averaged_over * self.microbatch.experts.shape[1]

    def _weights(self, routes: Tensor, routes_each: float | Tensor | None) -> Tensor | float:
        """Each token's, in a balance batch of `routes`."""
        return 1.0 if routes_each is None else routes_each / routes.clamp(min=1).to(self.microbatch.weights.dtype)


def narrowest_equal(scope: Scope, groups: TokenGroups, microbatches: int) -> Scope:
    """The narrowest scope that gives the same loss as `scope` in this layout."""
    if scope in ("online_global", "exact_global") and microbatches == 1:
        scope = "synchronized"
    if scope == "synchronized" and groups.replicas == 1:
        scope = "microbatch"
    return "local" if scope == "microbatch" and groups.shards == 1 else scope

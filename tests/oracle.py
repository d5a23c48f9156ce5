"""The specification's equations on one process, in float64, with loops where the product has tricks.

Nothing here imports the product. T tokens, N experts, K routes a token, H the model's width, F an expert's.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from fractions import Fraction

import torch
import torch.nn.functional as F

SCOPES = ("instance", "local", "microbatch", "synchronized", "online_global", "exact_global")
SCORES = ("softmax", "topk_softmax", "sigmoid", "sqrtsoftplus")


@dataclass(frozen=True)
class Selection:
    experts: torch.Tensor  # [T,K] requested experts, best first
    probs: torch.Tensor  # [T,K] their unbiased affinities, summing to one (Eq. 35)
    affinities: torch.Tensor  # [T,K] the same before normalising
    scores: torch.Tensor  # [T,N] unbiased, normalised over experts


def _best(values, candidates, count):
    return sorted(candidates, key=lambda i: (-values[i], i))[:count]


def select(logits, top_k, score="softmax", bias=None, num_groups=None, group_top_k=None, group_score_k=None):
    """Eq. 35 on `logits` [T,N]. Ties go to the lower index, among groups as among experts."""
    logits = logits.double()
    if score == "sqrtsoftplus":
        affinities = logits.logaddexp(torch.zeros_like(logits)).sqrt()
    else:
        affinities = logits.sigmoid() if score == "sigmoid" else logits.softmax(-1)
    ranking = logits if score == "topk_softmax" else affinities
    if bias is not None:
        ranking = ranking + bias.double()
    chosen = []
    for row in ranking.tolist():
        allowed = range(len(row))
        if num_groups:
            size = len(row) // num_groups
            groups = [range(g * size, (g + 1) * size) for g in range(num_groups)]
            summed = group_score_k or top_k // group_top_k
            merit = [sum(row[i] for i in _best(row, group, summed)) for group in groups]
            allowed = [i for g in _best(merit, range(num_groups), group_top_k) for i in groups[g]]
        chosen.append(_best(row, allowed, top_k))
    experts = torch.tensor(chosen, dtype=torch.int64).reshape(-1, top_k)
    picked = affinities.gather(1, experts)
    return Selection(experts, picked / picked.sum(-1, True), picked, affinities / affinities.sum(-1, True))


def merge_scales(rule, top_k, expert_width, shared_width):
    """Table 37: the factor on the routed probabilities, and the shared branch's gain."""
    active = top_k * expert_width + shared_width
    return {
        "olmo": (top_k, 1),
        "routed_unit_sum": (1, 1),
        "equal_branch_mass": (1 / 2, 1 / 2),
        "width_proportional": (top_k * expert_width / active, shared_width / active),
    }[rule]


def mlp(x, gate_up, down, activation=F.silu):
    """`gate_up` [2F,H] holds the gate's rows first; with [F,H] the MLP is ungated. `down` is [H,F]."""
    width = down.shape[1]
    hidden = x.double() @ gate_up.double().T
    gated = activation(hidden[:, :width])
    return (gated if len(gate_up) == width else gated * hidden[:, width:]) @ down.double().T


def routed(x, experts, weights, gate_up, down, keep=None, activation=F.silu):
    """Eq. 80's sum over the routes in `keep` [T,K]. `gate_up` is [N,2F,H] and `down` [N,H,F]."""
    keep = torch.ones_like(experts, dtype=torch.bool) if keep is None else keep
    y = torch.zeros(x.shape, dtype=torch.float64)
    for expert in range(len(down)):
        tokens, slots = ((experts == expert) & keep).nonzero(as_tuple=True)
        rows = mlp(x[tokens], gate_up[expert], down[expert], activation)
        y = y.index_add(0, tokens, weights[tokens, slots, None] * rows)
    return y


def shared(x, gate_up, down, gate=None, activation=F.silu):
    """The shared branch, times the sigmoid of a learned `gate` [H] if there is one."""
    y = mlp(x, gate_up, down, activation)
    return y if gate is None else y * (x.double() @ gate.double().reshape(-1, 1)).sigmoid()


def counts(experts, num_experts, keep=None):
    """Eq. 19: [N] routes to each expert. `keep` marks tokens [T] or routes [T,K]."""
    chosen = (experts if keep is None else experts[keep]).flatten().tolist()
    return torch.tensor([chosen.count(i) for i in range(num_experts)])


def rank_budget(factor, tokens, top_k):
    """Eq. 23."""
    return max(1, math.ceil(Fraction(str(factor)) * tokens * top_k))


def expert_budget(factor, tokens, top_k, local_experts):
    """Eq. 25."""
    return max(1, math.ceil(Fraction(str(factor)) * tokens * top_k / local_experts))


def keep_masks(experts, valid, num_experts, policy, budget=None):
    """Section 10.3's tail drop: each source's kept routes [T,K], from lists of its `experts` and `valid` [T].

    Routes are admitted by expert, then source, then token, until the rank's or the expert's `budget` is spent.
    """
    per_rank = num_experts // len(experts)
    keep = [torch.zeros_like(routes, dtype=torch.bool) for routes in experts]
    spent = defaultdict(int)
    for expert in range(num_experts):
        pool = expert // per_rank if policy == "rank" else expert
        for source, routes in enumerate(experts):
            for token, slot in (routes == expert).nonzero().tolist():
                if valid[source][token] and (policy == "dropless" or spent[pool] < budget):
                    keep[source][token, slot] = True
                    spent[pool] += 1
    return keep


def bias_update(bias, requested, rate):
    """Eq. 37, compared in whole numbers."""
    requested = requested.tolist()
    gaps = [sum(requested) - len(requested) * count for count in requested]
    return bias.double() + rate * torch.tensor([(gap > 0) - (gap < 0) for gap in gaps], dtype=torch.float64)


def balance_loss(scores, experts, hard=None):
    """Eq. 30, or Eq. 32 with the routes `hard` giving the frequencies. No tokens give zero."""
    if not len(scores):
        return scores.sum()
    hard = experts if hard is None else hard
    frequencies = counts(hard, scores.shape[1]).double() / hard.numel()
    return scores.shape[1] * (frequencies * scores.mean(0)).sum()


def z_loss(logits):
    """The mean squared log-partition. No tokens give zero."""
    return logits.double().logsumexp(-1).square().sum() / max(1, len(logits))


@dataclass(frozen=True)
class Places:
    """Where each of a step's tokens ran. Every field is [T], and padding is listed too.

    A `document` number need only be unique within its replica and microbatch.
    """

    replica: torch.Tensor
    shard: torch.Tensor  # over tensor × context ranks
    microbatch: torch.Tensor
    document: torch.Tensor
    valid: torch.Tensor

    def batches(self, *fields):
        """A mask of the valid tokens for each combination of `fields`, empty ones included."""
        masks = [self.valid]
        for field in fields:
            values = getattr(self, field)
            masks = [mask & (values == value) for mask in masks for value in range(int(values.max()) + 1)]
        return masks


_FIELDS = {
    "local": ("replica", "shard", "microbatch"),
    "microbatch": ("replica", "microbatch"),
    "synchronized": ("microbatch",),
    "online_global": ("microbatch",),
    "exact_global": (),
}


def _average(losses, masks, loss_tokens):
    if loss_tokens is None:
        return sum(losses) / len(losses)
    return sum(loss * mask.sum() for loss, mask in zip(losses, masks, strict=True)) / loss_tokens


def balance_objective(scope, scores, experts, places, loss_tokens=None):
    """One layer's unscaled balance loss over a whole step, from all its `scores` [T,N] and `experts` [T,K].

    It is the mean over balance batches. `loss_tokens`, the step's tokens in the loss mask, selects Megatron's
    per-token mode, where balance batches weigh by their valid tokens.
    """
    if scope == "instance":
        losses, masks = [], places.batches("replica", "microbatch")
        for mask in masks:
            documents = [mask & (places.document == number) for number in places.document[mask].unique()]
            each = [balance_loss(scores[document], experts[document]) for document in documents]
            tokens = None if loss_tokens is None else mask.sum()
            losses.append(_average(each, documents, tokens) if documents else scores[mask].sum())
        return _average(losses, masks, loss_tokens)
    masks = places.batches(*_FIELDS[scope])
    losses = []
    for index, mask in enumerate(masks):
        prefix = experts[places.valid & (places.microbatch <= index)] if scope == "online_global" else None
        losses.append(balance_loss(scores[mask], experts[mask], prefix))
    return _average(losses, masks, loss_tokens)


def z_objective(logits, places, loss_tokens=None):
    """One layer's unscaled z-loss over a whole step, grouped as `local` is."""
    masks = places.batches(*_FIELDS["local"])
    return _average([z_loss(logits[mask]) for mask in masks], masks, loss_tokens)

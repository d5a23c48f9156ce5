"""How a layer's experts divide the domains among them, and how alike they are."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_plugin.experts import Experts
from moe_plugin_kernels import Activation, count_slots


def domain_counts(experts: Tensor, domains: int, num_experts: int) -> Tensor:
    """`experts [T,K]`, with equally many tokens of each domain in turn → fp64 counts `[domains,N]`."""
    return torch.stack([count_slots(part, num_experts) for part in experts.chunk(domains)]).double()


def specialisation(counts: Tensor) -> float:
    """The mutual information of a route's expert and its domain: 0 if unrelated, 1 if the expert names the domain."""
    joint = counts / counts.sum()
    independent = joint.sum(0) * joint.sum(1, keepdim=True)
    return float((joint.xlogy(joint) - joint.xlogy(independent)).sum()) / math.log(len(counts))


def route_overlap(counts: Tensor, top_k: int) -> float:
    """The expected share of their K experts that two tokens of different domains have in common. Chance is K/N."""
    shares = counts / counts.sum(1, keepdim=True)
    different = ~torch.eye(len(counts), dtype=torch.bool)
    return top_k * float((shares @ shares.T)[different].mean())


@torch.no_grad()
def output_similarity(experts: Experts, x: Tensor) -> float:
    """The mean cosine between two routed experts' outputs on the same token of `x [T,H]`."""
    activate, count = Activation.parse(experts.options.activation_text), len(experts.w1)
    total = torch.zeros_like(x)
    for w1, w2 in zip(experts.w1, experts.w2, strict=True):
        total += F.normalize(F.linear(activate(F.linear(x, w1)), w2), dim=1)
    # The squared sum of N unit vectors is N plus the cosines of all ordered pairs.
    return (float(total.square().sum(1).mean()) - count) / (count * (count - 1))

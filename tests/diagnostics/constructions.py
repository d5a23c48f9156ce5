"""Score tables with known faults, and a real layer and monitor to put them through."""

import numpy as np
import torch

from moe_plugin import MoE, MoEConfig
from moe_plugin.diagnostics import Monitor, read_routing
from moe_plugin.diagnostics.batch import batch_metrics

EVERY = 10


def scripted(experts, top_k, **options):
    """A layer whose logits are its input."""
    moe = MoE(MoEConfig(experts, 1, experts, top_k, normalize=top_k > 1, **options))
    moe.router.weight.data = torch.eye(experts)
    return moe


def watch(folder, tables, top_k, start=0, **options):
    """The record of a run in which each of the score `tables [T,N]` stands for one logging interval."""
    monitor, moe = Monitor(folder, every=EVERY, **options), None
    for index, scores in enumerate(tables):
        if moe is None:
            monitor.attach(moe := scripted(scores.shape[1], top_k))
            monitor.open(start)
        moe.router(scores.clamp(min=1e-30).log()).weights.sum().backward()  # The experts play no part.
        monitor.end_step(start + (index + 1) * EVERY)
    monitor.close()
    return read_routing(folder)


def six_tokens():
    """Eq. 43."""
    return torch.tensor([[1.0, 0.0]] * 2 + [[0.4, 0.6]] * 4)


def dead_experts(experts, active, top_k, tokens=1024, epsilon=1e-3, seed=0):
    """Eq. 50, and for `top_k` above 1 the table of Eq. 52."""
    dead, scores = experts - active, torch.zeros(tokens, experts)
    winners = torch.rand(tokens, active, generator=torch.Generator().manual_seed(seed)).topk(top_k).indices
    scores[:, active:] = (1 - top_k * epsilon) / (dead + top_k)
    return scores.scatter(1, winners, (1 + dead * epsilon) / (dead + top_k))


def table_20(seed, intervals, end, experts=64, top_k=4, tokens=1024):
    """A fifth of the run at the early window's (imbalance, balance loss − 1), then a straight line to `end`.

    Popular experts win by small margins and lose by large ones. Their popularity and that gap are solved for.
    """
    generator = torch.Generator().manual_seed(seed)
    popularity = torch.randn(experts, generator=generator)

    def draw(count=tokens):
        gumbel = -torch.empty(count, experts).exponential_(generator=generator).log()
        return gumbel, 0.02 * torch.randn(count, experts, generator=generator)

    def table(skew, gap, noise):
        winners = (skew * popularity + noise[0]).topk(top_k).indices
        logits = noise[1] - gap * popularity.clamp(min=-0.5)
        return logits.scatter(1, winners, logits.amax(1, keepdim=True).expand(-1, top_k) + 0.01).softmax(1), winners

    def solve(miss, high):
        low = 0.0
        for _ in range(10):
            middle = (low + high) / 2
            low, high = (middle, high) if miss(middle) < 0 else (low, middle)
        return middle

    def knot(imbalance, centred, noise):
        skew = solve(lambda skew: batch_metrics(*table(skew, 0, noise))["imbalance"] - imbalance, 3)
        return skew, solve(lambda gap: centred - batch_metrics(*table(skew, gap, noise))["centred_product"], 1)

    knots = np.array([knot(*point, draw(2 * tokens)) for point in np.linspace(EARLY, end, 4)])
    for place in np.interp(np.arange(intervals), [intervals / 5, intervals - 1], [0, 3]):
        yield table(*(np.interp(place, range(4), column) for column in knots.T), draw())[0]


# Table 20's medians. Its balance loss is a sum over 47 layers.
EARLY, COLLAPSED, HEALTHY = (2.748, 46.864 / 47 - 1), (6.317, 41.278 / 47 - 1), (2.544, 46.98 / 47 - 1)

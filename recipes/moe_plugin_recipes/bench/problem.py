"""The weights, the input and the routes that all contenders share.

Routes are set through the input, so that every contender runs its own router, unchanged, and still selects them.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from moe_plugin_recipes.bench.plan import SKEW, Shape
from moe_plugin_recipes.bench.recorded import Recorded

# Selected logits lead the others by this much: eight steps of bf16, or more, for a logit under 4. No rounding flips a
# route, so the check needs no allowance for one.
MARGIN = 0.125


@dataclass(frozen=True, eq=False)
class Problem:
    shape: Shape
    # router [N,H], w1 [N,2I,H] with gate rows first, w2 [N,H,I], and shared1 and shared2 likewise, if there are any
    weights: dict[str, Tensor]
    x: Tensor  # [T,H]
    upstream: Tensor  # [T,H] the output's gradient
    experts: Tensor  # [T,K] the routes that `x` and the router lead to

    @property
    def counts(self) -> Tensor:
        return self.experts.flatten().bincount(minlength=self.shape.num_experts)


def make_problem(
    shape: Shape, tokens: int, routing: str | Recorded, dtype: torch.dtype, device: torch.device, rank: int = 0
) -> Problem:
    """Ranks get the same weights and different tokens."""
    hidden, width, shared, experts = shape.hidden_size, shape.expert_width, shape.shared_width, shape.num_experts
    generator = torch.Generator(device).manual_seed(0)

    def normal(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, device=device)

    halves = 1 + shape.gated
    sizes: dict[str, tuple[int, ...]] = {"w1": (experts, halves * width, hidden), "w2": (experts, hidden, width)}
    if shared:
        sizes |= {"shared1": (halves * shared, hidden), "shared2": (hidden, shared)}
    weights = {name: normal(*size).mul_(size[-1] ** -0.5).to(dtype) for name, size in sizes.items()}
    # With orthonormal rows, moving a token along one of them changes that expert's logit alone.
    weights["router"] = torch.linalg.qr(normal(hidden, experts).cpu()).Q.T.contiguous().to(device, dtype)

    generator.manual_seed(1 + rank)
    x, router = normal(tokens, hidden), weights["router"].float()
    logits = x @ router.T
    if routing == "router":
        chosen = logits.topk(shape.top_k).indices
    else:
        chosen = _deal(_loads(shape, tokens, routing), tokens, rank).to(device)
    selected = torch.zeros_like(logits).scatter_(1, chosen, 1.0)
    # Each token keeps its own logits, with the highest handed to the chosen experts.
    wanted = torch.empty_like(logits).scatter_(1, (logits + 100 * selected).argsort(1), logits.sort(1).values)
    x += (wanted + MARGIN * selected - logits) @ router
    return Problem(shape, weights, x.to(dtype), normal(tokens, hidden).to(dtype), chosen)


def _loads(shape: Shape, tokens: int, routing: str | Recorded) -> Tensor:
    """Routes for each expert: as recorded, equal, or falling geometrically from `SKEW` times the mean."""
    if isinstance(routing, Recorded):
        shares = torch.from_numpy(routing.shares(shape.num_experts, shape.top_k))
    else:
        places = torch.arange(shape.num_experts, dtype=torch.float64)
        low, high = 0.0, 1.0
        for _ in range(50 if routing == "skewed" else 0):
            middle = (low + high) / 2
            low, high = (middle, high) if (middle**places).mean() < 1 / SKEW else (low, middle)
        shares = high**places
    wanted = shares / shares.sum() * tokens * shape.top_k
    loads = wanted.long()
    # The largest remainders round up, but never an expert that already has every token.
    remainders = (wanted - loads).masked_fill(loads == tokens, -1)
    loads[remainders.argsort(descending=True, stable=True)[: tokens * shape.top_k - int(loads.sum())]] += 1
    return loads


def _deal(loads: Tensor, tokens: int, seed: int) -> Tensor:
    """Random routes `[T,K]` with exactly these loads, and no expert twice for a token."""
    generator = torch.Generator().manual_seed(seed)
    routes = torch.repeat_interleave(loads).view(-1, tokens).T[torch.randperm(tokens, generator=generator)]
    # So far many tokens have the same set of experts, which would flatter caches. Pairs of tokens trade routes.
    for column in list(range(routes.shape[1])) * 4:
        a, b = torch.randperm(tokens, generator=generator)[: tokens // 2 * 2].view(2, tokens // 2)
        mine, theirs = routes[a, column], routes[b, column]
        free = (routes[a] != theirs[:, None]).all(1) & (routes[b] != mine[:, None]).all(1)
        routes[a[free], column], routes[b[free], column] = theirs[free], mine[free]
    return routes

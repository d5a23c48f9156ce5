"""A whole layer by the oracle, and what tests need to compare one with it."""

import contextlib
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from moe_plugin import MoE, MoEConfig, registry
from tests import oracle
from tests.compare import assert_close

SHAPE = {"hidden_size": 12, "expert_width": 10, "num_experts": 8, "top_k": 2}
BIAS = "router.balancer.bias"
ACTIVATIONS = {
    "swiglu": F.silu,
    "geglu": F.gelu,
    "reglu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "relu": F.relu,
    "squared_relu": lambda hidden: F.relu(hidden) ** 2,
}
_SAVE_PRODUCTS = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
RECOMPUTE = {
    "none": lambda function, x: function(x),
    "reentrant": partial(checkpoint, use_reentrant=True),
    "non-reentrant": partial(checkpoint, use_reentrant=False),
    "selective": partial(checkpoint, use_reentrant=False, context_fn=_SAVE_PRODUCTS),
}


@registry.score_functions.register("my_sigmoid")
def my_sigmoid(logits):
    """A registered score goes through autograd, and not through the router's backward kernel."""
    return 1 / (1 + (-logits).exp())


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def make_layer(**options):
    """Weights of a size that makes scores uneven and activations bend."""
    layer = MoE(MoEConfig(**SHAPE | options))
    for seed, parameter in enumerate(layer.parameters(), 1000):
        parameter.data = randn(*parameter.shape, seed=seed) * parameter.shape[-1] ** -0.5
    return layer


def wide_weights(layer):
    return {name: value.cpu().double().clone().requires_grad_() for name, value in layer.state_dict().items()}


def select(config, weights, x):
    groups = config.num_groups, config.group_top_k, config.group_score_k
    return oracle.select(x @ weights["router.weight"].T, config.top_k, config.score, weights[BIAS], *groups)


@dataclass
class Expected:
    outputs: list  # each source's [T,H]
    requested: torch.Tensor  # [sources,N]
    kept: torch.Tensor  # [sources,N]
    lost: list  # each source's [T,K]


def expected_layer(config, weights, xs, valid, fair_counts=None):
    """The layer on each source's float64 `xs` [T,H]. The fair order needs its kept counts, `fair_counts`."""
    xs = [x.masked_fill(~mask[:, None], 0) for x, mask in zip(xs, valid, strict=True)]
    selections = [select(config, weights, x) for x in xs]
    experts = [selection.experts for selection in selections]
    chosen = [selection.probs if config.normalize else selection.affinities for selection in selections]
    policy = "dropless" if config.capacity.overflow == "lend" else config.capacity.policy
    keep = oracle.keep_masks(experts, valid, config.num_experts, policy, _budget(config, len(xs)))
    if config.capacity.order == "fair":
        assert fair_counts.sum() == sum(mask.sum() for mask in keep), "both orders must drop as many"
        keep = list(map(_heaviest, experts, chosen, valid, fair_counts))
    if isinstance(config.merge, str):
        routed, shared = oracle.merge_scales(config.merge, config.top_k, config.expert_width, config.shared_width)
    else:
        routed, shared = config.merge.routed, config.merge.shared
    activation, outputs = ACTIVATIONS[config.activation], []
    for x, routes, probs, mask in zip(xs, experts, chosen, keep, strict=True):
        y = oracle.routed(x, routes, routed * probs, weights["experts.w1"], weights["experts.w2"], mask, activation)
        if config.shared_width:
            gate = weights.get("shared.gate")
            y = y + shared * oracle.shared(x, weights["shared.w1"], weights["shared.w2"], gate, activation)
        outputs.append(y)
    requested, kept = (
        torch.stack([oracle.counts(e, config.num_experts, mask) for e, mask in zip(experts, masks, strict=True)])
        for masks in (valid, keep)
    )
    return Expected(outputs, requested, kept, [v[:, None] & ~k for v, k in zip(valid, keep, strict=True)])


def _budget(config, ranks):
    capacity = config.capacity
    if capacity.policy == "expert":
        return oracle.expert_budget(capacity.factor, capacity.max_tokens, config.top_k, config.num_experts // ranks)
    return oracle.rank_budget(capacity.factor, capacity.max_tokens or 0, config.top_k)


def _heaviest(experts, weights, valid, kept):
    keep = torch.zeros_like(experts, dtype=torch.bool)
    for expert, count in enumerate(kept.tolist()):
        routes = [tuple(route) for route in ((experts == expert) & valid[:, None]).nonzero().tolist()]
        for route in sorted(routes, key=lambda route: -weights[route].item())[:count]:
            keep[route] = True
    return keep


def watch_admission(transport):
    """A list that receives each forward's `KeptRoutes`."""
    seen = []
    transport.admission.register_forward_hook(lambda module, inputs, kept: seen.append(kept))
    return seen


def check_layer(layer, x, padding=None, tolerance=1e-5, run=RECOMPUTE["none"]):
    """Compare the output and every gradient of `run(layer, x [T,H])` with the oracle's."""
    weights, wide_x, seen = wide_weights(layer), x.double().clone().requires_grad_(), watch_admission(layer.transport)
    x, upstream = x.clone().requires_grad_(), randn(*x.shape, seed=99).bfloat16()
    layer.zero_grad()
    y = run(partial(layer, padding_mask=padding), x)
    y.backward(upstream.to(y.dtype))
    valid = torch.ones(len(x), dtype=torch.bool) if padding is None else ~padding
    expected = expected_layer(layer.config, weights, [wide_x], [valid], seen[0].kept)
    expected.outputs[0].backward(upstream.double())
    assert torch.equal(seen[0].lost, expected.lost[0])
    assert_close(y, expected.outputs[0], tolerance, "output")
    assert_close(x.grad, wide_x.grad, tolerance, "input")
    for name, parameter in layer.named_parameters():
        assert_close(parameter.grad, weights[name].grad, tolerance, name)
    return expected


@contextlib.contextmanager
def dirty_memory():
    """Every `empty` tensor starts as NaN, or as the largest integer."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        assert torch.empty(1).isnan()
        yield
    finally:
        torch.use_deterministic_algorithms(False)

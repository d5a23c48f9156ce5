"""One seed's measurements: the layer under each merge rule, against the matched dense MLP."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_plugin import MoE, MoEConfig, Routes, route
from moe_plugin.routing.router import Router

RULES = ("olmo", "routed_unit_sum", "equal_branch_mass", "width_proportional")

Weights = dict[str, Tensor]  # a state dict of `MoE`


@dataclass(frozen=True)
class Trial:
    config: MoEConfig
    init_std: float
    tokens: int

    def shrunk(self, hidden_size: int, tokens: int) -> "Trial":
        """No wider than `hidden_size`, with the variance of the logits and of the pre-activations kept."""
        factor = max(1, self.config.hidden_size / hidden_size)
        widths = {key: getattr(self.config, key) for key in ("hidden_size", "expert_width", "shared_width")}
        narrow: dict[str, Any] = {key: max(1, round(width / factor)) for key, width in widths.items() if width}
        return Trial(dataclasses.replace(self.config, **narrow), self.init_std * factor**0.5, tokens)

    def floats(self, experts: int) -> int:
        """Roughly the values in the weights of `experts` experts, and in one forward."""
        hidden, width, shared = self.config.hidden_size, self.config.expert_width, self.config.shared_width
        rows = self.tokens * (self.config.top_k + 1)
        return 3 * hidden * (experts * width + shared) + rows * (3 * hidden + 5 * width + self.config.num_experts)


class _RankedRouter(Router):
    """Scores all N candidates and hands a token's k-th best to expert k, so that only K experts need weights.

    Freshly drawn experts are interchangeable, and a softmax over the best K logits is their normalised probability.
    """

    def logits(self, x: Tensor, chain: object = None) -> Tensor:
        return super().logits(x).topk(self.options.top_k).values


@torch.no_grad()
def forward_scales(trial: Trial, seed: int) -> dict[str, dict[str, float]]:
    """Rule → the forward's scale against the dense MLP's, as measured and as the merge coefficients predict."""
    generator = torch.Generator().manual_seed(seed)
    config = dataclasses.replace(trial.config, num_experts=trial.config.top_k)
    weights = _draw(trial, config.num_experts, generator)
    x = torch.randn(trial.tokens, config.hidden_size, generator=generator)
    routes = route(x @ weights["router.weight"].T, config.top_k)
    dense = _dense(x, weights, torch.arange(config.top_k).expand(len(x), -1)).double()
    scales = {}
    for rule in RULES:
        layer = _layer(dataclasses.replace(config, merge=rule), weights, ranked=True)
        y = layer(x).double()
        mean, variance = _predict(layer.config, routes)
        scales[rule] = {
            "output_rms": _ratio(y, dense),
            "predicted_output_rms": variance**0.5,
            # The branches are uncorrelated, so the slope of y on the dense output is their mean coefficient.
            "mean_coefficient": float((y * dense).sum() / dense.square().sum()),
            "predicted_mean_coefficient": mean,
            "cosine": float((y * dense).sum() / (y.norm() * dense.norm())),
            "predicted_cosine": mean / variance**0.5,
            "sum_p_squared": float(routes.probs.square().sum(1).mean()),
        }
    return scales


def backward_scales(trial: Trial, seed: int) -> dict[str, dict[str, float]]:
    """Rule → the scale of the input's and the down projections' gradients, for the same upstream gradient."""
    generator, config = torch.Generator().manual_seed(seed), trial.config
    weights = _draw(trial, config.num_experts, generator)
    x, upstream = torch.randn(2, trial.tokens, config.hidden_size, generator=generator)
    routes = route(x @ weights["router.weight"].T, config.top_k)
    (dense,) = torch.autograd.grad(_dense(x.requires_grad_(), weights, routes.experts), x, upstream)
    found = {rule: _gradients(_layer(dataclasses.replace(config, merge=rule), weights), x, upstream) for rule in RULES}
    return {
        rule: {key: norm / (found["olmo"][key] if "down" in key else _norm(dense)) for key, norm in norms.items()}
        | {"predicted_input_grad_rms": _predict(dataclasses.replace(config, merge=rule), routes)[1] ** 0.5}
        for rule, norms in found.items()
    }


def _gradients(layer: MoE, x: Tensor, upstream: Tensor) -> dict[str, float]:
    # The router reads a second copy of x, so one backward gives the experts' path and the router's apart.
    routed = x.detach().requires_grad_()
    layer.router.register_forward_pre_hook(lambda _, arguments: (routed, *arguments[1:]))
    downs = {"routed_down_grad_rms": layer.experts.w2}
    if layer.shared is not None:
        downs["shared_down_grad_rms"] = layer.shared.w2
    by_experts, by_router, *by_downs = torch.autograd.grad(layer(x), [x, routed, *downs.values()], upstream)
    norms = {"input_grad_rms": _norm(by_experts), "input_grad_rms_with_router": _norm(by_experts + by_router)}
    return norms | dict(zip(downs, map(_norm, by_downs), strict=True))


def _predict(config: MoEConfig, routes: Routes) -> tuple[float, float]:
    """The width-weighted mean coefficient and the predicted variance ratio, averaged over tokens."""
    routed, shared = config.scales.routed * routes.probs.double(), config.scales.shared

    def moment(power: int) -> float:
        total = config.expert_width * float(routed.pow(power).sum(1).mean()) + config.shared_width * shared**power
        return total / (config.top_k * config.expert_width + config.shared_width)

    return moment(1), moment(2)


def _dense(x: Tensor, weights: Weights, experts: Tensor) -> Tensor:
    """The matched dense MLP: each token's `experts [T,K]` and the shared one, all with unit coefficients."""
    y = _swiglu(x, weights["shared.w1"], weights["shared.w2"]) if "shared.w1" in weights else torch.zeros_like(x)
    for expert, (w1, w2) in enumerate(zip(weights["experts.w1"], weights["experts.w2"], strict=True)):
        rows = (experts == expert).nonzero()[:, 0]
        y = y.index_add(0, rows, _swiglu(x[rows], w1, w2))
    return y


def _swiglu(x: Tensor, w1: Tensor, w2: Tensor) -> Tensor:
    gate, up = F.linear(x, w1).chunk(2, -1)
    return F.linear(F.silu(gate) * up, w2)


def _draw(trial: Trial, experts: int, generator: torch.Generator) -> Weights:
    """Weights for `experts` experts, and a router that scores all of the trial's candidates."""
    with torch.device("meta"):
        layer = MoE(dataclasses.replace(trial.config, num_experts=experts))
    shapes = {name: tuple(weight.shape) for name, weight in layer.named_parameters()}
    shapes["router.weight"] = (trial.config.num_experts, trial.config.hidden_size)
    weights = {
        name: torch.empty(shape).normal_(0, trial.init_std, generator=generator) for name, shape in shapes.items()
    }
    return weights | {"router.balancer.bias": torch.zeros(experts)}


def _layer(config: MoEConfig, weights: Weights, ranked: bool = False) -> MoE:
    """A layer that uses `weights` without copying them."""
    with torch.device("meta"):
        layer = MoE(config)
        if ranked:
            layer.router = _RankedRouter(config)
            layer.router.weight = torch.nn.Parameter(torch.empty(weights["router.weight"].shape))
    layer.load_state_dict(weights, assign=True)
    return layer


def _norm(tensor: Tensor) -> float:
    return float(tensor.double().norm())


def _ratio(tensor: Tensor, reference: Tensor) -> float:
    return _norm(tensor) / _norm(reference)
